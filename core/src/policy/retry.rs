use std::time::Duration;

use serde::Deserialize;

use super::{
    backoff::{Backoff, BackoffKind},
    serde_forms::RetryConfig,
};

/// The policy that applies first to a transient failure: the handler is invoked again, in this process,
/// while the delivery stays unsettled.
///
/// `max_attempts` counts every invocation, including the first. Increasing waits are capped at one
/// minute, unless [`with_cap`](Self::with_cap) sets another cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "RetryConfig")]
pub struct Retry {
    pub(crate) max_attempts: u32,
    backoff: Backoff,
}

impl Retry {
    /// The upper limit of `max_attempts`.
    pub(crate) const MAX_ATTEMPTS: u32 = 10_000;

    /// One attempt, with no retry. This is the default.
    pub fn none() -> Self {
        Self::fixed(1, Duration::ZERO)
    }

    /// Waits `wait` between attempts.
    pub fn fixed(max_attempts: u32, wait: Duration) -> Self {
        Self::new(max_attempts, BackoffKind::Fixed, wait)
    }

    /// Waits `step`, then twice that, then three times that, and so on.
    pub fn linear(max_attempts: u32, step: Duration) -> Self {
        Self::new(max_attempts, BackoffKind::Linear, step)
    }

    /// Waits `base`, and doubles the wait each time.
    pub fn exponential(max_attempts: u32, base: Duration) -> Self {
        Self::new(max_attempts, BackoffKind::Exponential, base)
    }

    /// Shortens each wait by up to half, at random, so that simultaneous failures do not retry
    /// simultaneously.
    #[must_use]
    pub fn with_jitter(mut self) -> Self {
        self.backoff.jitter = true;
        self
    }

    /// Never waits longer than `cap`.
    #[must_use]
    pub fn with_cap(mut self, cap: Duration) -> Self {
        self.backoff.cap = cap;
        self
    }

    pub(super) fn new(max_attempts: u32, kind: BackoffKind, base: Duration) -> Self {
        Self { max_attempts, backoff: Backoff::new(kind, base, Duration::from_secs(60)) }
    }

    /// Returns the wait after `failed_attempts`, or `None` if the attempts are exhausted.
    pub(crate) fn next_delay(&self, failed_attempts: u32) -> Option<Duration> {
        (failed_attempts < self.max_attempts)
            .then(|| self.backoff.compute_delay(failed_attempts.saturating_sub(1)))
    }

    /// The wait for retrying indefinitely. It is never zero, which would be a busy loop.
    pub(crate) fn max_wait(&self) -> Duration {
        Some(self.backoff.compute_delay(u32::MAX))
            .filter(|wait| !wait.is_zero())
            .unwrap_or(Duration::from_secs(1))
    }

    /// The sum of the waits of one delivery, before jitter.
    pub(crate) fn total_wait(&self) -> Duration {
        let waits = (1..self.max_attempts)
            .map(|failed_attempts| self.backoff.max_delay(failed_attempts - 1));
        waits.fold(Duration::ZERO, Duration::saturating_add)
    }
}

impl From<RetryConfig> for Retry {
    fn from(RetryConfig { max_attempts, wait, backoff, cap, jitter }: RetryConfig) -> Self {
        let retry = Self::new(max_attempts, backoff, wait);
        let retry = cap.map_or(retry, |cap| retry.with_cap(cap));
        if jitter { retry.with_jitter() } else { retry }
    }
}
