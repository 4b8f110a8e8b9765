//! The traits for everything that differs between PostgreSQL and SQLite.

use sqlx::{Connection, Database, Pool, database::HasStatementCache};
use tokio::sync::Notify;

use crate::{
    driver::Driver,
    error_class::ErrorClass,
    transaction_tag::{BackendState, TransactionTag},
};

/// A database that a [`SqlStore`](crate::SqlStore) supports: `sqlx::Postgres` or `sqlx::Sqlite`.
pub trait Dialect: SqlSyntax + Engine + Driver {}

/// The SQL fragments that differ between the databases.
pub trait SqlSyntax {
    /// The migration scripts. The one at index `i` upgrades schema version `i` to `i + 1`.
    const MIGRATIONS: &[&str];
    /// Blocks concurrent migrations until the transaction ends.
    const LOCK_SCHEMA: &str;
    /// Selects a row if the table `surebus_migrations` exists.
    const FIND_MIGRATIONS_TABLE: &str;
    /// Begins an application's transaction.
    const BEGIN: &str;
    /// Begins an internal transaction that writes.
    const BEGIN_WRITE: &str;
    /// Begins an internal transaction that only reads.
    const BEGIN_READ: &str;
    /// Commits, or fails if the transaction was aborted. It leaves an empty transaction open, which
    /// is rolled back later. `None` if a plain commit is sufficient.
    const CHECKED_COMMIT: Option<&str>;
    /// The current time in milliseconds since 1970, rounded down.
    const NOW: &str;
    /// A table with one row for each element of the JSON array `$1`, in the column `value`.
    const JSON_ELEMENTS: &str;
    /// A condition that holds if no other transaction has locked the inbox key in `value`. `$3` is
    /// the idle timeout of the transaction.
    const TRY_LOCK_KEY: &str;
    /// The system column that identifies a row of any table.
    const ROW_LOCATOR: &str;
    /// The clause that makes a `SELECT` lock its rows, and skip those that are already locked.
    const SKIP_LOCKED: &str;
    /// The last clause of a statement that makes outbox rows ready, so that its commit notifies the
    /// relays.
    const NOTIFY_CLAUSE: &str;

    /// A query for the elements of the [`Param::Integers`](crate::driver::Param::Integers) at
    /// `placeholder`.
    fn select_integers(placeholder: &str) -> String;

    /// A condition that `column` is in the results of `query`, planned as one lookup per result.
    fn in_subquery(column: &str, query: &str) -> String;

    /// Begins a handler's transaction, so that [`Engine::terminate_transaction`] finds it by `tag`.
    fn build_tagged_begin(_tag: TransactionTag) -> String {
        Self::BEGIN.into()
    }
}

/// The handling of connections and error codes that differs between the databases.
pub trait Engine: Database + HasStatementCache {
    /// Whether the database runs in this process, with one writer at a time.
    const IS_EMBEDDED: bool;

    /// Creates the pool of [`SqlStore::connect`](crate::SqlStore::connect).
    fn connect_pool(url: &str) -> impl Future<Output = sqlx::Result<Pool<Self>>> + Send;

    /// Whether the database exists only in the memory of this process.
    fn is_in_memory(_options: &<Self::Connection as Connection>::Options) -> bool {
        false
    }

    /// Classifies the database error with this `code` and `message`.
    fn classify_code(code: &str, message: &str) -> ErrorClass;

    /// How an operator can fix that error, if `message` does not say.
    fn suggest_fix(_code: &str, _message: &str) -> Option<&'static str> {
        None
    }

    /// Terminates the transaction of `tag` from a new connection. The default suits an embedded
    /// database, where a transaction always ends with its connection.
    fn terminate_transaction(
        _options: &<Self::Connection as Connection>::Options,
        _tag: TransactionTag,
    ) -> impl Future<Output = sqlx::Result<BackendState>> + Send {
        std::future::ready(Ok(BackendState::Disconnected))
    }

    /// Notifies `wake` of each commit of outbox rows for `bus`, until the connection fails.
    ///
    /// Returns `Ok` only if the database cannot deliver such notifications.
    fn listen_for_commits(
        _pool: &Pool<Self>,
        _bus: &str,
        _wake: &Notify,
    ) -> impl Future<Output = sqlx::Result<()>> + Send {
        std::future::ready(Ok(()))
    }
}
