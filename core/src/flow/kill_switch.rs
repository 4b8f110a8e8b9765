//! Decides when an endpoint's kill switch trips.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::consecutive_failures::ConsecutiveFailures;
use crate::policy::{KillSwitch, KillSwitchTrigger};

/// The number of buckets in the window, which slides one bucket at a time.
const BUCKET_COUNT: u32 = 20;

/// The recent delivery outcomes that decide whether a kill switch trips.
pub(super) struct KillSwitchState {
    pub(super) switch: KillSwitch,
    consecutive_failures: ConsecutiveFailures,
    buckets: Mutex<VecDeque<Bucket>>,
}

struct Bucket {
    started_at: Instant,
    deliveries: u64,
    failures: u64,
}

impl KillSwitchState {
    pub(super) fn new(switch: KillSwitch) -> Self {
        Self {
            switch,
            consecutive_failures: ConsecutiveFailures::default(),
            buckets: Mutex::default(),
        }
    }

    /// Records the outcome of one delivery. Returns the cause if that trips the switch.
    pub(super) fn record_outcome(&self, has_failed: bool, now: Instant) -> Option<String> {
        match self.switch.trigger {
            KillSwitchTrigger::Consecutive(_) if !has_failed => {
                self.consecutive_failures.reset();
                None
            }
            KillSwitchTrigger::Consecutive(limit) => (self.consecutive_failures.increment()
                >= limit)
                .then(|| format!("{limit} deliveries in a row failed")),
            KillSwitchTrigger::Ratio { ratio, window, at_least } => {
                let mut buckets = self.buckets.lock();
                match buckets
                    .back_mut()
                    .filter(|bucket| now < bucket.started_at + window / BUCKET_COUNT)
                {
                    Some(bucket) => {
                        bucket.deliveries += 1;
                        bucket.failures += u64::from(has_failed);
                    }
                    None => {
                        buckets.retain(|bucket| now < bucket.started_at + window);
                        buckets.push_back(Bucket {
                            started_at: now,
                            deliveries: 1,
                            failures: has_failed.into(),
                        });
                    }
                }
                if !has_failed {
                    return None;
                }
                let deliveries: u64 = buckets.iter().map(|bucket| bucket.deliveries).sum();
                let failures: u64 = buckets.iter().map(|bucket| bucket.failures).sum();
                (deliveries >= at_least.into() && failures as f64 >= ratio * deliveries as f64)
                    .then(|| format!("{failures} of the last {deliveries} deliveries failed"))
            }
        }
    }

    pub(super) fn reset(&self) {
        self.consecutive_failures.reset();
        self.buckets.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Records `successes` and then failures, one per second, and returns the failure count at the
    /// trip.
    fn count_failures_until_trip(switch: KillSwitch, successes: u32) -> u32 {
        let (state, start) = (KillSwitchState::new(switch), Instant::now());
        let time_at = |second| start + Duration::from_secs(u64::from(second));
        (0..successes)
            .for_each(|second| assert_eq!(state.record_outcome(false, time_at(second)), None));
        (1..1000)
            .find(|failure_count| {
                state.record_outcome(true, time_at(successes + failure_count)).is_some()
            })
            .unwrap()
    }

    #[test]
    fn trips_without_any_earlier_success() {
        assert_eq!(count_failures_until_trip(KillSwitch::in_a_row(5, MINUTE), 0), 5);
        assert_eq!(count_failures_until_trip(KillSwitch::ratio(0.5, MINUTE, 10, MINUTE), 0), 10);
    }

    #[test]
    fn trips_after_many_earlier_successes() {
        assert_eq!(count_failures_until_trip(KillSwitch::in_a_row(5, MINUTE), 100_000), 5);
        let half_a_window =
            count_failures_until_trip(KillSwitch::ratio(0.5, MINUTE, 10, MINUTE), 100_000);
        assert!((28..=32).contains(&half_a_window), "{half_a_window}");
    }
}
