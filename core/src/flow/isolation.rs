use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Notify, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// Stops the workers of every endpoint of a bus while the crash guard runs a suspect.
#[derive(Default)]
pub(crate) struct IsolationLock {
    lock: RwLock<()>,
    /// A worker keeps its shared lock from one message to the next, until this is not zero.
    exclusive_request_count: AtomicUsize,
    exclusive_requested: Notify,
}

/// Tells the workers to release their shared locks, until it is dropped.
struct ExclusiveRequest<'a>(&'a IsolationLock);

pub(crate) struct ExclusiveGuard<'a> {
    _guard: RwLockWriteGuard<'a, ()>,
    _request: ExclusiveRequest<'a>,
}

impl IsolationLock {
    pub(crate) async fn acquire_shared(&self) -> RwLockReadGuard<'_, ()> {
        self.lock.read().await
    }

    pub(crate) async fn acquire_exclusive(&self) -> ExclusiveGuard<'_> {
        self.exclusive_request_count.fetch_add(1, Ordering::SeqCst);
        let _request = ExclusiveRequest(self);
        self.exclusive_requested.notify_waiters();
        ExclusiveGuard { _guard: self.lock.write().await, _request }
    }

    pub(crate) fn is_exclusive_requested(&self) -> bool {
        self.exclusive_request_count.load(Ordering::Relaxed) > 0
    }

    pub(crate) async fn wait_until_exclusive_requested(&self) {
        let requested = self.exclusive_requested.notified();
        if self.exclusive_request_count.load(Ordering::SeqCst) == 0 {
            requested.await;
        }
    }
}

impl Drop for ExclusiveRequest<'_> {
    fn drop(&mut self) {
        self.0.exclusive_request_count.fetch_sub(1, Ordering::Relaxed);
    }
}
