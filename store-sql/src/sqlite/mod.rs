//! The SQLite dialect.

mod result_code;

use std::time::Duration;

use sqlx::{
    Pool, Sqlite,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::time::{Instant, sleep};

use crate::{
    dialect::{Dialect, Engine, SqlSyntax},
    driver::impl_driver,
    error_class::ErrorClass,
};

/// How long to wait for another process to release the write lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(20);

impl_driver!(Sqlite, |numbers: &[i64]| serde_json::Value::from(numbers).to_string());

impl Dialect for Sqlite {}

impl SqlSyntax for Sqlite {
    const MIGRATIONS: &[&str] = &[
        include_str!("../../migrations/sqlite/1.sql"),
        include_str!("../../migrations/sqlite/2.sql"),
        include_str!("../../migrations/sqlite/3.sql"),
    ];
    const LOCK_SCHEMA: &str = "";
    const FIND_MIGRATIONS_TABLE: &str =
        "SELECT 1 FROM sqlite_schema WHERE name = 'surebus_migrations'";
    // A deferred transaction that reads first would fail instead of waiting, if another connection
    // wrote before its own first write.
    const BEGIN: &str = "BEGIN IMMEDIATE";
    const BEGIN_WRITE: &str = "BEGIN IMMEDIATE";
    const BEGIN_READ: &str = "BEGIN";
    const CHECKED_COMMIT: Option<&str> = None;
    const NOW: &str = "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)";
    const JSON_ELEMENTS: &str = "json_each($1)";
    const TRY_LOCK_KEY: &str = "$3 IS NOT NULL";
    const ROW_LOCATOR: &str = "rowid";
    const SKIP_LOCKED: &str = "";
    const NOTIFY_CLAUSE: &str = "";

    fn select_integers(placeholder: &str) -> String {
        format!("SELECT value FROM json_each({placeholder})")
    }

    fn in_subquery(column: &str, query: &str) -> String {
        format!("{column} IN ({query})")
    }
}

impl Engine for Sqlite {
    const IS_EMBEDDED: bool = true;

    fn classify_code(code: &str, _message: &str) -> ErrorClass {
        result_code::classify(code)
    }

    fn is_in_memory(options: &SqliteConnectOptions) -> bool {
        !options.get_filename().is_file()
    }

    async fn connect_pool(url: &str) -> sqlx::Result<Pool<Self>> {
        let options = url.parse::<SqliteConnectOptions>()?.create_if_missing(true);
        let options = options.journal_mode(SqliteJournalMode::Wal).busy_timeout(BUSY_TIMEOUT);
        let options = options.synchronous(SqliteSynchronous::Full);
        let mut pool = SqlitePoolOptions::new();
        if url.contains(":memory:") || url.contains("mode=memory") {
            // An in-memory database is lost when its connection closes, which would happen if the
            // pool's ping were cancelled.
            pool = pool
                .max_connections(1)
                .test_before_acquire(false)
                .idle_timeout(None)
                .max_lifetime(None);
        }
        // The busy timeout does not apply when two processes enable WAL mode concurrently, so retry
        // here.
        let deadline = Instant::now() + BUSY_TIMEOUT;
        loop {
            match pool.clone().connect_with(options.clone()).await {
                Err(error) if is_busy(&error) && Instant::now() < deadline => {
                    sleep(Duration::from_millis(20)).await;
                }
                result => return result,
            }
        }
    }
}

fn is_busy(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == "5")
}
