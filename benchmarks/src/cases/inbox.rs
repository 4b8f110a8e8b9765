//! Both modes of the inbox on PostgreSQL, compared with equivalent raw SQL. The memory transport is
//! used, so that no broker competes for the CPU.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use harness::{Broker, Job, Load, Measurement, Plan, Sample, Stopwatch};
use surebus::{MessageId, PostgresStore, prelude::*};

use super::Case;
use crate::{
    bench_endpoint,
    database::{insert_order, verify_order_count, with_store},
    targets::surebus::{Order, build_handler},
};

const CLAIM_SQL: &str = "INSERT INTO surebus_inbox (endpoint, handler, message_id, owner, expires) \
     VALUES ('bench', 'record', $1, $2, extract(epoch FROM now()) * 1000 + 30000) \
     ON CONFLICT DO NOTHING";
const COMPLETE_SQL: &str = "UPDATE surebus_inbox SET owner = NULL, expires = expires + 604800000 \
     WHERE endpoint = 'bench' AND handler = 'record' AND message_id = $1";

pub fn cases() -> Vec<Case> {
    let load = Load::new(12_000, 1024);
    let transactional = move |store: PostgresStore| async move {
        let sample =
            measure_surebus(&store, load, Handler::transactional("record", handle_in_transaction))
                .await?;
        verify_order_count(&store, load.messages).await.map(|()| sample)
    };
    let leased = move |store| async move { measure_surebus(&store, load, build_handler(0)).await };
    vec![
        Case::new("inbox-transactional", move || with_store(transactional)).compare_with(
            "sqlx",
            move || {
                with_store(move |store| measure_raw_sql(store, load, handle_with_raw_transaction))
            },
        ),
        Case::new("inbox-leased", move || with_store(leased)).compare_with("sqlx", move || {
            with_store(move |store| measure_raw_sql(store, load, handle_with_raw_lease))
        }),
    ]
}

async fn handle_in_transaction(
    order: Order,
    ctx: Context<Arc<Job>>,
    mut tx: Tx<PostgresStore>,
) -> Result<(), HandlerError> {
    insert_order(&mut tx, order.0.number).await?;
    Ok(ctx.state().handle(&order.0, 0).await?)
}

async fn measure_surebus(
    store: &PostgresStore,
    load: Load,
    handler: Handler<Arc<Job>>,
) -> Result<Sample> {
    let job = Job::new(Plan::new(Broker::Memory, Measurement::EndToEnd, load));
    let builder = Bus::builder().state(Arc::clone(&job)).inbox(Inbox::new(store.clone()));
    let bus =
        builder.endpoint(Endpoint::new("bench").handler(handler)).connect("memory://").await?;
    let stopwatch = Stopwatch::start()?;
    bench_endpoint::send(&bus, "bench", load, 1).await?;
    job.wait_until_done().await;
    bus.shutdown().await?;
    let sample = stopwatch.rate(load.messages)?;
    let done_count = sqlx::query_scalar("SELECT count(*) FROM surebus_inbox WHERE owner IS NULL");
    let done_count: i64 = done_count.fetch_one(store.pool()).await?;
    ensure!(done_count == load.messages as i64, "the inbox has {done_count} completed rows");
    Ok(sample)
}

/// Spawns one task per message, with the default concurrency of an endpoint.
async fn measure_raw_sql<F: Future<Output = Result<()>> + Send + 'static>(
    store: PostgresStore,
    load: Load,
    handle: fn(PostgresStore, MessageId, Vec<u8>) -> F,
) -> Result<Sample> {
    // The pool is fastest when it does not test each connection on acquisition.
    let pool = store.pool().options().clone().test_before_acquire(false);
    let store =
        PostgresStore::new(pool.connect_lazy_with((*store.pool().connect_options()).clone()));
    let stopwatch = Stopwatch::start()?;
    let handled = stream::iter(0..load.messages).map(|number| {
        let (store, body) = (store.clone(), serde_json::to_vec(&load.order(number)));
        async move { tokio::spawn(handle(store, MessageId::fresh(), body?)).await? }
    });
    handled.buffer_unordered(32).try_collect::<()>().await?;
    stopwatch.rate(load.messages)
}

async fn handle_with_raw_transaction(
    store: PostgresStore,
    id: MessageId,
    body: Vec<u8>,
) -> Result<()> {
    let mut tx = store.pool().begin().await?;
    let claim = sqlx::query(CLAIM_SQL).bind(id.as_str()).bind(None::<i64>);
    ensure!(
        claim.execute(&mut *tx).await?.rows_affected() == 1,
        "the message id is already in the inbox"
    );
    insert_order(&mut tx, serde_json::from_slice::<Order>(&body)?.0.number).await?;
    Ok(tx.commit().await?)
}

async fn handle_with_raw_lease(store: PostgresStore, id: MessageId, body: Vec<u8>) -> Result<()> {
    let claim = sqlx::query(CLAIM_SQL).bind(id.as_str()).bind(1i64);
    ensure!(
        claim.execute(store.pool()).await?.rows_affected() == 1,
        "the message id is already in the inbox"
    );
    serde_json::from_slice::<Order>(&body)?;
    Ok(sqlx::query(COMPLETE_SQL).bind(id.as_str()).execute(store.pool()).await.map(drop)?)
}
