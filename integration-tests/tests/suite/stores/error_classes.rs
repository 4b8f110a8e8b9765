//! Which database errors count against a message, and which are reported as an outage.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, Connection, PgConnection, SqlitePool, sqlite::SqlitePoolOptions};
use surebus::{
    prelude::*,
    store::{OutboxStore, StoreError},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use surebus_store_sql::{PostgresStore, SqliteStore};

use super::{
    databases::{Role, create_postgres_store, create_sqlite_store, execute_sql, sqlite_url},
    fixtures::{
        CREATE_EFFECTS, Job, insert_effect, start_bus, wait_for_effects, wait_for_health_cause,
        wait_without_parking,
    },
};

/// More than the 5 conflicts that are retried without a pause.
const FAILURE_COUNT: usize = 7;

fn class_name(error: &StoreError) -> &'static str {
    match (error.is_outage(), error.is_environment_fault()) {
        _ if error.is_conflict() => "conflict",
        (true, true) => "degraded",
        (true, false) => "unavailable",
        (false, true) => "misconfigured",
        (false, false) => "refused",
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn each_sqlstate_of_a_stores_statement_has_its_class() {
    let (store, schema) = create_postgres_store().await;
    let create_trigger = "CREATE FUNCTION raise_code() RETURNS trigger LANGUAGE plpgsql AS \
        $$ BEGIN RAISE 'injected' USING ERRCODE = NEW.bus; END $$; \
        CREATE TRIGGER raise_code BEFORE INSERT ON surebus_relay \
        FOR EACH ROW EXECUTE FUNCTION raise_code()";
    execute_sql(&schema.url, create_trigger).await;
    let expected_classes = [
        ("conflict", "40000 40001 40P01 72000"),
        ("degraded", "25006 53000 53100 53300 55P03 57P03 58030"),
        (
            "unavailable",
            "55006 58P01 08006 08P01 25P03 25P04 40003 53200 53400 57014 57P01 57P05 XX000",
        ),
        ("misconfigured", "0A000 28P01 3D000 3F000 42501 42703 42P01 55000 57P04 F0000 XX001"),
        ("refused", "21000 22021 23505 25P02 27000 40002 44000 54000 P0001 ZZ123"),
    ];
    for (expected, codes) in expected_classes {
        for code in codes.split(' ') {
            let error = store.acquire_relay_lease(code, 1, Duration::ZERO).await.unwrap_err();
            assert_eq!(class_name(&error), expected, "{code}: {error}");
            assert_contains_all(error, &[code, "injected"]);
        }
    }
}

/// Makes a handler's statement, or with `at_commit` its commit, fail with `code` until that has
/// happened [`FAILURE_COUNT`] times and health has shown it.
async fn assert_consumes_no_attempt(code: &'static str, at_commit: bool) {
    let (store, schema) = create_postgres_store().await;
    let timing = if at_commit { "INITIALLY DEFERRED" } else { "" };
    let create_tables = format!(
        "{CREATE_EFFECTS}; CREATE FUNCTION raise_code() RETURNS trigger LANGUAGE plpgsql AS \
         $$ BEGIN RAISE 'injected' USING ERRCODE = '{code}'; END $$; \
         CREATE CONSTRAINT TRIGGER raise_code AFTER INSERT ON effects {timing} \
         FOR EACH ROW WHEN (NEW.n < 0) EXECUTE FUNCTION raise_code()"
    );
    execute_sql(&schema.url, &create_tables).await;
    let is_reported = Arc::new(AtomicBool::new(false));
    let (handler_is_reported, run_count) = (Arc::clone(&is_reported), AtomicUsize::new(0));
    let handle = move |job: Job, _: Context, mut tx: Tx<PostgresStore>| {
        let should_fail =
            run_count.fetch_add(1, SeqCst) < FAILURE_COUNT || !handler_is_reported.load(SeqCst);
        async move {
            let inserted = insert_effect(&mut tx, if should_fail { -1 } else { job.n }).await;
            Ok(inserted.map_err(OpaqueError)?)
        }
    };
    let bus = start_bus(&store, Handler::transactional("work", handle)).await;
    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_health_cause(&bus, "injected").await;
    is_reported.store(true, SeqCst);
    wait_for_effects(&bus, &schema.url, 1).await;
}

/// Hides sqlx's own error from the chain and keeps its source, as `anyhow` does.
#[derive(Debug)]
struct OpaqueError(sqlx::Error);

impl std::fmt::Display for OpaqueError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for OpaqueError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_fault_of_the_host_or_a_concurrent_transaction_consumes_no_attempt() {
    let cases =
        [("40001", false), ("40001", true), ("40P01", false), ("55P03", false), ("53100", true)];
    join_all(cases.map(|(code, at_commit)| assert_consumes_no_attempt(code, at_commit))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_handler_timeout_while_waiting_for_a_lock_consumes_no_attempt() {
    let (store, schema) = create_postgres_store().await;
    execute_sql(&schema.url, CREATE_EFFECTS).await;
    let mut blocker = PgConnection::connect(&schema.url).await.unwrap();
    sqlx::raw_sql("BEGIN; LOCK effects").execute(&mut blocker).await.unwrap();
    let handle = async |job: Job, _: Context, mut tx: Tx<PostgresStore>| {
        Ok(insert_effect(&mut tx, job.n).await?)
    };
    let handler = Handler::transactional("work", handle).timeout(Duration::from_secs(3));
    let bus = start_bus(&store, handler).await;
    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_health_cause(&bus, "waiting for a lock").await;
    blocker.close().await.unwrap();
    wait_for_effects(&bus, &schema.url, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_invalid_statement_of_a_handler_consumes_an_attempt() {
    let (store, _schema) = create_postgres_store().await;
    let handle = async |_: Job, _: Context, mut tx: Tx<PostgresStore>| {
        sqlx::query("SELECT FROM no_such_table").execute(&mut *tx).await?;
        Ok(())
    };
    let bus = start_bus(&store, Handler::transactional("work", handle)).await;
    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_value("the parked count", 1, async || bus.errors("main").count().await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_missing_permission_refuses_a_send_and_parks_no_message() {
    let role = Role::create().await;
    let store = PostgresStore::connect(&role.url).await.unwrap();
    store.migrate().await.unwrap();
    let handle = async |job: Job, ctx: Context, mut tx: Tx<PostgresStore>| {
        insert_effect(&mut tx, job.n).await?;
        ctx.send_with("main", &job, SendOptions::new().delay(Duration::from_secs(3600))).map(drop)
    };
    let bus = start_bus(&store, Handler::transactional("work", handle)).await;
    let revoke = format!("{CREATE_EFFECTS}; REVOKE INSERT ON surebus_outbox FROM current_user");
    execute_sql(&role.url, &revoke).await;

    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_health_cause(&bus, "permission denied").await;
    let mut transaction = store.begin().await.unwrap();
    let sent = bus.within(&store, &mut transaction).send("main", &Job { n: 1 }).await;
    transaction.rollback().await.unwrap();
    execute_sql(&role.url, "GRANT INSERT ON surebus_outbox TO current_user").await;
    wait_for_effects(&bus, &role.url, 1).await;
    let error = sent.unwrap_err();
    assert_eq!(error.kind(), surebus::SendErrorKind::Refused);
    assert_contains_all(error, &["permission denied"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_sqlite_database_consumes_no_attempt() {
    let (_, directory) = create_sqlite_store().await;
    let pool = SqlitePoolOptions::new().max_connections(1).connect(&sqlite_url(&directory)).await;
    let store = SqliteStore::new(pool.unwrap());
    let execute = async |sql: &str| {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(store.pool()).await.unwrap();
    };
    execute("CREATE TABLE files (content BLOB); PRAGMA max_page_count = 100").await;
    let handle = async |_: Job, _: Context, mut tx: Tx<SqliteStore>| {
        sqlx::query("INSERT INTO files VALUES (zeroblob(1000000))").execute(&mut *tx).await?;
        Ok(())
    };
    let bus = start_bus(&store, Handler::transactional("work", handle)).await;
    bus.send("main", &Job { n: 0 }).await.unwrap();
    wait_for_health_cause(&bus, "disk is full").await;
    execute("PRAGMA max_page_count = 10000").await;
    let count_files = || sqlx::query_scalar::<_, i64>("SELECT count(*) FROM files");
    let is_written = async || count_files().fetch_one(store.pool()).await.unwrap() == 1;
    wait_without_parking(&bus, "the file", is_written).await;
}

#[tokio::test]
async fn a_read_only_or_invalid_sqlite_file_is_a_misconfiguration() {
    let (_store, directory) = create_sqlite_store().await;
    let read_only = SqlitePool::connect(&(sqlite_url(&directory) + "?mode=ro")).await.unwrap();
    let error = SqliteStore::new(read_only)
        .acquire_relay_lease("shop", 1, Duration::ZERO)
        .await
        .unwrap_err();
    assert_eq!(class_name(&error), "misconfigured", "{error}");

    let path = directory.path().join("text.db");
    std::fs::write(&path, "not a database, and longer than its header".repeat(10)).unwrap();
    let error = SqliteStore::connect(&format!("sqlite://{}", path.display())).await.unwrap_err();
    assert_eq!(class_name(&error), "misconfigured", "{error}");
}
