//! Detects unresponsive connections while handlers hold them.
//!
//! A handler has exclusive use of its connection, and the store cannot tell whether the handler is
//! waiting for the database or for something else. So the heartbeat pings a separate long-lived
//! connection instead.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use sqlx::{ConnectOptions, Connection, Pool};
use surebus_core::{store::StoreError, transport::BackgroundRuntime};
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};

use crate::{
    dialect::Dialect,
    pool::ManagedPool,
    timeout::{RESPONSE_TIMEOUT, with_timeout},
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);

/// Pings one connection until this value is dropped. It has its own runtime, since a blocked
/// runtime would be indistinguishable from an unresponsive connection.
pub(crate) struct Heartbeat {
    /// Signalled each time that the connection is found unresponsive.
    failure_signal: watch::Sender<()>,
    _runtime: BackgroundRuntime,
}

impl Heartbeat {
    /// Starts the heartbeat, and waits for its first attempt to connect.
    pub(crate) async fn start<DB: Dialect>(
        managed_pool: &Arc<ManagedPool<DB>>,
    ) -> Result<Self, StoreError> {
        let runtime = BackgroundRuntime::start("surebus-sql").map_err(|error| {
            StoreError::degraded(format!("cannot start the store's heartbeat thread: {error}"))
        })?;
        let (failure_signal, (started_sender, started)) =
            (watch::Sender::new(()), oneshot::channel());
        let (pool, managed_pool) = (managed_pool.inner().clone(), Arc::downgrade(managed_pool));
        let task_signal = failure_signal.clone();
        runtime.handle().spawn(async move {
            tokio::select! {
                () = pool.close_event() => {}
                () = run_heartbeat_loop(&pool, managed_pool, task_signal, started_sender) => {}
            }
        });
        // The task signals by dropping the sender, so the result is always an error.
        let _ = started.await;
        Ok(Self { failure_signal, _runtime: runtime })
    }

    /// Waits until the heartbeat next finds that established connections do not respond.
    pub(crate) async fn wait_for_failure(&self) {
        // This cannot fail, since `self` owns a sender.
        let _ = self.failure_signal.subscribe().changed().await;
    }
}

async fn run_heartbeat_loop<DB: Dialect>(
    pool: &Pool<DB>,
    managed_pool: Weak<ManagedPool<DB>>,
    failure_signal: watch::Sender<()>,
    started_sender: oneshot::Sender<()>,
) {
    let mut connection = connect(pool).await;
    drop(started_sender);
    loop {
        sleep(HEARTBEAT_INTERVAL).await;
        if let Some(established) = &mut connection {
            tokio::select! {
                biased;
                result = established.ping() => if result.is_ok() {
                    continue;
                },
                () = confirm_unresponsive(pool) => {
                    if let Some(managed_pool) = managed_pool.upgrade() {
                        managed_pool.invalidate_generation(managed_pool.generation());
                    }
                    failure_signal.send_replace(());
                }
            }
        }
        connection = connect(pool).await;
    }
}

/// Returns after [`RESPONSE_TIMEOUT`], but not while the ping of a new connection times out too. In
/// that case the pings are queued in a busy pooler, which must not cancel long transactions.
async fn confirm_unresponsive<DB: Dialect>(pool: &Pool<DB>) {
    sleep(RESPONSE_TIMEOUT).await;
    while let Some(mut connection) = connect(pool).await {
        if timeout(RESPONSE_TIMEOUT, connection.ping()).await.is_ok() {
            let _ = timeout(RESPONSE_TIMEOUT, connection.close()).await;
            return;
        }
    }
}

async fn connect<DB: Dialect>(pool: &Pool<DB>) -> Option<DB::Connection> {
    let options = pool.connect_options();
    let result = with_timeout(RESPONSE_TIMEOUT, options.connect()).await;
    result
        .inspect_err(
            |error| tracing::debug!(error = ?error.to_string(), "heartbeat cannot connect"),
        )
        .ok()
}
