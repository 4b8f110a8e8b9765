//! Behaviour that is specific to PostgreSQL.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{Connection, postgres::PgPoolOptions};
use surebus::{
    Flow, OutboxOptions,
    prelude::*,
    store::{BeginOutcome, InboxKey, OutboxStore, ReadLimit, Store, TransactionalStore},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use surebus_store_sql::PostgresStore;
use tokio::time::sleep;

use super::{
    databases::{Schema, create_postgres_store},
    fixtures::{Job, insert_effect},
};
use crate::servers;

const CREATE_UNIQUE_EFFECTS: &str =
    "CREATE TABLE effects (n BIGINT UNIQUE DEFERRABLE INITIALLY DEFERRED)";
const HOUR: Duration = Duration::from_secs(3600);

async fn start_bus_with_effects_table(
    store: &PostgresStore,
    handler: Handler<PostgresStore>,
) -> Bus {
    sqlx::query(CREATE_UNIQUE_EFFECTS).execute(store.pool()).await.unwrap();
    let options = OutboxOptions { poll_interval: HOUR, ..Default::default() };
    let builder = Bus::builder().state(store.clone()).inbox(Inbox::new(store.clone()));
    let builder = builder.outbox(Outbox::new("shop", store.clone()).options(options));
    builder.endpoint(Endpoint::new("main").handler(handler)).connect("memory://").await.unwrap()
}

async fn fetch_effects(store: &PostgresStore) -> Option<Vec<i64>> {
    sqlx::query_scalar("SELECT n FROM effects ORDER BY n").fetch_all(store.pool()).await.ok()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn several_instances_can_migrate_concurrently() {
    let schema = Schema::new().await;
    let stores = join_all((0..8).map(|_| PostgresStore::connect(&schema.url))).await;
    for migrated in join_all(stores.iter().map(|store| store.as_ref().unwrap().migrate())).await {
        migrated.unwrap();
    }
    stores[0].as_ref().unwrap().verify_schema().await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_printed_schema_matches_the_golden_file_and_is_equivalent_to_migrate() {
    assert_eq!(PostgresStore::schema(), include_str!("postgres.sql"));
    let schema = Schema::new().await;
    let store = PostgresStore::connect(&schema.url).await.unwrap();
    assert_contains_all(store.verify_schema().await.unwrap_err(), &["version 0", "migrate"]);
    for _ in 0..2 {
        sqlx::raw_sql(include_str!("postgres.sql")).execute(store.pool()).await.unwrap();
    }
    store.verify_schema().await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn fetching_due_rows_does_not_scan_the_sent_rows() {
    let schema = Schema::new().await;
    // A connection flushes only its own statistics, so the pool has a single one.
    let pool = PgPoolOptions::new().max_connections(1).connect_lazy(&schema.url).unwrap();
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    // The planner's statistics describe a backlog, of which all but the last ten rows have since
    // been sent.
    let insert_sent_rows = "ALTER TABLE surebus_outbox SET (autovacuum_enabled = false); \
        INSERT INTO surebus_outbox (due, first_due, bus, message_id, destination, envelope, body) \
        SELECT 0, 0, 'shop', n, 'endpoint:main', '{\"version\":1}', '' \
        FROM generate_series(1, 10000) AS n; \
        ANALYZE surebus_outbox; \
        UPDATE surebus_outbox SET state = 'sent', due = 1 WHERE number <= 9990";
    sqlx::raw_sql(insert_sent_rows).execute(&pool).await.unwrap();
    let count_rows_read = async || -> i64 {
        sqlx::raw_sql("SELECT pg_stat_force_next_flush()").execute(&pool).await.unwrap();
        let select = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables \
                    WHERE relid = CAST('surebus_outbox' AS regclass)";
        sqlx::query_scalar(select).fetch_one(&pool).await.unwrap()
    };

    let before = count_rows_read().await;
    let due =
        store.fetch_due_rows("shop", &[], ReadLimit { rows: 100, bytes: 1 << 20 }).await.unwrap();
    let read_count = count_rows_read().await - before;
    assert_eq!(due.len(), 10);
    assert!((10..100).contains(&read_count), "the query read {read_count} rows");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_wrong_password_is_named_and_never_shown() {
    let mut url = url::Url::parse(&servers::postgres::get_shared_url().await).unwrap();
    url.set_password(Some("hunter2")).unwrap();
    let error = PostgresStore::connect(url.as_str()).await.unwrap_err();
    let store = PostgresStore::new(PgPoolOptions::new().connect_lazy(url.as_str()).unwrap());
    assert_contains_all(&error, &["password"]);
    assert!(!error.is_outage() && !format!("{error:?} {store:?}").contains("hunter2"));
    url.set_query(Some("sslpassword=hunter2"));
    let error = PostgresStore::connect(url.as_str()).await.unwrap_err().to_string();
    assert!(error.contains("sslpassword") && !error.contains("hunter2"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_transaction_that_cannot_commit_is_a_failure_and_never_a_silent_success() {
    let work = async |job: Job, _: Context<PostgresStore>, mut tx: Tx<PostgresStore>| {
        insert_effect(&mut tx, job.n).await?;
        match job.n {
            0 => drop(sqlx::query("SELECT 1 / 0").execute(&mut *tx).await),
            1 => insert_effect(&mut tx, job.n).await?,
            2 => drop(sqlx::query("SELECT pg_sleep(20)").execute(&mut *tx).await),
            3 => drop(tokio::spawn(async move { (sleep(HOUR).await, tx) })),
            _ => {
                let mut nested = tx.begin().await?;
                insert_effect(&mut nested, 99).await?;
                nested.commit().await?;
                return Err("failure after a nested commit".into());
            }
        }
        Ok(())
    };
    let (store, _schema) = create_postgres_store().await;
    let bus = start_bus_with_effects_table(
        &store,
        Handler::transactional("work", work).timeout(Duration::from_secs(5)),
    )
    .await;
    bus.send_batch("main", &[0, 1, 2, 3, 4].map(|n| Job { n })).await.unwrap();
    wait_for_value("the parked count", 5, async || bus.errors("main").count().await.unwrap()).await;
    let mut parked = bus.errors("main").browse(&Filter::all()).await.unwrap();
    parked.sort_by_key(|message| message.decode::<Job>().unwrap().n);
    for (message, cause) in
        parked.iter().zip(["aborted", "unique", "timed out", "outlived", "nested"])
    {
        assert_contains_all(message.error().unwrap(), &[cause]);
    }
    assert_eq!(fetch_effects(&store).await, Some(vec![]));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_message_that_always_terminates_its_own_connection_is_parked() {
    let work = async |_: Job, _: Context<PostgresStore>, mut tx: Tx<PostgresStore>| {
        sqlx::query("SELECT pg_terminate_backend(pg_backend_pid())").execute(&mut *tx).await?;
        Ok(())
    };
    let (store, _schema) = create_postgres_store().await;
    let retry = Retry::fixed(2, Duration::ZERO);
    let bus =
        start_bus_with_effects_table(&store, Handler::transactional("work", work).retry(retry))
            .await;
    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_value("the parked count", 1, async || bus.errors("main").count().await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn handlers_that_also_use_the_pool_do_not_exhaust_it() {
    let work = async |job: Job, ctx: Context<PostgresStore>, mut tx: Tx<PostgresStore>| {
        sleep(Duration::from_millis(20)).await;
        sqlx::query("SELECT").execute(ctx.state().pool()).await?;
        Ok(insert_effect(&mut tx, job.n).await?)
    };
    let schema = Schema::new().await;
    let store = PostgresStore::new(
        PgPoolOptions::new().max_connections(4).connect_lazy(&schema.url).unwrap(),
    );
    store.migrate().await.unwrap();
    sqlx::query(CREATE_UNIQUE_EFFECTS).execute(store.pool()).await.unwrap();
    let endpoint = |name| {
        Endpoint::new(name)
            .handler(Handler::transactional("work", work))
            .inbox(Inbox::new(store.clone()))
    };
    let builder =
        Bus::builder().state(store.clone()).endpoint(endpoint("a")).endpoint(endpoint("b"));
    let bus = builder.connect("memory://").await.unwrap();
    for n in 0..40 {
        bus.send(["a", "b"][n as usize % 2], &Job { n }).await.unwrap();
    }
    wait_for_value("the effects", Some(Vec::from_iter(0..40)), async || {
        fetch_effects(&store).await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_open_transaction_makes_its_key_busy_until_it_has_been_idle_too_long() {
    let (store, _schema) = create_postgres_store().await;
    let keys =
        [InboxKey { endpoint: "main".into(), handler: "work".into(), message_id: "id".into() }];
    let begin =
        async |idle_timeout| store.begin_transaction(&keys, HOUR, idle_timeout).await.unwrap();
    let BeginOutcome::Open(running) = begin(HOUR).await else { panic!() };
    assert!(matches!(begin(HOUR).await, BeginOutcome::Busy(_)));
    running.rollback().await.unwrap();
    let BeginOutcome::Open(frozen) = begin(Duration::from_millis(100)).await else { panic!() };
    wait_for_value("the key to be free", true, async || {
        matches!(begin(HOUR).await, BeginOutcome::Open(_))
    })
    .await;
    assert!(frozen.commit().await.unwrap_err().is_outage());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn killing_the_server_under_load_consumes_no_attempt_and_repeats_no_effect() {
    let server = servers::postgres::DedicatedServer::start("").await;
    let store = PostgresStore::connect(&server.url()).await.unwrap();
    store.migrate().await.unwrap();
    let work = async |job: Job, ctx: Context<PostgresStore>, mut tx: Tx<PostgresStore>| {
        sleep(Duration::from_millis(100)).await;
        insert_effect(&mut tx, job.n).await?;
        if job.n < 900 {
            ctx.send("main", &Job { n: job.n + 100 })?;
        }
        Ok(())
    };
    let bus = start_bus_with_effects_table(&store, Handler::transactional("work", work)).await;
    bus.send_batch("main", &Vec::from_iter((0..100).map(|n| Job { n }))).await.unwrap();
    wait_for_value("some effects", true, async || fetch_effects(&store).await.unwrap().len() > 40)
        .await;
    server.kill().await;
    wait_for_value("a pause", true, async || bus.health().endpoints[0].flow != Flow::Open).await;
    server.restart().await;

    wait_for_value("the effects", Some(Vec::from_iter(0..1000)), async || {
        fetch_effects(&store).await
    })
    .await;
    let outbox = bus.outbox().unwrap();
    wait_for_value("the rows sent", 900, async || outbox.status().await.unwrap().sent).await;
    assert_eq!(bus.errors("main").count().await.unwrap(), 0);
}
