//! The concurrency and rate limits of one handler.

use tokio::{
    sync::{Mutex, Semaphore, SemaphorePermit},
    time::{Instant, sleep_until},
};

use super::rate_limiter::SlidingWindowLimiter;
use crate::handler::Policy;

/// Each wait is first come, first served.
pub(super) struct HandlerLimits {
    concurrency: Option<ConcurrencyLimit>,
    rate_limiter: Option<parking_lot::Mutex<SlidingWindowLimiter>>,
    /// Keeps the deliveries that wait for the rate limit in order.
    rate_queue: Mutex<()>,
}

/// Each semaphore has `concurrency_limit` permits. Deliveries and dispatches are admitted separately,
/// because an admitted delivery may be waiting for an endpoint permit that the dispatcher holds.
struct ConcurrencyLimit {
    deliveries: Semaphore,
    dispatches: Semaphore,
    running: Semaphore,
}

impl ConcurrencyLimit {
    fn new(limit: usize) -> Self {
        let [deliveries, dispatches, running] = [limit; 3].map(Semaphore::new);
        Self { deliveries, dispatches, running }
    }
}

/// Held for the duration of one attempt.
#[derive(Default)]
pub(super) struct Permits<'a> {
    _running: Option<SemaphorePermit<'a>>,
    _admission: Option<SemaphorePermit<'a>>,
    _endpoint: Option<SemaphorePermit<'a>>,
    pub(super) transaction: Option<SemaphorePermit<'a>>,
}

impl HandlerLimits {
    pub(super) fn new(policy: &Policy) -> Self {
        Self {
            concurrency: policy.concurrency_limit.map(ConcurrencyLimit::new),
            rate_limiter: policy.rate_limit.map(|limit| SlidingWindowLimiter::new(limit).into()),
            rate_queue: Mutex::new(()),
        }
    }

    pub(super) fn is_unlimited(&self) -> bool {
        self.concurrency.is_none() && self.rate_limiter.is_none()
    }

    /// The rate limit is checked last, so that the start which it records is the real one. Other handlers
    /// share the two semaphores, so neither is held during a wait for the rate limit.
    ///
    /// A dispatch skips the queue, whose head may be waiting for a permit that the dispatcher holds.
    pub(super) async fn acquire<'a>(
        &'a self,
        endpoint_semaphore: Option<&'a Semaphore>,
        transaction_semaphore: Option<&'a Semaphore>,
        is_dispatch: bool,
    ) -> Permits<'a> {
        let concurrency = self.concurrency.as_ref();
        let admission_semaphore = concurrency
            .map(|limit| if is_dispatch { &limit.dispatches } else { &limit.deliveries });
        let _admission = acquire_permit(admission_semaphore).await;
        let _head_of_queue = match self.rate_limiter.as_ref().filter(|_| !is_dispatch) {
            Some(_) => Some(match self.rate_queue.try_lock() {
                Ok(guard) => guard,
                Err(_) => self.rate_queue.lock().await,
            }),
            None => None,
        };
        loop {
            let _endpoint = acquire_permit(endpoint_semaphore).await;
            let _running = acquire_permit(concurrency.map(|limit| &limit.running)).await;
            // It comes last, because an attempt releases and reacquires it around a download.
            let transaction = acquire_permit(transaction_semaphore).await;
            let start = (self.rate_limiter.as_ref())
                .map_or(Ok(()), |limiter| limiter.lock().try_start(Instant::now()));
            match start {
                Ok(()) => return Permits { _running, _admission, _endpoint, transaction },
                Err(next_start) => {
                    drop((_running, _endpoint, transaction));
                    sleep_until(next_start).await;
                }
            }
        }
    }
}

pub(super) async fn acquire_permit(semaphore: Option<&Semaphore>) -> Option<SemaphorePermit<'_>> {
    let semaphore = semaphore?;
    match semaphore.try_acquire() {
        Ok(permit) => Some(permit),
        Err(_) => semaphore.acquire().await.ok(),
    }
}
