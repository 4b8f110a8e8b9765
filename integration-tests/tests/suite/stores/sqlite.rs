//! Behaviour that is specific to SQLite.

use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use surebus::{OutboxOptions, prelude::*, store::Store};
use surebus_integration_tests::wait_for_value;
use surebus_store_sql::SqliteStore;
use tempfile::TempDir;

use super::{
    databases::{create_sqlite_store, sqlite_url},
    fixtures::Job,
};

#[tokio::test(flavor = "multi_thread")]
async fn several_instances_can_create_and_migrate_one_file_concurrently() {
    let directory = TempDir::new().unwrap();
    let start = async |_| {
        let store = SqliteStore::connect(&sqlite_url(&directory)).await.unwrap();
        store.migrate().await.unwrap();
        store.verify_schema().await.unwrap();
    };
    join_all((0..8).map(start)).await;
}

#[tokio::test]
async fn the_printed_schema_matches_the_golden_file_and_is_equivalent_to_migrate() {
    assert_eq!(SqliteStore::schema(), include_str!("sqlite.sql"));
    let store = SqliteStore::connect("sqlite::memory:").await.unwrap();
    store.verify_schema().await.unwrap_err();
    for _ in 0..2 {
        sqlx::raw_sql(include_str!("sqlite.sql")).execute(store.pool()).await.unwrap();
    }
    store.verify_schema().await.unwrap();
}

#[tokio::test]
async fn both_ways_to_commit_wake_the_relay() {
    let (store, _directory) = create_sqlite_store().await;
    let options = OutboxOptions { poll_interval: Duration::from_secs(3600), ..Default::default() };
    let outbox = Outbox::new("shop", store.clone()).options(options);
    let bus = Bus::builder().outbox(outbox.clone()).connect("memory://").await.unwrap();
    let count_sent = async || outbox.status().await.unwrap().sent;
    for sent_before in [0, 2] {
        let mut store_transaction = store.begin().await.unwrap();
        bus.within(&store, &mut store_transaction).publish(&Job { n: 0 }).await.unwrap();
        store_transaction.commit().await.unwrap();
        wait_for_value("the rows sent", sent_before + 1, count_sent).await;
        let mut sqlx_transaction = store.pool().begin_with("BEGIN IMMEDIATE").await.unwrap();
        bus.within(&store, &mut sqlx_transaction).publish(&Job { n: 0 }).await.unwrap();
        store.commit(sqlx_transaction).await.unwrap();
        wait_for_value("the rows sent", sent_before + 2, count_sent).await;
    }
}

#[tokio::test]
async fn nothing_is_sent_by_a_handler_that_continues_after_a_rollback() {
    let work = async |job: Job, ctx: Context, mut tx: Tx<SqliteStore>| {
        let conflict = "INSERT OR ROLLBACK INTO surebus_migrations VALUES (1)";
        sqlx::query(conflict).execute(&mut *tx).await.unwrap_err();
        ctx.send("other", &job).map(drop)
    };
    let (store, _directory) = create_sqlite_store().await;
    let outbox = Outbox::new("shop", store.clone());
    let endpoint = Endpoint::new("main").handler(Handler::transactional("work", work));
    let builder = Bus::builder().inbox(Inbox::new(store)).outbox(outbox.clone());
    let bus = builder.endpoint(endpoint).connect("memory://").await.unwrap();
    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_value("the errors", 1, async || bus.errors("main").count().await.unwrap()).await;
    assert_eq!(outbox.status().await.unwrap(), Default::default());
}

#[tokio::test]
async fn a_cancelled_call_does_not_erase_a_database_in_memory() {
    let store = SqliteStore::connect("sqlite::memory:").await.unwrap();
    store.migrate().await.unwrap();
    for _ in 0..20 {
        wait_for_value("an idle connection", 1, async || store.pool().num_idle()).await;
        drop(store.begin().now_or_never());
        store.verify_schema().await.unwrap();
    }
}
