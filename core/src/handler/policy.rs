use std::time::Duration;

use crate::{
    options::HandlerPolicy,
    policy::{CircuitBreaker, RateLimit, Redelivery, Retry},
};

/// The settings of one handler, with the defaults filled in.
pub(crate) struct Policy {
    pub(crate) retry: Retry,
    pub(crate) redelivery: Redelivery,
    pub(crate) timeout: Duration,
    /// Whether the application set `timeout`. If not, start-up may shorten it to fit the broker.
    pub(crate) has_explicit_timeout: bool,
    pub(crate) concurrency_limit: Option<usize>,
    pub(crate) rate_limit: Option<RateLimit>,
    pub(crate) circuit_breaker: Option<CircuitBreaker>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            retry: Retry::none(),
            redelivery: Redelivery::none(),
            timeout: Duration::from_mins(5),
            has_explicit_timeout: false,
            concurrency_limit: None,
            rate_limit: None,
            circuit_breaker: None,
        }
    }
}

impl Policy {
    /// Replaces each setting that `overrides` has.
    pub(crate) fn apply_overrides(&mut self, overrides: HandlerPolicy) {
        let HandlerPolicy {
            retry,
            redelivery,
            timeout,
            concurrency_limit,
            rate_limit,
            circuit_breaker,
        } = overrides;
        *self = Self {
            retry: retry.unwrap_or(self.retry),
            redelivery: redelivery.unwrap_or(self.redelivery),
            timeout: timeout.unwrap_or(self.timeout),
            has_explicit_timeout: timeout.is_some() || self.has_explicit_timeout,
            concurrency_limit: concurrency_limit.or(self.concurrency_limit),
            rate_limit: rate_limit.or(self.rate_limit),
            circuit_breaker: circuit_breaker.or(self.circuit_breaker),
        };
    }

    /// The maximum time for which the handler's attempts and backoffs can hold one delivery.
    pub(crate) fn max_duration(&self) -> Duration {
        self.timeout.saturating_mul(self.retry.max_attempts).saturating_add(self.retry.total_wait())
    }
}
