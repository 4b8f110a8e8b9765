//! Checks a concurrency limit without a sleep.

use std::sync::Arc;

use parking_lot::Mutex;
use surebus::{Handler, Message};
use tokio::sync::Semaphore;

use super::{Calls, wait_until};

/// Blocks the calls of a handler, and records the maximum number that run concurrently.
#[derive(Clone)]
pub(crate) struct ConcurrencyMeter {
    /// Each permit lets one call finish. Closing the semaphore lets all of them finish.
    finish_permits: Arc<Semaphore>,
    counts: Arc<Mutex<Counts>>,
}

#[derive(Default)]
struct Counts {
    started: usize,
    running: usize,
    max_running: usize,
}

impl ConcurrencyMeter {
    pub(crate) fn new() -> Self {
        Self { finish_permits: Arc::new(Semaphore::new(0)), counts: Arc::default() }
    }

    /// A handler that is recorded in `calls`, and succeeds once this meter lets it finish.
    pub(crate) fn handler<M: Message + Clone>(&self, calls: &Calls<M>, name: &str) -> Handler {
        let meter = self.clone();
        calls.async_handler(name, move |_, _| {
            let meter = meter.clone();
            async move {
                meter.record_start();
                if let Ok(permit) = meter.finish_permits.acquire().await {
                    permit.forget();
                }
                meter.counts.lock().running -= 1;
                Ok(())
            }
        })
    }

    /// Asserts that exactly `limit` calls run concurrently, and then lets all calls finish.
    ///
    /// It first lets `barrier_count` calls finish, one at a time, and waits for the call that replaces
    /// each. Those later calls are the barrier: a call over the limit would have started before them.
    pub(crate) async fn assert_limit(&self, limit: usize, barrier_count: usize) {
        self.wait_for_starts(limit).await;
        for finished_count in 1..=barrier_count {
            self.finish_permits.add_permits(1);
            self.wait_for_starts(limit + finished_count).await;
        }
        assert_eq!(self.counts.lock().max_running, limit, "the maximum of concurrent calls");
        self.finish_permits.close();
    }

    fn record_start(&self) {
        let counts = &mut *self.counts.lock();
        counts.started += 1;
        counts.running += 1;
        counts.max_running = counts.max_running.max(counts.running);
    }

    async fn wait_for_starts(&self, count: usize) {
        wait_until(&format!("{count} calls to start"), || self.counts.lock().started >= count)
            .await;
    }
}
