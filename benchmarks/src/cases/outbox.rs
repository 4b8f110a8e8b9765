//! The outbox on PostgreSQL, relayed to a quorum queue of RabbitMQ.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use harness::{Broker, Load, Measurement, Plan, Sample, Stopwatch};
use surebus::{OutboxOptions, PostgresStore, prelude::*};
use tokio::{sync::mpsc, time::sleep};

use super::{Case, Runner};
use crate::{
    bench_endpoint::BenchEndpoint,
    database::{execute_sql, insert_order, verify_order_count, with_store},
    targets::surebus::Order,
};

const BROKER: Broker = Broker::RabbitMq;
const LARGE_ROW_COUNT: usize = 400_000;

/// The contents of the outbox table when the relay starts.
#[derive(Clone, Copy)]
struct Table {
    load: Load,
    /// The key of row `n`, as SQL.
    key: &'static str,
    /// The state and the due time of many other rows, as SQL.
    other_rows: Option<&'static str>,
}

pub fn cases() -> Vec<Case> {
    let new_table =
        |messages, bytes| Table { load: Load::new(messages, bytes), key: "NULL", other_rows: None };
    let (default_table, small_rows) =
        (new_table(LARGE_ROW_COUNT / 10, 1024), new_table(LARGE_ROW_COUNT / 10, 100));
    let relay_case =
        |name, table| Case::new(format!("outbox-relay-{name}"), move || measure_relay(table));
    let versus_baseline = |name, table, baseline, note| {
        relay_case(name, table)
            .compare_with("surebus", move || measure_relay(baseline))
            .with_note(note)
    };
    let versus_direct_send = |name, table: Table| {
        let send = move |bench: Arc<BenchEndpoint>| async move {
            bench.measure_send(table.load, bench.send_load(table.load, 256)).await
        };
        relay_case(name, table)
            .compare_with("surebus", move || BenchEndpoint::run(BROKER, send))
            .with_note("sending with no outbox")
    };
    let latency_case = |name, sample_count, interval| {
        let measure_latency_of = move |outbox| {
            BenchEndpoint::run(BROKER, move |bench| {
                with_store(move |store| {
                    measure_latency(bench, store, sample_count, interval, outbox)
                })
            })
        };
        Case::new(name, move || measure_latency_of(true))
            .compare_with("surebus", move || measure_latency_of(false))
            .with_note("a plain send")
    };
    let writes = Load::new(8000, 1024);
    let with_other_rows = |state| Table { other_rows: Some(state), ..small_rows };
    vec![
        versus_direct_send("1k", default_table)
            .compare_with("sqlx", move || {
                with_store(move |store| measure_sql_only(store, default_table))
            })
            .with_note("claims and marks, and sends nothing")
            .with_candidate(
                "outbox-core",
                Runner::Peer(Plan::new(BROKER, Measurement::Send, default_table.load), &[]),
            ),
        versus_direct_send("100k", new_table(1500, 100 << 10)),
        versus_baseline(
            "1000-keys",
            Table { key: "n % 1000", ..default_table },
            default_table,
            "no keys",
        ),
        versus_baseline(
            "one-key",
            Table { key: "1", ..new_table(2000, 1024) },
            small_rows,
            "no keys",
        ),
        versus_baseline("much-sent", with_other_rows("'sent', 1e15"), small_rows, "no other rows"),
        versus_baseline(
            "much-scheduled",
            with_other_rows("'waiting', 1e15"),
            small_rows,
            "no other rows",
        ),
        versus_baseline(
            "tenfold",
            new_table(LARGE_ROW_COUNT, 100),
            small_rows,
            "a tenth of the rows",
        ),
        latency_case("outbox-latency", 300, Duration::from_millis(5)),
        Case::new("outbox-write", move || {
            with_store(move |store| measure_writes(store, writes, true))
        })
        .compare_with("sqlx", move || with_store(move |store| measure_writes(store, writes, false)))
        .with_note("wakes no relay"),
    ]
}

async fn fill_table(
    store: &PostgresStore,
    endpoint: &str,
    Table { load, key, other_rows }: Table,
) -> Result<()> {
    let body = serde_json::to_vec(&load.order(0))?;
    let envelope = r#"{"version":1,"type":"bench.order","content_type":"application/json"}"#;
    let parts = other_rows
        .map(|state| (state, LARGE_ROW_COUNT))
        .into_iter()
        .chain([("'waiting', 0", load.messages)]);
    for (state, rows) in parts {
        let insert = format!(
            "INSERT INTO surebus_outbox \
             (state, due, first_due, bus, message_id, destination, key, envelope, body) \
             SELECT {state}, 0, 'bench', gen_random_uuid(), $1, {key}, $2, $3 \
             FROM generate_series(1, {rows}) AS n"
        );
        let insert = sqlx::query(sqlx::AssertSqlSafe(insert)).bind(format!("endpoint:{endpoint}"));
        insert.bind(envelope).bind(&body).execute(store.pool()).await?;
    }
    // Finish the vacuum and checkpoint that the inserts cause before the relay is measured.
    execute_sql(store, "VACUUM ANALYZE surebus_outbox".into()).await?;
    execute_sql(store, "CHECKPOINT".into()).await
}

async fn measure_relay(table: Table) -> Result<Sample> {
    let sample = move |bench: Arc<BenchEndpoint>, store: PostgresStore| async move {
        fill_table(&store, &bench.endpoint, table).await?;
        let outbox = Outbox::new("bench", store);
        let bus = Bus::builder().outbox(outbox.clone()).connect(&bench.url);
        let relaying = async {
            let bus = bus.await?;
            // This query scans the index entries of the sent rows, so it is polled infrequently.
            let started_at = Instant::now();
            while outbox.oldest().await?.is_some() {
                sleep(started_at.elapsed() / 50).await;
            }
            Ok(bus.shutdown().await?)
        };
        bench.measure_send(table.load, relaying).await
    };
    BenchEndpoint::run(BROKER, move |bench| with_store(move |store| sample(bench, store))).await
}

/// Claims, reads and marks 500 rows in each statement, and sends nothing.
async fn measure_sql_only(store: PostgresStore, table: Table) -> Result<Sample> {
    let batch = "UPDATE surebus_outbox SET state = 'sent' WHERE number = ANY(ARRAY( \
         SELECT number FROM surebus_outbox WHERE bus = 'bench' AND state = 'waiting' \
         ORDER BY due, number LIMIT 500 FOR UPDATE SKIP LOCKED)) RETURNING message_id, envelope, body";
    fill_table(&store, "none", table).await?;
    let (stopwatch, mut relayed) = (Stopwatch::start()?, 0);
    while relayed < table.load.messages {
        let rows =
            sqlx::query_as::<_, (String, String, Vec<u8>)>(batch).fetch_all(store.pool()).await?;
        ensure!(!rows.is_empty(), "the outbox has only {relayed} waiting rows");
        relayed += rows.len();
    }
    stopwatch.rate(relayed)
}

/// Measures from just before the commit, or the direct send, to the start of the handler.
async fn measure_latency(
    bench: Arc<BenchEndpoint>,
    store: PostgresStore,
    sample_count: usize,
    interval: Duration,
    through_outbox: bool,
) -> Result<Sample> {
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let record_arrival = move |_: Order, _: Context| {
        std::future::ready(arrived.send(Instant::now()).map_err(Into::into))
    };
    let endpoint = Endpoint::new(&bench.endpoint).handler(Handler::new("note", record_arrival));
    let builder = Bus::builder().outbox(Outbox::new("bench", store.clone())).endpoint(endpoint);
    let bus = builder.connect(&bench.url).await?;
    let (stopwatch, mut times, order) =
        (Stopwatch::start()?, Vec::new(), Order(Load::new(1, 1024).order(0)));
    for _ in 0..sample_count {
        sleep(interval).await;
        let started_at;
        if through_outbox {
            let mut tx = store.begin().await?;
            bus.within(&store, &mut tx).send(&bench.endpoint, &order).await?;
            started_at = Instant::now();
            tx.commit().await?;
        } else {
            started_at = Instant::now();
            bus.send(&bench.endpoint, &order).await?;
        }
        times.push(arrivals.recv().await.context("the handler was dropped")? - started_at);
    }
    bus.shutdown().await?;
    stopwatch.latency(times)
}

/// Eight writers each insert an order and its outbox row. The raw SQL has no `NOTIFY`, so a relay
/// would have to poll.
async fn measure_writes(store: PostgresStore, load: Load, uses_surebus: bool) -> Result<Sample> {
    let insert = "INSERT INTO surebus_outbox (due, first_due, bus, message_id, destination, envelope, body) \
                  VALUES (0, 0, 'bench', $1, 'topic:bench.order', '{}', $2)";
    let options = OutboxOptions { relay: false, ..Default::default() };
    let bus = Bus::builder().outbox(Outbox::new("bench", store.clone()).options(options));
    let (bus, store) = (&bus.connect("memory://").await?, &store);
    let stopwatch = Stopwatch::start()?;
    let writes = load.send(8, |order| async move {
        let mut tx = store.pool().begin().await?;
        insert_order(&mut tx, order.number).await?;
        if uses_surebus {
            bus.within(store, &mut tx).publish(&Order(order)).await?;
        } else {
            let insert = sqlx::query(insert).bind(surebus::MessageId::fresh().to_string());
            insert.bind(serde_json::to_vec(&order)?).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    });
    writes.await?;
    let sample = stopwatch.rate(load.messages)?;
    verify_order_count(store, load.messages).await.map(|()| sample)
}
