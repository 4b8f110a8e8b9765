//! The transactions of the application, of handlers and of the store itself.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};
use surebus_core::store::StoreError;
use tokio::time::timeout;

use crate::{
    connection_cache::ConnectionCache,
    dialect::Dialect,
    error::{convert_error, convert_transaction_error},
    session::{COMMIT_TIMEOUT, Session},
    state::{Access, StoreState},
    timeout::RESPONSE_TIMEOUT,
    transaction_tag::{BackendState, TransactionTag},
};

/// How long the rollback of a handler's transaction may take, before its backend is terminated.
const HANDLER_ROLLBACK_TIMEOUT: Duration = Duration::from_secs(2);

/// A transaction from [`SqlStore::begin`](crate::SqlStore::begin). Like sqlx's transaction, it
/// dereferences to its connection, and dropping it rolls it back.
#[must_use = "nothing happens unless it is committed"]
pub struct Transaction<DB: Dialect> {
    session: Session<DB>,
    state: Arc<StoreState<DB>>,
}

impl<DB: Dialect> Transaction<DB> {
    pub(crate) async fn begin(
        state: &Arc<StoreState<DB>>,
        statement: &'static str,
        access: Access,
    ) -> Result<Self, StoreError> {
        Self::begin_on(state, state.open_session(access).await?, SqlStr::from_static(statement))
            .await
    }

    pub(crate) async fn begin_on(
        state: &Arc<StoreState<DB>>,
        mut session: Session<DB>,
        statement: SqlStr,
    ) -> Result<Self, StoreError> {
        session.begin(statement).await?;
        Ok(Self { session, state: Arc::clone(state) })
    }

    /// Begins a handler's transaction, on a cached connection if there is one.
    pub(crate) async fn begin_for_handler(state: &Arc<StoreState<DB>>) -> Result<Self, StoreError> {
        if DB::IS_EMBEDDED {
            return Self::begin(state, DB::BEGIN, Access::Write).await;
        }
        state.start_heartbeat().await?;
        let cached_session = state.connection_cache.as_ref().and_then(ConnectionCache::take);
        if let Some(mut session) = cached_session.filter(|session| !session.is_stale()) {
            let tag = *session.tag.insert(TransactionTag::generate());
            // The previous commit left a chained transaction open, which has an old start time and
            // the previous transaction's settings.
            let rollback_and_begin = format!("ROLLBACK; {}", DB::build_tagged_begin(tag));
            if session.run_script(rollback_and_begin, Some(RESPONSE_TIMEOUT)).await.is_ok() {
                return Ok(Self { session, state: Arc::clone(state) });
            }
        }
        let mut session = state.open_session(Access::Write).await?;
        let tag = *session.tag.insert(TransactionTag::generate());
        Self::begin_on(state, session, AssertSqlSafe(DB::build_tagged_begin(tag)).into_sql_str())
            .await
    }

    /// Commits a handler's transaction, and caches its connection for the next handler.
    pub(crate) async fn commit_for_handler(mut self) -> Result<(), StoreError> {
        self.commit_and_notify().await?;
        let Self { session, state } = self;
        // If the handler left a savepoint open, sqlx's transaction depth would stay too high.
        if let Some(connection_cache) =
            state.connection_cache.as_ref().filter(|_| session.transaction_depth() == 1)
        {
            connection_cache.put(session);
        }
        Ok(())
    }

    /// Commits, and wakes the relay. Returns an error if a failed statement had aborted the
    /// transaction.
    ///
    /// After an [outage](StoreError::is_outage), it may or may not have committed.
    pub async fn commit(mut self) -> Result<(), StoreError> {
        self.commit_and_notify().await
    }

    async fn commit_and_notify(&mut self) -> Result<(), StoreError> {
        let result = match DB::CHECKED_COMMIT {
            Some(statement) => {
                self.session.run_script(statement.into(), Some(COMMIT_TIMEOUT)).await
            }
            None => self.session.commit().await,
        };
        result.map_err(convert_transaction_error::<DB>)?;
        self.session.tag = None;
        self.state.signal_commit();
        Ok(())
    }

    /// Rolls back.
    pub async fn rollback(mut self) -> Result<(), StoreError> {
        self.session.rollback().await.map_err(convert_transaction_error::<DB>)
    }

    /// Rolls back a handler's transaction. If the connection does not respond, the state of its
    /// server process distinguishes a fault from a slow statement of the handler, which is not an
    /// error here.
    pub(crate) async fn rollback_for_handler(mut self) -> Result<(), StoreError> {
        let Some(tag) = self.session.tag else { return self.rollback().await };
        if let Ok(result) = timeout(HANDLER_ROLLBACK_TIMEOUT, self.session.rollback()).await {
            result.map_err(convert_transaction_error::<DB>)?;
            self.session.tag = None;
            return Ok(());
        }
        let backend_state = self.state.pool.terminate(tag).await.map_err(convert_error::<DB>)?;
        self.session.tag = None;
        let name = DB::NAME;
        match backend_state {
            BackendState::Running => Ok(()),
            BackendState::WaitingForLock => Err(StoreError::degraded(format!(
                "a handler's statement was cancelled while waiting for a lock in {name}; find the \
                 transaction that holds it in `pg_locks`"
            ))),
            BackendState::Disconnected => {
                self.session.evict_generation();
                Err(StoreError::unavailable(format!(
                    "a handler's connection to {name} stopped responding, and is being replaced"
                )))
            }
        }
    }

    /// Commits an internal transaction, without waking this process's relays.
    pub(crate) async fn commit_internal(mut self) -> Result<(), StoreError> {
        self.session.commit().await.map_err(convert_error::<DB>)
    }

    /// Runs several statements, which have no parameters.
    pub(crate) async fn run_script(&mut self, sql: String) -> Result<(), StoreError> {
        self.session.run_script(sql, None).await.map_err(convert_error::<DB>)
    }

    pub(crate) fn session(&mut self) -> &mut Session<DB> {
        &mut self.session
    }
}

impl<DB: Dialect> Deref for Transaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.session.connection
    }
}

impl<DB: Dialect> DerefMut for Transaction<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.session.connection
    }
}

impl<DB: Dialect> fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transaction")
    }
}
