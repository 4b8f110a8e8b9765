//! A connection from the pool, and the statements that the store runs on it.

use std::{sync::Arc, time::Duration};

use sqlx::{Connection, SqlStr, pool::PoolConnection};
use sqlx_core::transaction::TransactionManager;
use surebus_core::store::StoreError;
use tokio::{sync::OwnedMutexGuard, time::Instant};

use crate::{
    dialect::Dialect,
    driver::Param,
    error::{classify, convert_error},
    error_class::ErrorClass,
    pool::ManagedPool,
    row_reader::RowReader,
    timeout::{RESPONSE_TIMEOUT, with_timeout},
    transaction_tag::TransactionTag,
};

/// The timeout of a commit or a rollback, which may wait for a disk, a standby or a statement.
pub(crate) const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Begins the transaction around a single statement. The timeout releases the locks of an
/// unresponsive connection.
const BEGIN_SINGLE: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '10s'";

/// A pooled connection. Dropping it returns the connection to the pool, or closes an unusable one.
pub(crate) struct Session<DB: Dialect> {
    pub(crate) connection: PoolConnection<DB>,
    state: ConnectionState<DB>,
    /// Set while a handler's transaction may be open on the server.
    pub(crate) tag: Option<TransactionTag>,
    pub(crate) acquired_at: Instant,
    _write_guard: Option<OwnedMutexGuard<()>>,
}

/// The state that decides whether a connection can return to the pool.
struct ConnectionState<DB: Dialect> {
    pool: Arc<ManagedPool<DB>>,
    generation: u64,
    /// When the request in flight was sent, if there is one.
    pending_since: Option<Instant>,
    is_broken: bool,
}

impl<DB: Dialect> ConnectionState<DB> {
    /// Awaits `request`, and records whether it leaves the connection usable. `timeout` does not
    /// apply to an embedded database.
    async fn track_request<T>(
        &mut self,
        timeout: Option<Duration>,
        request: impl Future<Output = sqlx::Result<T>>,
    ) -> sqlx::Result<T> {
        self.pending_since = Some(Instant::now());
        let result = match timeout.filter(|_| !DB::IS_EMBEDDED) {
            Some(timeout) => with_timeout(timeout, async { Ok(request.await) }).await?,
            None => request.await,
        };
        self.pending_since = None;
        if let Err(error) = &result {
            let class = classify::<DB>(error);
            self.is_broken |= class == ErrorClass::Connection;
            if class.affects_pool() {
                self.pool.evict_generation(self.generation);
            }
        }
        result
    }
}

impl<DB: Dialect> Session<DB> {
    /// Acquires a connection from `pool`. `write_guard` is held until the session is dropped.
    pub(crate) async fn acquire(
        pool: Arc<ManagedPool<DB>>,
        write_guard: Option<OwnedMutexGuard<()>>,
    ) -> Result<Self, StoreError> {
        let (connection, generation) = pool.acquire().await.map_err(convert_error::<DB>)?;
        let state = ConnectionState { pool, generation, pending_since: None, is_broken: false };
        let acquired_at = Instant::now();
        Ok(Self { connection, state, tag: None, acquired_at, _write_guard: write_guard })
    }

    /// Runs `sql`, and returns the number of affected rows.
    pub(crate) async fn execute(
        &mut self,
        sql: String,
        params: &[Param<'_>],
    ) -> Result<u64, StoreError> {
        let is_wrapped = self.begin_if_unprepared().await?;
        let result =
            self.state.track_request(None, DB::execute(&mut self.connection, sql, params)).await;
        self.finish_statement(is_wrapped, result).await
    }

    /// Runs `sql`, and converts each result row with `map_row`.
    pub(crate) async fn fetch<T>(
        &mut self,
        sql: String,
        params: &[Param<'_>],
        map_row: impl Fn(&mut RowReader<'_, DB>) -> sqlx::Result<T> + Send,
    ) -> Result<Vec<T>, StoreError> {
        let is_wrapped = self.begin_if_unprepared().await?;
        let result =
            self.state.track_request(None, DB::fetch(&mut self.connection, sql, params)).await;
        let rows = self.finish_statement(is_wrapped, result).await?.into_iter();
        rows.map(|row| map_row(&mut RowReader::new(&row)).map_err(convert_error::<DB>)).collect()
    }

    /// Runs a query for one integer. Returns `None` if it is `NULL`, or if there is no row.
    pub(crate) async fn fetch_i64(
        &mut self,
        sql: String,
        params: &[Param<'_>],
    ) -> Result<Option<i64>, StoreError> {
        Ok(self.fetch(sql, params, |row| row.read_optional_i64()).await?.pop().flatten())
    }

    /// Runs several statements, which have no parameters.
    pub(crate) async fn run_script(
        &mut self,
        sql: String,
        timeout: Option<Duration>,
    ) -> sqlx::Result<()> {
        self.state.track_request(timeout, DB::run_script(&mut self.connection, sql)).await
    }

    pub(crate) async fn begin(&mut self, statement: SqlStr) -> Result<(), StoreError> {
        let begin = DB::TransactionManager::begin(&mut self.connection, Some(statement));
        self.state.track_request(Some(RESPONSE_TIMEOUT), begin).await.map_err(convert_error::<DB>)
    }

    pub(crate) async fn commit(&mut self) -> sqlx::Result<()> {
        let commit = DB::TransactionManager::commit(&mut self.connection);
        self.state.track_request(Some(COMMIT_TIMEOUT), commit).await
    }

    pub(crate) async fn rollback(&mut self) -> sqlx::Result<()> {
        let rollback = DB::TransactionManager::rollback(&mut self.connection);
        self.state.track_request(Some(COMMIT_TIMEOUT), rollback).await
    }

    pub(crate) fn transaction_depth(&self) -> usize {
        DB::TransactionManager::get_transaction_depth(&self.connection)
    }

    /// Whether this connection's generation has been evicted.
    pub(crate) fn is_stale(&self) -> bool {
        self.state.generation != self.state.pool.generation()
    }

    /// Closes every connection of this one's generation.
    pub(crate) fn evict_generation(&self) {
        self.state.pool.evict_generation(self.state.generation);
    }

    /// Begins a transaction if the connection has no cached statement, and returns whether it did.
    ///
    /// Without its statement cache, sqlx parses and binds in two round trips, and only a
    /// transaction makes a pooler send both to one server session. With the cache enabled, this
    /// happens once per connection.
    async fn begin_if_unprepared(&mut self) -> Result<bool, StoreError> {
        let is_needed = !DB::IS_EMBEDDED
            && self.transaction_depth() == 0
            && self.connection.cached_statements_size() == 0;
        if is_needed {
            self.begin(SqlStr::from_static(BEGIN_SINGLE)).await?;
        }
        Ok(is_needed)
    }

    async fn finish_statement<T>(
        &mut self,
        is_wrapped: bool,
        result: sqlx::Result<T>,
    ) -> Result<T, StoreError> {
        if is_wrapped && result.is_ok() {
            self.commit().await.map_err(convert_error::<DB>)?;
        } else if is_wrapped {
            DB::TransactionManager::start_rollback(&mut self.connection);
        }
        result.map_err(convert_error::<DB>)
    }
}

impl<DB: Dialect> Drop for Session<DB> {
    fn drop(&mut self) {
        let (pending_since, depth) = (self.state.pending_since, self.transaction_depth());
        if !DB::IS_EMBEDDED
            && pending_since.is_some_and(|since| since.elapsed() >= RESPONSE_TIMEOUT)
        {
            self.evict_generation();
        }
        // A rollback would only end the innermost savepoint that a handler has left open.
        let is_unusable = pending_since.is_some() || self.state.is_broken || depth > 1;
        if self.is_stale() || (is_unusable && !DB::IS_EMBEDDED) {
            self.connection.close_on_drop();
            // If the connection is unresponsive, the server does not notice that it was closed.
            if let Some(tag) = self.tag {
                self.state.pool.terminate_in_background(tag);
            }
            return;
        }
        if pending_since.is_some() || depth > 0 {
            DB::TransactionManager::start_rollback(&mut self.connection);
        }
        if !DB::IS_EMBEDDED {
            self.state.pool.release(&mut self.connection, self.state.generation, self.tag);
        }
    }
}
