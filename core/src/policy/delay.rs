//! Emulates any delay with a few fixed delay tiers.
//!
//! The message carries its due time. It waits in the longest tier that fits, returns to its endpoint,
//! and is forwarded to the next tier until it is due.

use std::time::{Duration, SystemTime};

use crate::{
    capability::{Capabilities, Support},
    message::{Envelope, header_names},
};

pub(crate) const MAX_DELAY: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// How much a tier may exceed the remaining delay. Without it, a delay of exactly 5 s that spent a few
/// milliseconds in transit would use the 1 s tier five times.
const TIER_TOLERANCE: Duration = Duration::from_millis(500);

/// Sets the due time of `envelope` if delays are emulated, and returns the delay to request of the
/// transport.
pub(crate) fn schedule(
    envelope: &mut Envelope,
    delay: Duration,
    support: Support,
) -> Option<Duration> {
    if delay.is_zero() {
        return None;
    }
    if support != Support::Emulated {
        return Some(delay);
    }
    envelope.set_time_header(header_names::DUE, SystemTime::now() + delay);
    Some(select_tier(delay))
}

/// Returns the time until a received message is due, or `None` if it is due already.
pub(crate) fn time_until_due(envelope: &Envelope) -> Option<Duration> {
    let due = envelope.time_header(header_names::DUE)?;
    due.duration_since(SystemTime::now()).ok().filter(|remaining| !remaining.is_zero())
}

/// Returns the delay to request of the transport for a message that is due in `remaining`.
pub(crate) fn next_tier_delay(remaining: Duration, support: Support) -> Duration {
    if support == Support::Emulated { select_tier(remaining) } else { remaining }
}

fn select_tier(remaining: Duration) -> Duration {
    let [min_tier, ..] = Capabilities::DELAY_TIERS;
    let fits = |tier: &Duration| *tier <= remaining.saturating_add(TIER_TOLERANCE);
    Capabilities::DELAY_TIERS.into_iter().rfind(fits).unwrap_or(min_tier)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::fuzz::build_proptest_config())]

        #[test]
        fn a_bounded_number_of_tiers_ends_within_a_second_of_the_due_time(
            millis in prop_oneof![1..100_000u64, 1..MAX_DELAY.as_millis() as u64],
            transit in 0..50u64,
        ) {
            let (delay, transit) = (Duration::from_millis(millis), Duration::from_millis(transit));
            let (mut elapsed, mut tier_count) = (Duration::ZERO, 0);
            while elapsed < delay {
                elapsed += select_tier(delay - elapsed) + transit;
                tier_count += 1;
            }
            prop_assert!(elapsed - delay <= Duration::from_secs(1) + transit);
            prop_assert!(tier_count <= delay.as_secs() / 86_400 + 54, "{tier_count} tiers");
        }
    }

    #[test]
    fn a_delay_that_equals_a_tier_uses_that_tier() {
        for delay in Capabilities::DELAY_TIERS {
            assert_eq!(select_tier(delay - Duration::from_millis(20)), delay);
        }
    }
}
