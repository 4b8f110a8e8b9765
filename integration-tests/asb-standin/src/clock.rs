//! Timestamps and durations in the protocol's unit, milliseconds.

use std::time::{Duration, SystemTime};

/// A duration in milliseconds, or a Unix timestamp in milliseconds.
pub type Millis = i64;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const DAY: Millis = 24 * 60 * MINUTE;
/// .NET's `TimeSpan.MaxValue`, by which the service means "never".
pub const MAX_MILLIS: Millis = 922_337_203_685_477;

pub fn now() -> Millis {
    to_unix_millis(SystemTime::now())
}

pub fn to_unix_millis(time: SystemTime) -> Millis {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, to_millis)
}

pub fn to_millis(duration: Duration) -> Millis {
    duration.as_millis().min(MAX_MILLIS as u128) as Millis
}
