use std::time::Duration;

use serde::Deserialize;

use super::serde_forms::KillSwitchConfig;

/// Pauses the endpoint when its deliveries keep failing, in any handler and for any cause, as they do
/// after a bad deploy. Messages that do not decode or are skipped do not count.
///
/// After the cool-down, one message at a time is tried until one succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "KillSwitchConfig")]
pub struct KillSwitch {
    pub(crate) trigger: KillSwitchTrigger,
    pub(crate) cool_down: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KillSwitchTrigger {
    Consecutive(u32),
    Ratio { ratio: f64, window: Duration, at_least: u32 },
}

impl KillSwitch {
    /// Trips for `cool_down` after `failures` consecutive deliveries have failed.
    pub fn in_a_row(failures: u32, cool_down: Duration) -> Self {
        Self { trigger: KillSwitchTrigger::Consecutive(failures), cool_down }
    }

    /// Trips for `cool_down` when `ratio` (above 0, up to 1) of the deliveries in the last `window`
    /// have failed, provided that there were `at_least` that many deliveries.
    pub fn ratio(ratio: f64, window: Duration, at_least: u32, cool_down: Duration) -> Self {
        Self { trigger: KillSwitchTrigger::Ratio { ratio, window, at_least }, cool_down }
    }
}

impl TryFrom<KillSwitchConfig> for KillSwitch {
    type Error = &'static str;

    fn try_from(config: KillSwitchConfig) -> Result<Self, Self::Error> {
        let KillSwitchConfig { in_a_row, ratio, window, at_least, cool_down } = config;
        match (in_a_row, ratio, window, at_least) {
            (Some(failures), None, None, None) => Ok(Self::in_a_row(failures, cool_down)),
            (None, Some(ratio), Some(window), Some(at_least)) => {
                Ok(Self::ratio(ratio, window, at_least, cool_down))
            }
            _ => Err("a kill switch takes either `in_a_row`, or `ratio`, `window` and `at_least`"),
        }
    }
}
