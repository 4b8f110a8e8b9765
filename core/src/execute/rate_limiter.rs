use std::collections::VecDeque;

use tokio::time::Instant;

use crate::policy::RateLimit;

/// Enforces a [`RateLimit`] with the start times of the last period. A token bucket would use less
/// memory, but allows twice the limit in some periods.
pub(super) struct SlidingWindowLimiter {
    limit: RateLimit,
    start_times: VecDeque<Instant>,
}

impl SlidingWindowLimiter {
    pub(super) fn new(limit: RateLimit) -> Self {
        Self { limit, start_times: VecDeque::new() }
    }

    /// Records a start, or returns the earliest time at which one is allowed.
    pub(super) fn try_start(&mut self, now: Instant) -> Result<(), Instant> {
        while let Some(&oldest) = self.start_times.front() {
            let expires_at = oldest + self.limit.period;
            if expires_at <= now {
                self.start_times.pop_front();
            } else if self.start_times.len() >= self.limit.attempts as usize {
                return Err(expires_at);
            } else {
                break;
            }
        }
        self.start_times.push_back(now);
        Ok(())
    }
}
