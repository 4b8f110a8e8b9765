//! The benchmark target for outbox-core: a filled table on PostgreSQL, relayed to RabbitMQ.

mod queue;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use harness::{Load, Sample, Stopwatch};
use outbox_core::prelude::{OutboxConfig, OutboxError, OutboxProcessor};
use outbox_postgres::PostgresOutbox;
use sqlx::{
    Executor, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::task::JoinSet;

use crate::queue::{Body, Queue};

const POSTGRES_URL_VAR: &str = "SUREBUS_TEST_POSTGRES";
const SCHEMA: &str = "bench_outbox_core";
const WORKER_COUNT: usize = 256;
const BATCH_SIZE: u32 = 50;
const MAX_CONNECTIONS: u32 = 4;

fn main() -> Result<()> {
    harness::main(|plan| measure(plan.load))
}

async fn measure(load: Load) -> Result<Sample> {
    let url = std::env::var(POSTGRES_URL_VAR)
        .with_context(|| format!("set {POSTGRES_URL_VAR}, or use scripts/bench"))?;
    let options = url.parse::<PgConnectOptions>()?.options([("search_path", SCHEMA)]);
    let pool = PgPoolOptions::new()
        .max_connections(MAX_CONNECTIONS)
        .test_before_acquire(false)
        .connect_with(options)
        .await?;
    let drop_schema = format!("DROP SCHEMA IF EXISTS {SCHEMA} CASCADE");
    pool.execute(&*drop_schema).await?;
    fill_table(&pool, load).await?;
    let queue = Arc::new(Queue::open().await?);

    let sample = measure_relay(&pool, &queue, load).await;

    let unsent = "SELECT count(*) FROM outbox_events WHERE status <> 'Sent'";
    let unsent: i64 = sqlx::query_scalar(unsent).fetch_one(&pool).await?;
    let queued = queue.close().await?;
    pool.execute(&*drop_schema).await?;
    let sample = sample?;
    ensure!(unsent == 0, "{unsent} rows are not marked as sent");
    ensure!(queued == load.messages, "the queue holds {queued} messages, not {}", load.messages);
    Ok(sample)
}

async fn fill_table(pool: &PgPool, load: Load) -> Result<()> {
    pool.execute(&*format!("CREATE SCHEMA {SCHEMA}")).await?;
    pool.execute(include_str!("schema.sql")).await?;
    let insert = "INSERT INTO outbox_events (event_type, payload, locked_until) \
                  SELECT 'bench.order', $1, 'epoch' FROM generate_series(1, $2)";
    let (order, rows) = (serde_json::to_value(load.order(0))?, i64::try_from(load.messages)?);
    sqlx::query(insert).bind(order).bind(rows).execute(pool).await?;
    // Finish the vacuum and checkpoint that the inserts cause before the relay is measured.
    pool.execute("VACUUM ANALYZE outbox_events").await?;
    pool.execute("CHECKPOINT").await?;
    Ok(())
}

/// A worker awaits each confirm before its next publish, so speed comes from having many. Each is
/// the loop of an `OutboxManager`, without the scan for old rows that every manager starts with.
async fn measure_relay(pool: &PgPool, queue: &Arc<Queue>, load: Load) -> Result<Sample> {
    let mut config = OutboxConfig::<Body>::default();
    config.batch_size = BATCH_SIZE;
    let config = Arc::new(config);
    let storage = Arc::new(PostgresOutbox::new(pool.clone(), Arc::clone(&config)));
    let (stopwatch, mut workers) = (Stopwatch::start()?, JoinSet::new());
    for _ in 0..WORKER_COUNT {
        let worker = OutboxProcessor::new(storage.clone(), queue.clone(), config.clone());
        workers.spawn(async move {
            while worker.process_pending_events().await? > 0 {}
            Ok::<_, OutboxError>(())
        });
    }
    while let Some(result) = workers.join_next().await {
        result??;
    }
    stopwatch.rate(load.messages)
}
