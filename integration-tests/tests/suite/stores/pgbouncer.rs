//! The stores behind PgBouncer.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use sqlx::{Connection, PgPool, postgres::PgConnectOptions};
use surebus::{OutboxOptions, prelude::*};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use surebus_store_sql::PostgresStore;

use super::{
    databases::{Role, create_postgres_store, execute_sql, query_number},
    fixtures::{CREATE_EFFECTS, Job, insert_effect, wait_for_effects, wait_without_parking},
};
use crate::servers::pgbouncer;

const MESSAGE_COUNT: i64 = 100;

/// An outbox whose relay runs only when a commit wakes it.
fn build_outbox(store: &PostgresStore) -> Outbox {
    let options = OutboxOptions { poll_interval: Duration::from_secs(3600), ..Default::default() };
    Outbox::new("shop", store.clone()).options(options)
}

/// Passes messages from the outbox to a transactional handler, and from that to a leased one.
async fn assert_store_works(store: PostgresStore, role: &Role) {
    try_join_all((0..4).map(|_| store.migrate())).await.unwrap();
    execute_sql(&role.url, CREATE_EFFECTS).await;
    let forward = async |job: Job, ctx: Context, mut tx: Tx<PostgresStore>| {
        insert_effect(&mut tx, job.n).await?;
        ctx.send("audit", &job).map(drop)
    };
    let audit_count = Arc::new(AtomicUsize::new(0));
    let handler_audit_count = Arc::clone(&audit_count);
    let audit = move |_: Job, _: Context| {
        handler_audit_count.fetch_add(1, SeqCst);
        async { Ok(()) }
    };
    let bus = Bus::builder()
        .inbox(Inbox::new(store.clone()))
        .outbox(build_outbox(&store))
        .endpoint(Endpoint::new("main").handler(Handler::transactional("forward", forward)))
        .endpoint(Endpoint::new("audit").handler(Handler::new("audit", audit)));
    let bus = bus.connect("memory://").await.unwrap();
    for n in 0..MESSAGE_COUNT {
        let mut transaction = store.begin().await.unwrap();
        bus.within(&store, &mut transaction).send("main", &Job { n }).await.unwrap();
        transaction.commit().await.unwrap();
    }
    wait_for_effects(&bus, &role.url, MESSAGE_COUNT).await;
    let count_done = "SELECT count(*) FROM surebus_inbox WHERE owner IS NULL";
    let is_done = async || query_number(&role.url, count_done).await == 2 * MESSAGE_COUNT;
    wait_without_parking(&bus, "the inbox records", is_done).await;
    assert_eq!(audit_count.load(SeqCst), MESSAGE_COUNT as usize);
    // Concurrent statements outside a transaction move between the server connections.
    let outbox = bus.outbox().unwrap();
    try_join_all((0..100).map(|_| outbox.status())).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn transaction_mode_works_on_its_defaults() {
    let role = Role::create().await;
    let pooler = pgbouncer::DedicatedServer::start(&role.url, "transaction").await;
    assert_store_works(PostgresStore::connect(&pooler.url()).await.unwrap(), &role).await;

    let wrong_url = pooler.url().replace(":password@", ":wrong@");
    let error = PostgresStore::connect(&wrong_url).await.unwrap_err();
    assert!(!error.is_outage(), "{error}");
    let error = PostgresStore::new(PgPool::connect_lazy(&pooler.url()).unwrap()).migrate().await;
    assert_contains_all(error.unwrap_err(), &["extra_float_digits(None)"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn transaction_mode_works_with_the_applications_pool() {
    let role = Role::create().await;
    let pooler = pgbouncer::DedicatedServer::start(&role.url, "transaction").await;
    let options: PgConnectOptions = pooler.url().parse().unwrap();
    let options = options.extra_float_digits(None).statement_cache_capacity(0);
    assert_store_works(PostgresStore::new(PgPool::connect_lazy_with(options)), &role).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn session_mode_keeps_prepared_statements_and_notifications() {
    let role = Role::create().await;
    let pooler = pgbouncer::DedicatedServer::start(&role.url, "session").await;
    let store = PostgresStore::connect(&pooler.url()).await.unwrap();
    store.migrate().await.unwrap();
    let bus = Bus::builder().outbox(build_outbox(&store)).connect("memory://").await.unwrap();
    for n in 1..=3 {
        // The store does not see this commit, so only a notification wakes the relay.
        let mut transaction = store.pool().begin().await.unwrap();
        bus.within(&store, &mut transaction).publish(&Job { n: 0 }).await.unwrap();
        assert!(transaction.cached_statements_size() > 0);
        transaction.commit().await.unwrap();
        wait_for_value("the rows sent", n, async || {
            bus.outbox().unwrap().status().await.unwrap().sent
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_direct_connection_keeps_prepared_statements() {
    let (store, _schema) = create_postgres_store().await;
    let mut transaction = store.begin().await.unwrap();
    sqlx::query("SELECT 1").execute(&mut *transaction).await.unwrap();
    assert!(transaction.cached_statements_size() > 0);
}
