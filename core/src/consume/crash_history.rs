//! Decides what one process does with a suspect that has come back unfinished.
//!
//! A broker counts a lost connection as it counts a crash, and one instance can lose any number of
//! connections. But a process crashes only once, and leaves the suspect to another. So the broker's
//! count, however high, adds one to the crash count, and no process adds to it twice.

use std::time::Duration;

use hashlink::LruCache;
use tokio::time::Instant;

use crate::{message::MessageId, settle::CRASH_THRESHOLD};

/// How long after losing its receiver a process attributes a suspect's deliveries to the network.
const DISCONNECT_GRACE_PERIOD: Duration = Duration::from_mins(5);
/// The capacity of each set of ids.
const MAX_MESSAGE_IDS: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum SuspectAction {
    Run,
    /// Replace it with a copy that has this crash count, which is one higher.
    IncrementCrashCount(u32),
    /// Replace it with a copy that has this crash count, which is no higher.
    ResetDeliveryCount(u32),
    /// Park it as a poison message.
    Park,
}

/// What this process knows that may explain a suspect's delivery count without any crash.
pub(super) struct CrashHistory {
    /// The suspects that this process has run without crashing.
    survived_ids: LruCache<MessageId, ()>,
    /// The suspects whose crash count this process has already incremented or cleared.
    evaluated_ids: LruCache<MessageId, ()>,
    disconnected_at: Option<Instant>,
}

impl Default for CrashHistory {
    fn default() -> Self {
        let [survived_ids, evaluated_ids] = [MAX_MESSAGE_IDS; 2].map(LruCache::new);
        Self { survived_ids, evaluated_ids, disconnected_at: None }
    }
}

impl CrashHistory {
    pub(super) fn record_disconnect(&mut self) {
        self.disconnected_at = Some(Instant::now());
    }

    pub(super) fn record_survival(&mut self, id: &MessageId) {
        self.survived_ids.insert(id.clone(), ());
    }

    /// Reverts an increment that could not be written, so that it is made again.
    pub(super) fn revert_increment(&mut self, id: &MessageId) {
        self.evaluated_ids.remove(id);
    }

    /// Decides for a copy that carries `crash_count`, and has since had `unfinished_deliveries`.
    ///
    /// If this process does not increment the crash count, it runs the message. A poison message then
    /// kills it, and the restarted process, which has no history, increments the count.
    pub(super) fn decide_action(
        &mut self,
        id: &MessageId,
        crash_count: u32,
        unfinished_deliveries: u32,
    ) -> SuspectAction {
        // One survived run clears the count once. Otherwise the message could keep killing other
        // processes for as long as this one lives.
        if (crash_count > 0 || unfinished_deliveries > 0) && self.survived_ids.remove(id).is_some()
        {
            self.evaluated_ids.insert(id.clone(), ());
            return SuspectAction::ResetDeliveryCount(0);
        }
        let has_recently_disconnected =
            self.disconnected_at.is_some_and(|time| time.elapsed() < DISCONNECT_GRACE_PERIOD);
        if unfinished_deliveries == 0
            || has_recently_disconnected
            || self.evaluated_ids.peek(id).is_some()
        {
            // The broker has a delivery limit of its own, at which it would dead-letter the suspect.
            return if unfinished_deliveries < CRASH_THRESHOLD {
                SuspectAction::Run
            } else {
                SuspectAction::ResetDeliveryCount(crash_count)
            };
        }
        if crash_count >= CRASH_THRESHOLD - 1 {
            return SuspectAction::Park;
        }
        self.evaluated_ids.insert(id.clone(), ());
        SuspectAction::IncrementCrashCount(crash_count + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::{SuspectAction::*, *};

    /// Every sequence of `length` choices among three instances.
    fn list_sequences(length: u32) -> impl Iterator<Item = impl Iterator<Item = usize>> {
        (0..3usize.pow(length))
            .map(move |digits| (0..length).map(move |index| digits / 3usize.pow(index) % 3))
    }

    /// How many processes a poison message kills before it is parked, if it is.
    fn count_kills(
        mut instances: [CrashHistory; 3],
        sequence: impl Iterator<Item = usize>,
    ) -> Option<u32> {
        let (id, mut crash_count, mut unfinished, mut kill_count) =
            (MessageId::from("id"), 0, 0, 0);
        for index in sequence {
            match instances[index].decide_action(&id, crash_count, unfinished) {
                Run => {
                    instances[index] = CrashHistory::default();
                    (unfinished, kill_count) = (unfinished + 1, kill_count + 1);
                }
                IncrementCrashCount(count) | ResetDeliveryCount(count) => {
                    (crash_count, unfinished) = (count, 0)
                }
                Park => return Some(kill_count),
            }
        }
        None
    }

    #[test]
    fn a_poison_message_is_parked_after_three_to_five_crashes_in_any_order_of_instances() {
        assert_eq!(count_kills(Default::default(), [0; 6].into_iter()), Some(3));
        for sequence in list_sequences(8) {
            assert!(matches!(count_kills(Default::default(), sequence), Some(3..=5)));
        }
    }

    #[test]
    fn disconnects_and_survived_runs_only_delay_the_parking_of_a_poison_message() {
        for sequence in list_sequences(8) {
            let mut instances: [CrashHistory; 3] = Default::default();
            instances[0].record_disconnect();
            instances[1].record_survival(&"id".into());
            let kill_count = count_kills(instances, Vec::from_iter(sequence).repeat(3).into_iter());
            assert!(matches!(kill_count, Some(3..=11)), "{kill_count:?}");
        }
    }

    #[test]
    fn two_instances_that_never_crash_never_park_a_suspect() {
        let (id, mut instances, mut crash_count) = ("id".into(), <[CrashHistory; 2]>::default(), 0);
        for round in 0..20 {
            match instances[round % 2].decide_action(&id, crash_count, 10) {
                IncrementCrashCount(count) | ResetDeliveryCount(count) => crash_count = count,
                action => panic!("{action:?}"),
            }
        }
        assert_eq!(crash_count, 2);
    }

    #[test]
    fn an_increment_that_could_not_be_written_is_made_again() {
        let (id, mut history) = ("id".into(), CrashHistory::default());
        assert_eq!(history.decide_action(&id, 0, 1), IncrementCrashCount(1));
        history.revert_increment(&id);
        assert_eq!(history.decide_action(&id, 0, 2), IncrementCrashCount(1));
        assert_eq!(history.decide_action(&id, 1, 1), Run);
    }

    #[tokio::test(start_paused = true)]
    async fn a_disconnect_explains_unfinished_deliveries_for_five_minutes() {
        let (id, mut history) = ("id".into(), CrashHistory::default());
        history.record_disconnect();
        assert_eq!(history.decide_action(&id, 2, 1), Run);
        tokio::time::advance(DISCONNECT_GRACE_PERIOD).await;
        assert_eq!(history.decide_action(&id, 2, 1), Park);
    }
}
