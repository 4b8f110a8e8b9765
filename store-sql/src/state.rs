//! The state that the clones of a store and their open transactions share.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use sqlx::Pool;
use surebus_core::store::{StoreError, StoreId};
use tokio::sync::{Mutex, Notify, OnceCell, watch};

use crate::{
    connection_cache::ConnectionCache,
    dialect::Dialect,
    heartbeat::Heartbeat,
    pool::ManagedPool,
    search_path::{Location, locate_tables},
    session::Session,
    timeout::RESPONSE_TIMEOUT,
};

/// Whether a session writes, and so needs the write lock of an embedded database.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

pub(crate) struct StoreState<DB: Dialect> {
    pub(crate) id: StoreId,
    pub(crate) pool: Arc<ManagedPool<DB>>,
    /// Started by the first transactional handler, unless the database is embedded.
    heartbeat: OnceCell<Heartbeat>,
    /// Whether the tables have been found in the first schema of `search_path`.
    is_schema_verified: AtomicBool,
    /// Queues the writers of an embedded database, whose own lock is not fair.
    write_lock: Arc<Mutex<()>>,
    /// Signals each commit to this process's relays, for a database that cannot notify them.
    commit_signal: watch::Sender<()>,
    /// Present only if the store created the pool. The application's pool may have hooks that must
    /// reset a connection between transactions.
    pub(crate) connection_cache: Option<ConnectionCache<DB>>,
}

impl<DB: Dialect> StoreState<DB> {
    pub(crate) fn new(pool: Pool<DB>, connection_cache: Option<ConnectionCache<DB>>) -> Self {
        Self {
            id: StoreId::default(),
            pool: Arc::new(ManagedPool::new(pool)),
            heartbeat: OnceCell::new(),
            is_schema_verified: AtomicBool::new(false),
            write_lock: Arc::default(),
            commit_signal: watch::Sender::new(()),
            connection_cache,
        }
    }

    /// Acquires a connection in autocommit mode. Fails if the table names resolve to any schema but
    /// the first of `search_path`.
    pub(crate) async fn open_session(&self, access: Access) -> Result<Session<DB>, StoreError> {
        let mut session = self.open_unverified_session(access).await?;
        if !DB::IS_EMBEDDED && !self.is_schema_verified.load(Relaxed) {
            match locate_tables(&mut session).await? {
                Location::Nowhere => {}
                Location::FirstSchema => self.is_schema_verified.store(true, Relaxed),
                Location::LaterSchema(schema) => return Err(schema.to_error()),
            }
        }
        Ok(session)
    }

    /// Like [`open_session`](Self::open_session), without the check of `search_path`.
    pub(crate) async fn open_unverified_session(
        &self,
        access: Access,
    ) -> Result<Session<DB>, StoreError> {
        let write_guard = if access == Access::Write && DB::IS_EMBEDDED {
            Some(Arc::clone(&self.write_lock).lock_owned().await)
        } else {
            None
        };
        Session::acquire(Arc::clone(&self.pool), write_guard).await
    }

    /// Starts the heartbeat, unless it is already running.
    pub(crate) async fn start_heartbeat(&self) -> Result<(), StoreError> {
        self.heartbeat.get_or_try_init(|| Heartbeat::start(&self.pool)).await.map(drop)
    }

    /// Waits until the heartbeat next finds that established connections do not respond.
    pub(crate) async fn wait_for_connection_loss(&self) -> StoreError {
        let Some(heartbeat) = self.heartbeat.get() else { return pending().await };
        heartbeat.wait_for_failure().await;
        self.pool.close_stale_idle();
        StoreError::unavailable(format!(
            "established connections to {} gave no response within {} s, and are being replaced",
            DB::NAME,
            RESPONSE_TIMEOUT.as_secs()
        ))
    }

    pub(crate) fn signal_commit(&self) {
        self.commit_signal.send_replace(());
    }

    /// Notifies `wake` immediately, and then after each [`signal_commit`](Self::signal_commit).
    pub(crate) async fn watch_local_commits(&self, wake: &Notify) -> sqlx::Error {
        let mut commits = self.commit_signal.subscribe();
        loop {
            wake.notify_one();
            if commits.changed().await.is_err() {
                return sqlx::Error::PoolClosed;
            }
        }
    }
}
