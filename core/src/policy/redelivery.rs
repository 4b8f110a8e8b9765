use std::time::Duration;

use serde::Deserialize;

use super::{
    backoff::{Backoff, BackoffKind},
    serde_forms::RedeliveryConfig,
};

/// The policy that applies when retries are exhausted: the broker delivers the message again after a
/// delay.
///
/// It survives a restart of the process and of the broker. `max_attempts` counts the deliveries after
/// the first, and the full [`Retry`](crate::Retry) policy applies to each. Increasing delays are capped
/// at one day, unless [`with_cap`](Self::with_cap) sets another cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "RedeliveryConfig")]
pub struct Redelivery {
    pub(crate) max_attempts: u32,
    backoff: Backoff,
}

impl Redelivery {
    /// No redelivery. This is the default.
    pub fn none() -> Self {
        Self::fixed(0, Duration::ZERO)
    }

    /// Delays each redelivery by `delay`.
    pub fn fixed(max_attempts: u32, delay: Duration) -> Self {
        Self::new(max_attempts, BackoffKind::Fixed, delay)
    }

    /// Delays the first redelivery by `base`, and doubles the delay each time.
    pub fn exponential(max_attempts: u32, base: Duration) -> Self {
        Self::new(max_attempts, BackoffKind::Exponential, base)
    }

    /// Never delays longer than `cap`.
    #[must_use]
    pub fn with_cap(mut self, cap: Duration) -> Self {
        self.backoff.cap = cap;
        self
    }

    pub(super) fn new(max_attempts: u32, kind: BackoffKind, base: Duration) -> Self {
        Self { max_attempts, backoff: Backoff::new(kind, base, Duration::from_secs(24 * 60 * 60)) }
    }

    /// Returns the delay after `redelivery_count` redeliveries, or `None` if they are exhausted.
    pub(crate) fn next_delay(&self, redelivery_count: u32) -> Option<Duration> {
        (redelivery_count < self.max_attempts).then(|| self.backoff.compute_delay(redelivery_count))
    }

    pub(crate) fn max_delay(&self) -> Duration {
        self.backoff.max_delay(self.max_attempts.saturating_sub(1))
    }
}

impl From<RedeliveryConfig> for Redelivery {
    fn from(RedeliveryConfig { max_attempts, delay, backoff, cap }: RedeliveryConfig) -> Self {
        let redelivery = Self::new(max_attempts, backoff, delay);
        cap.map_or(redelivery, |cap| redelivery.with_cap(cap))
    }
}
