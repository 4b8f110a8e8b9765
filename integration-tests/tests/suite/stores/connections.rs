//! PostgreSQL connections that stop responding, or that cannot write.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use sqlx::{PgPool, postgres::PgPoolOptions};
use surebus::{
    OutboxOptions,
    prelude::*,
    store::{OutboxStore, Store},
};
use surebus_integration_tests::{wait_for_value, wait_until};
use surebus_store_sql::PostgresStore;
use tokio::time::timeout;

use super::{
    databases::{Schema, create_postgres_store, execute_sql, query_number},
    fixtures::{
        CREATE_EFFECTS, Job, fill_pool, insert_effect, start_bus, wait_for_effects,
        wait_for_health_cause, wait_without_parking,
    },
};
use crate::servers::Proxy;

/// The documented maximum recovery time with the default settings.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn unresponsive_connections_under_transactional_handlers_are_replaced() {
    let (_, schema) = create_postgres_store().await;
    execute_sql(&schema.url, CREATE_EFFECTS).await;
    execute_sql(&schema.url, "CREATE TABLE total AS SELECT 0 AS n").await;
    let proxy = Arc::new(Proxy::start(&schema.url));
    let store = PostgresStore::connect(&proxy.url()).await.unwrap();
    let (handler_proxy, run_count) = (Arc::clone(&proxy), Arc::new(AtomicUsize::new(0)));
    let handler_run_count = Arc::clone(&run_count);
    let handle = move |job: Job, ctx: Context, mut tx: Tx<PostgresStore>| {
        let (proxy, run_count) = (Arc::clone(&handler_proxy), Arc::clone(&handler_run_count));
        async move {
            // Every handler needs this row's lock, which the orphaned transaction keeps.
            sqlx::query("UPDATE total SET n = n + 1").execute(&mut *tx).await?;
            if run_count.fetch_add(1, SeqCst) == 10 {
                proxy.stall_connections();
            }
            insert_effect(&mut tx, job.n).await?;
            ctx.publish(&Unsubscribed).map(drop)
        }
    };
    // Without polling, the last rows are sent only if the LISTEN connection is replaced too.
    let options = OutboxOptions { poll_interval: Duration::from_secs(3600), ..Default::default() };
    let builder = Bus::builder().inbox(Inbox::new(store.clone()));
    let builder = builder.outbox(Outbox::new("shop", store.clone()).options(options));
    let endpoint = Endpoint::new("main").handler(Handler::transactional("work", handle));
    let bus = builder.endpoint(endpoint).connect("memory://").await.unwrap();
    // The listener's connection must become unresponsive too, so it has to be open first.
    let count_listeners = format!(
        "SELECT count(*) FROM pg_stat_activity \
         WHERE application_name = '{}' AND (query LIKE 'LISTEN%' OR query = 'SELECT')",
        schema.name
    );
    wait_for_value("the listeners", 1, async || query_number(&schema.url, &count_listeners).await)
        .await;
    bus.send_batch("main", &Vec::from_iter((0..50).map(|n| Job { n }))).await.unwrap();
    wait_until("the proxy to stop forwarding", || run_count.load(SeqCst) > 10).await;

    let recovery = async {
        wait_for_health_cause(&bus, "PostgreSQL").await;
        wait_for_effects(&bus, &schema.url, 50).await;
        let count_sent = "SELECT count(*) FROM surebus_outbox WHERE state = 'sent'";
        wait_for_value("the rows sent", 50, async || query_number(&schema.url, count_sent).await)
            .await;
    };
    timeout(RECOVERY_TIMEOUT, recovery).await.unwrap();
    assert_eq!(query_number(&schema.url, "SELECT CAST(n AS BIGINT) FROM total").await, 50);
}

#[derive(serde::Serialize, serde::Deserialize, Message)]
#[message(name = "unsubscribed")]
struct Unsubscribed;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn unresponsive_idle_connections_in_the_applications_pool_are_evicted_together() {
    let (_, schema) = create_postgres_store().await;
    let proxy = Proxy::start(&schema.url);
    let store = PostgresStore::new(PgPool::connect(&proxy.url()).await.unwrap());
    let handler = Handler::new("work", async |_: Job, _: Context| Ok(()));
    let builder = Bus::builder().inbox(Inbox::new(store.clone()));
    let bus = builder.endpoint(Endpoint::new("main").handler(handler)).connect("memory://");
    let bus = bus.await.unwrap();
    fill_pool(store.pool(), 10).await;
    proxy.stall_connections();
    bus.send_batch("main", &Vec::from_iter((0..50).map(|n| Job { n }))).await.unwrap();

    let count_done = "SELECT count(*) FROM surebus_inbox WHERE owner IS NULL";
    let recovery = async {
        wait_for_health_cause(&bus, "PostgreSQL").await;
        let is_done = async || query_number(&schema.url, count_done).await == 50;
        wait_without_parking(&bus, "the inbox records", is_done).await;
    };
    timeout(RECOVERY_TIMEOUT, recovery).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_handler_timeout_on_a_single_unresponsive_connection_consumes_no_attempt() {
    let (_, schema) = create_postgres_store().await;
    execute_sql(&schema.url, CREATE_EFFECTS).await;
    let proxy = Arc::new(Proxy::start(&schema.url));
    let pool = PgPoolOptions::new().max_connections(1).connect(&proxy.url()).await.unwrap();
    // Only the connection that is already open goes through the proxy.
    pool.set_connect_options(schema.url.parse().unwrap());
    let handler_proxy = Arc::clone(&proxy);
    let handle = move |job: Job, _: Context, mut tx: Tx<PostgresStore>| {
        handler_proxy.stall_connections();
        async move { Ok(insert_effect(&mut tx, job.n).await?) }
    };
    let handler = Handler::transactional("work", handle).timeout(Duration::from_secs(3));
    let builder = Bus::builder().inbox(Inbox::new(PostgresStore::new(pool)));
    let bus = builder.endpoint(Endpoint::new("main").handler(handler)).connect("memory://");
    let bus = bus.await.unwrap();
    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_health_cause(&bus, "PostgreSQL").await;
    wait_for_effects(&bus, &schema.url, 1).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_query_that_the_application_cancels_on_an_unresponsive_connection_frees_its_pool_slot() {
    let (_, schema) = create_postgres_store().await;
    let proxy = Proxy::start(&schema.url);
    let store = PostgresStore::connect(&proxy.url()).await.unwrap();
    let mut connection = store.pool().acquire().await.unwrap();
    proxy.stall_connections();
    let query = sqlx::query("SELECT").execute(&mut *connection);
    timeout(Duration::from_millis(10), query).await.unwrap_err();
    drop(connection);
    let eviction = wait_for_value("the pool's size", 0, async || store.pool().size());
    timeout(RECOVERY_TIMEOUT, eviction).await.unwrap();
}

/// Leaves `count` read-only sessions idle in `pool`, whose next connections can write again.
async fn add_read_only_connections(pool: &PgPool, count: usize) {
    let writable = (*pool.connect_options()).clone();
    pool.set_connect_options(writable.clone().options([("default_transaction_read_only", "on")]));
    fill_pool(pool, count).await;
    pool.set_connect_options(writable);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn one_read_only_error_evicts_every_connection_of_the_pool() {
    let (_, schema) = create_postgres_store().await;
    let store = PostgresStore::new(PgPool::connect_lazy(&schema.url).unwrap());
    add_read_only_connections(store.pool(), 5).await;
    let error = store.purge_sent("shop", Duration::ZERO, 1).await.unwrap_err();
    assert!(error.is_outage(), "{error}");
    for _ in 0..10 {
        store.purge_sent("shop", Duration::ZERO, 1).await.unwrap();
    }
    store.verify_schema().await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_read_only_connection_that_the_application_used_does_not_return_to_the_stores_pool() {
    let (_, schema) = create_postgres_store().await;
    execute_sql(&schema.url, CREATE_EFFECTS).await;
    let store = PostgresStore::connect(&schema.url).await.unwrap();
    let mut connection = store.pool().acquire().await.unwrap();
    sqlx::query("SET default_transaction_read_only = on").execute(&mut *connection).await.unwrap();
    insert_effect(&mut connection, 0).await.unwrap_err();
    drop(connection);
    let pool = store.pool();
    wait_for_value("the release", true, async || pool.num_idle() == pool.size() as usize).await;
    insert_effect(&mut pool.acquire().await.unwrap(), 0).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_connection_on_which_a_handlers_statement_was_read_only_is_evicted() {
    let (_, schema) = create_postgres_store().await;
    execute_sql(&schema.url, CREATE_EFFECTS).await;
    let pool = PgPoolOptions::new().max_connections(1).connect_lazy(&schema.url).unwrap();
    let read_only_pid = Arc::new(Mutex::new(None));
    let handle = move |job: Job, _: Context, mut tx: Tx<PostgresStore>| {
        let read_only_pid = Arc::clone(&read_only_pid);
        async move {
            let pid: i32 =
                sqlx::query_scalar("SELECT pg_backend_pid()").fetch_one(&mut *tx).await?;
            if *read_only_pid.lock().get_or_insert(pid) == pid {
                sqlx::query("SET TRANSACTION READ ONLY").execute(&mut *tx).await?;
            }
            Ok(insert_effect(&mut tx, job.n).await?)
        }
    };
    let bus = start_bus(&PostgresStore::new(pool), Handler::transactional("work", handle)).await;
    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_effects(&bus, &schema.url, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_unresponsive_connection_frees_its_pool_slot() {
    let schema = Schema::new().await;
    let proxy = Proxy::start(&schema.url);
    let pool = PgPoolOptions::new().max_connections(1).connect_lazy(&proxy.url()).unwrap();
    let transaction = PostgresStore::new(pool.clone()).begin().await.unwrap();
    proxy.set_black_hole(true);
    timeout(Duration::from_millis(100), transaction.commit()).await.unwrap_err();
    wait_for_value("the pool's size", 0, async || pool.size()).await;
}
