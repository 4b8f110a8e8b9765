use std::time::Duration;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BackoffKind {
    Fixed,
    Linear,
    Exponential,
}

/// A sequence of delays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backoff {
    pub(crate) kind: BackoffKind,
    pub(crate) base: Duration,
    pub(crate) cap: Duration,
    pub(crate) jitter: bool,
}

impl Backoff {
    /// `default_cap` never shortens the first delay, which the application set explicitly.
    pub(crate) fn new(kind: BackoffKind, base: Duration, default_cap: Duration) -> Self {
        Self { kind, base, cap: default_cap.max(base), jitter: false }
    }

    /// The delay at the zero-based `index`, before jitter.
    pub(crate) fn max_delay(&self, index: u32) -> Duration {
        let factor = match self.kind {
            BackoffKind::Fixed => 1,
            BackoffKind::Linear => index.saturating_add(1),
            BackoffKind::Exponential => 2u32.saturating_pow(index),
        };
        self.base.saturating_mul(factor).min(self.cap)
    }

    /// The delay at `index`. Jitter subtracts up to half, so the cap holds and the delay never becomes
    /// zero.
    pub(crate) fn compute_delay(&self, index: u32) -> Duration {
        let max_delay = self.max_delay(index);
        if self.jitter {
            max_delay - (max_delay / 2048) * fastrand::u32(0..=1024)
        } else {
            max_delay
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::fuzz::build_proptest_config())]

        #[test]
        fn delays_never_decrease_and_never_exceed_the_cap(
            kind in prop_oneof![Just(BackoffKind::Fixed), Just(BackoffKind::Linear), Just(BackoffKind::Exponential)],
            base: Duration,
            cap: Duration,
            index in prop_oneof![0..40u32, any::<u32>()],
        ) {
            let backoff = Backoff { kind, base, cap, jitter: true };
            prop_assert!(backoff.max_delay(index) <= backoff.max_delay(index.saturating_add(1)));
            prop_assert!(backoff.max_delay(index) <= cap);
            prop_assert!((backoff.max_delay(index) / 2..=backoff.max_delay(index)).contains(&backoff.compute_delay(index)));
        }
    }

    #[test]
    fn each_kind_produces_its_delay_sequence() {
        let list_delays = |kind| {
            let backoff = Backoff::new(kind, Duration::from_secs(1), Duration::from_secs(5));
            [0, 1, 2, 3].map(|index| backoff.compute_delay(index).as_secs())
        };
        assert_eq!(list_delays(BackoffKind::Fixed), [1, 1, 1, 1]);
        assert_eq!(list_delays(BackoffKind::Linear), [1, 2, 3, 4]);
        assert_eq!(list_delays(BackoffKind::Exponential), [1, 2, 4, 5]);
    }
}
