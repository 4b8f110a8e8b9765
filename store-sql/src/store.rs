//! The public store type.

use std::{fmt, sync::Arc};

use sqlx::Pool;
use surebus_core::store::StoreError;

use crate::{
    connection_cache::ConnectionCache,
    dialect::Dialect,
    driver::Param,
    error::{convert_error, convert_transaction_error},
    session::Session,
    state::{Access, StoreState},
    transaction::Transaction,
};

/// An inbox and outbox store on PostgreSQL.
#[cfg(feature = "postgres")]
pub type PostgresStore = SqlStore<sqlx::Postgres>;

/// An inbox and outbox store on SQLite.
#[cfg(feature = "sqlite")]
pub type SqliteStore = SqlStore<sqlx::Sqlite>;

/// An inbox and outbox store in the application's own database. Clones are the same store.
///
/// Its tables are named `surebus_*`, and on PostgreSQL they are in the first schema of `search_path`.
pub struct SqlStore<DB: Dialect> {
    pub(crate) state: Arc<StoreState<DB>>,
}

impl<DB: Dialect> SqlStore<DB> {
    /// Creates a store that uses `pool`.
    ///
    /// When the store finds an unresponsive or read-only connection, it also closes the pool's idle
    /// connections.
    pub fn new(pool: Pool<DB>) -> Self {
        Self::from_parts(pool, None)
    }

    fn from_parts(pool: Pool<DB>, connection_cache: Option<ConnectionCache<DB>>) -> Self {
        Self { state: Arc::new(StoreState::new(pool, connection_cache)) }
    }

    /// Creates a store with a new [pool](Self::pool) for `url`.
    ///
    /// A missing SQLite file is created, and the database is set to WAL mode.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        let pool = DB::connect_pool(url.trim()).await.map_err(convert_error::<DB>)?;
        Ok(Self::from_parts(pool, DB::CHECKED_COMMIT.map(|_| ConnectionCache::new())))
    }

    /// The store's pool, which the application can also use.
    pub fn pool(&self) -> &Pool<DB> {
        self.state.pool.inner()
    }

    /// Creates a store for the same database with a second pool of 2 connections, which has the
    /// first pool's options and hooks and connects on first use.
    ///
    /// A connection makes progress only while the runtime that opened it does. Call this, and use
    /// the result, on the runtime that is to own the connections.
    pub(crate) fn with_separate_pool(&self) -> Self {
        let connect_options = (*self.pool().connect_options()).clone();
        if DB::is_in_memory(&connect_options) {
            return self.clone();
        }
        let pool_options = self.pool().options().clone().min_connections(0).max_connections(2);
        Self::new(pool_options.connect_lazy_with(connect_options))
    }

    /// Begins a transaction in which the application can write, and send with
    /// [`Bus::within`](surebus_core::Bus::within).
    ///
    /// A sqlx transaction works too. On SQLite, this one queues fairly with the store's own writes,
    /// and its commit wakes the relay.
    pub async fn begin(&self) -> Result<Transaction<DB>, StoreError> {
        Transaction::begin(&self.state, DB::BEGIN, Access::Write).await
    }

    /// Commits a sqlx transaction, and wakes the relay. On PostgreSQL any commit wakes the relay,
    /// except behind a pooler in transaction mode.
    pub async fn commit(&self, transaction: sqlx::Transaction<'_, DB>) -> Result<(), StoreError> {
        transaction.commit().await.map_err(convert_transaction_error::<DB>)?;
        self.state.signal_commit();
        Ok(())
    }

    pub(crate) async fn open_session(&self, access: Access) -> Result<Session<DB>, StoreError> {
        self.state.open_session(access).await
    }

    /// Begins an internal transaction that writes.
    pub(crate) async fn begin_write(&self) -> Result<Transaction<DB>, StoreError> {
        Transaction::begin(&self.state, DB::BEGIN_WRITE, Access::Write).await
    }

    /// Begins an internal transaction that only reads.
    pub(crate) async fn begin_read(&self) -> Result<Transaction<DB>, StoreError> {
        Transaction::begin(&self.state, DB::BEGIN_READ, Access::Read).await
    }

    /// Runs one statement in an internal transaction, and returns the number of affected rows.
    pub(crate) async fn execute_in_transaction(
        &self,
        sql: String,
        params: &[Param<'_>],
    ) -> Result<u64, StoreError> {
        let mut transaction = self.begin_write().await?;
        let row_count = transaction.session().execute(sql, params).await?;
        transaction.commit_internal().await.map(|()| row_count)
    }

    /// Runs a query for one integer in an internal transaction.
    pub(crate) async fn fetch_i64_in_transaction(
        &self,
        sql: String,
        params: &[Param<'_>],
    ) -> Result<Option<i64>, StoreError> {
        let mut transaction = self.begin_read().await?;
        let value = transaction.session().fetch_i64(sql, params).await?;
        transaction.commit_internal().await.map(|()| value)
    }
}

impl<DB: Dialect> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        Self { state: Arc::clone(&self.state) }
    }
}

/// Omits the pool, whose `Debug` output contains the password.
impl<DB: Dialect> fmt::Debug for SqlStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlStore").field(&DB::NAME).finish()
    }
}
