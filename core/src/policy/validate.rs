//! Validation of policy values. Each error names one field as a configuration file does, with its
//! limit and its value.

use std::time::Duration;

use humantime::format_duration;

use super::{
    breaker::CircuitBreaker,
    delay::MAX_DELAY,
    kill_switch::{KillSwitch, KillSwitchTrigger},
    rate_limit::RateLimit,
};
use crate::error::Error;

impl CircuitBreaker {
    pub(crate) fn validate(&self) -> Result<(), String> {
        validate_count("circuit_breaker.failures", self.failures)?;
        validate_duration("circuit_breaker.cool_down", self.cool_down)
    }
}

impl KillSwitch {
    pub(crate) fn validate(&self) -> Result<(), String> {
        match self.trigger {
            KillSwitchTrigger::Consecutive(failures) => {
                validate_count("kill_switch.in_a_row", failures)
            }
            KillSwitchTrigger::Ratio { ratio, window, .. } if ratio > 0.0 && ratio <= 1.0 => {
                validate_duration("kill_switch.window", window)
            }
            KillSwitchTrigger::Ratio { ratio, .. } => {
                Err(format!("`kill_switch.ratio` must be in (0, 1], got {ratio}"))
            }
        }?;
        validate_duration("kill_switch.cool_down", self.cool_down)
    }
}

impl RateLimit {
    pub(crate) fn validate(&self) -> Result<(), String> {
        validate_count("rate_limit.attempts", self.attempts)?;
        validate_duration("rate_limit.period", self.period)
    }
}

fn validate_count(field: &str, count: u32) -> Result<(), String> {
    if count == 0 { Err(format!("`{field}` must be at least 1, got 0")) } else { Ok(()) }
}

fn validate_duration(field: &str, duration: Duration) -> Result<(), String> {
    if !duration.is_zero() && duration <= MAX_DELAY {
        return Ok(());
    }
    let duration = format_duration(duration);
    Err(format!("`{field}` must be above zero and at most 366 days, got {duration}"))
}

/// Checks that each named duration of `owner` is in the range that a timer supports.
pub(crate) fn validate_periods<const N: usize>(
    owner: &str,
    periods: [(&str, Duration); N],
) -> Result<(), Error> {
    let valid_range = Duration::from_millis(1)..=10 * MAX_DELAY;
    match periods.into_iter().find(|(_, period)| !valid_range.contains(period)) {
        Some((field, period)) => Err(Error::Config(format!(
            "`{field}` of {owner} must be from 1ms to 3660 days, got {}",
            format_duration(period)
        ))),
        None => Ok(()),
    }
}
