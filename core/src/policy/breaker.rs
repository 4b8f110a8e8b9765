use std::time::Duration;

use serde::Deserialize;

/// Pauses the endpoint when one handler keeps failing, so that an outage of a dependency does not move
/// the whole queue to `_error`.
///
/// After the cool-down, one message at a time is tried until one succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CircuitBreaker {
    pub(crate) failures: u32,
    #[serde(with = "humantime_serde")]
    pub(crate) cool_down: Duration,
}

impl CircuitBreaker {
    /// Opens for `cool_down` after `failures` consecutive attempts have failed transiently.
    pub fn new(failures: u32, cool_down: Duration) -> Self {
        Self { failures, cool_down }
    }
}
