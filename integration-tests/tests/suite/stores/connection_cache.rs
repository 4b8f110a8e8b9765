//! The reuse of one handler's PostgreSQL connection for the next handler.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::postgres::PgPoolOptions;
use surebus::store::{BeginOutcome, InboxKey, TransactionalStore};
use surebus_integration_tests::wait_for_value;
use surebus_store_sql::PostgresStore;

use super::databases::create_postgres_store;

const HOUR: Duration = Duration::from_secs(3600);

/// Runs a handler's transaction that sets the session variable `a.b`, and then makes itself
/// read-only. Returns the value that `a.b` had at its start.
async fn run_handler_transaction(store: &PostgresStore, n: i64) -> String {
    let message_id = n.to_string().into();
    let keys = [InboxKey { endpoint: "main".into(), handler: "work".into(), message_id }];
    let BeginOutcome::Open(mut tx) = store.begin_transaction(&keys, HOUR, HOUR).await.unwrap()
    else {
        panic!()
    };
    let select = "SELECT coalesce(current_setting('a.b', true), '')";
    let setting = sqlx::query_scalar(select).fetch_one(&mut *tx).await.unwrap();
    sqlx::raw_sql("SET a.b = 'left'; SET TRANSACTION READ ONLY").execute(&mut *tx).await.unwrap();
    store.commit_transaction(tx).await.unwrap();
    setting
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_cached_connection_begins_a_new_transaction_and_returns_to_the_pool() {
    let (store, _schema) = create_postgres_store().await;
    for n in 0..300 {
        run_handler_transaction(&store, n).await;
    }
    let (pool, count) = (store.pool(), "SELECT count(*) FROM surebus_inbox");
    assert_eq!(sqlx::query_scalar::<_, i64>(count).fetch_one(pool).await.unwrap(), 300);
    wait_for_value("idle connections", true, async || pool.num_idle() == pool.size() as usize)
        .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn consecutive_handlers_do_not_starve_the_application_of_connections() {
    let (store, _schema) = create_postgres_store().await;
    let pool = store.pool();
    let _all_but_one = join_all((1..16).map(|_| pool.acquire())).await;
    run_handler_transaction(&store, 0).await;
    let handlers = async {
        for n in 1..=i64::MAX {
            run_handler_transaction(&store, n).await;
        }
    };
    tokio::select! {
        biased;
        () = handlers => {}
        connection = pool.acquire() => drop(connection.unwrap()),
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_hooks_of_the_applications_pool_run_between_any_two_handlers() {
    let (_migrated, schema) = create_postgres_store().await;
    let pool = PgPoolOptions::new().max_connections(1).after_release(|connection, _| {
        Box::pin(async { sqlx::query("SET a.b = ''").execute(connection).await.map(|_| true) })
    });
    let store = PostgresStore::new(pool.connect_lazy(&schema.url).unwrap());
    for n in 0..5 {
        assert_eq!(run_handler_transaction(&store, n).await, "");
    }
}
