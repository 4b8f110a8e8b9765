//! The store's connection pool, which evicts connections that are unresponsive or in an invalid
//! state.
//!
//! sqlx detects such connections one at a time, or never. They usually fail together, so the first
//! fault starts a new *generation*: idle connections are closed immediately, and the others on
//! release.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use sqlx::{Connection, Pool, pool::PoolConnection};
use tokio::time::{sleep, timeout};

use crate::{
    dialect::Dialect,
    error::classify,
    error_class::ErrorClass,
    timeout::{RESPONSE_TIMEOUT, with_timeout},
    transaction_tag::{BackendState, TransactionTag},
};

const PING_TIMEOUT: Duration = Duration::from_secs(3);
const TERMINATE_RETRY_INTERVAL: Duration = Duration::from_secs(5);
const MAX_TERMINATE_ATTEMPTS: u32 = 60;

tokio::task_local! {
    /// Set while the store releases a connection. The store applies its own timeout then, so the
    /// pool's `after_release` hook skips its query.
    pub(crate) static IS_STORE_RELEASE: ();
}

/// sqlx's pool, and the generation of its connections.
pub(crate) struct ManagedPool<DB: Dialect> {
    inner: Pool<DB>,
    generation: AtomicU64,
    /// The latest generation at whose start the idle connections have been closed.
    drained_generation: AtomicU64,
}

impl<DB: Dialect> ManagedPool<DB> {
    pub(crate) fn new(pool: Pool<DB>) -> Self {
        Self { inner: pool, generation: AtomicU64::new(0), drained_generation: AtomicU64::new(0) }
    }

    pub(crate) fn inner(&self) -> &Pool<DB> {
        &self.inner
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// Returns a connection and its generation.
    pub(crate) async fn acquire(&self) -> sqlx::Result<(PoolConnection<DB>, u64)> {
        self.close_stale_idle();
        let (pool, generation) = (&self.inner, self.generation());
        let mut acquire = pin!(pool.acquire());
        if DB::IS_EMBEDDED {
            return Ok((acquire.await?, generation));
        }
        let is_saturated =
            || pool.num_idle() == 0 && pool.size() >= pool.options().get_max_connections();
        let result = match timeout(RESPONSE_TIMEOUT, &mut acquire).await {
            Ok(result) => result,
            Err(_) if self.has_unresponsive_idle_connection().await => {
                self.evict_generation(generation);
                return Err(sqlx::Error::PoolTimedOut);
            }
            // The server is only slow, so the pool's own timeout decides whether this fails.
            Err(_) if is_saturated() => acquire.await,
            Err(_) => {
                acquire.set(pool.acquire());
                acquire.await
            }
        };
        // A timeout while connections are idle means that the pool's ping of one had no response.
        if matches!(result, Err(sqlx::Error::PoolTimedOut)) && pool.num_idle() > 0 {
            self.evict_generation(generation);
        }
        Ok((result?, self.generation()))
    }

    /// Pings an idle connection, if there is one. The pool's counts alone cannot distinguish an
    /// unresponsive server from high load.
    async fn has_unresponsive_idle_connection(&self) -> bool {
        let Some(connection) = self.inner.try_acquire() else { return false };
        // The connection is detached, so that a cancelled ping does not return it to the pool.
        timeout(PING_TIMEOUT, connection.detach().ping()).await.is_err()
    }

    /// Closes every connection that is open now.
    pub(crate) fn evict_all(&self) {
        self.evict_generation(self.generation());
    }

    /// Like [`evict_all`](Self::evict_all), unless `generation` has already been evicted.
    pub(crate) fn evict_generation(&self, generation: u64) {
        self.invalidate_generation(generation);
        self.close_stale_idle();
    }

    /// Starts the generation after `generation`, but closes no connection, so another runtime can
    /// call this. The next [`close_stale_idle`](Self::close_stale_idle) closes the idle ones.
    pub(crate) fn invalidate_generation(&self, generation: u64) {
        if !DB::is_in_memory(&self.inner.connect_options())
            && self
                .generation
                .compare_exchange(generation, generation + 1, Relaxed, Relaxed)
                .is_ok()
        {
            tracing::warn!(database = DB::NAME, "replacing all connections of the store's pool");
        }
    }

    pub(crate) fn close_stale_idle(&self) {
        let generation = self.generation();
        if self.drained_generation.load(Relaxed) < generation {
            self.drained_generation.fetch_max(generation, Relaxed);
            for mut connection in (0..self.inner.num_idle()).map_while(|_| self.inner.try_acquire())
            {
                connection.close_on_drop();
            }
        }
    }

    /// Returns `connection` to the pool. sqlx first pings it with no timeout, so an unresponsive
    /// connection would otherwise occupy its slot indefinitely.
    pub(crate) fn release(
        self: &Arc<Self>,
        connection: &mut PoolConnection<DB>,
        generation: u64,
        tag: Option<TransactionTag>,
    ) {
        let (pool, release) = (Arc::clone(self), connection.return_to_pool());
        tokio::spawn(async move {
            if timeout(RESPONSE_TIMEOUT, IS_STORE_RELEASE.scope((), release)).await.is_err() {
                pool.evict_generation(generation);
                tag.into_iter().for_each(|tag| pool.terminate_in_background(tag));
            }
        });
    }

    /// Terminates the transaction of `tag` from a new connection, which releases its locks.
    pub(crate) async fn terminate(&self, tag: TransactionTag) -> sqlx::Result<BackendState> {
        let options = self.inner.connect_options();
        with_timeout(RESPONSE_TIMEOUT, DB::terminate_transaction(&options, tag)).await
    }

    /// Like [`terminate`](Self::terminate), with retries. If all fail, the server's idle timeout
    /// ends the transaction.
    pub(crate) fn terminate_in_background(self: &Arc<Self>, tag: TransactionTag) {
        let pool = Arc::clone(self);
        tokio::spawn(async move {
            for _ in 0..MAX_TERMINATE_ATTEMPTS {
                let Err(error) = pool.terminate(tag).await else { return };
                tracing::warn!(error = ?error.to_string(), "failed to terminate an orphaned transaction");
                if !matches!(classify::<DB>(&error), ErrorClass::Connection | ErrorClass::Host) {
                    return;
                }
                sleep(TERMINATE_RETRY_INTERVAL).await;
            }
        });
    }
}
