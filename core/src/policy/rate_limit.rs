use std::time::Duration;

use serde::Deserialize;

/// Limits how many attempts start in any sliding window of one period, in this process. Further
/// attempts wait in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub(crate) attempts: u32,
    #[serde(with = "humantime_serde")]
    pub(crate) period: Duration,
}

impl RateLimit {
    /// At most `attempts` in any `period`. They may all start at once.
    pub fn new(attempts: u32, period: Duration) -> Self {
        Self { attempts, period }
    }

    /// How many attempts are guaranteed to start within `duration`, regardless of earlier attempts.
    pub(crate) fn min_attempts_within(&self, duration: Duration) -> u128 {
        duration.as_nanos() / self.period.as_nanos().max(1) * u128::from(self.attempts)
    }
}
