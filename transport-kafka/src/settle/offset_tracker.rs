//! Tracks the unfinished records of one partition. They finish in any order, and offsets may have
//! gaps.

use std::collections::VecDeque;

use crate::client::commit_metadata::{CommitState, OffsetStatus, Run};

/// Up to this many finished entries are always kept, because removing them leaves gaps that slow
/// lookups.
const MAX_FINISHED_ENTRIES: usize = 2048;

/// The reason for a commit, which determines whether it counts a delivery for the in-flight
/// records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CommitReason {
    /// The consumer continues. The commit counts the deliveries, in case the process crashes before
    /// the next commit.
    Periodic,
    /// The partition is revoked. The records are not the cause, so no delivery is counted.
    Revoked,
    /// The receiver was dropped with unsettled deliveries, which are counted.
    Dropped,
}

pub(crate) struct OffsetTracker {
    /// The offset after the last record that was read.
    next_offset: i64,
    /// Sorted by offset, starting at the oldest unfinished record.
    entries: VecDeque<Entry>,
    /// The number of `entries` that are finished.
    finished_count: usize,
    in_flight_count: usize,
    /// The statuses that previous owners committed for the offsets from `next_offset` on.
    inherited_runs: VecDeque<Run>,
}

struct Entry {
    offset: i64,
    is_finished: bool,
    prior_deliveries: u32,
    is_in_flight: bool,
}

impl OffsetTracker {
    pub(crate) fn new(commit_state: CommitState) -> Self {
        let inherited_runs = commit_state.runs.into();
        Self {
            next_offset: commit_state.offset,
            entries: VecDeque::new(),
            finished_count: 0,
            in_flight_count: 0,
            inherited_runs,
        }
    }

    pub(crate) fn next_offset(&self) -> i64 {
        self.next_offset
    }

    /// The end of the finished prefix.
    pub(crate) fn finished_offset(&self) -> i64 {
        self.entries.front().map_or(self.next_offset, |entry| entry.offset)
    }

    pub(crate) fn in_flight_count(&self) -> usize {
        self.in_flight_count
    }

    /// Tracks a fetched record. Returns `false` if it was read before, or a previous owner finished
    /// it.
    pub(crate) fn track(&mut self, offset: i64) -> bool {
        if offset < self.next_offset {
            return false;
        }
        self.skip_to(offset);
        let status =
            self.inherited_runs.front().map_or(OffsetStatus::Unfinished(0), |run| run.status);
        self.skip_to(offset + 1);
        let OffsetStatus::Unfinished(prior_deliveries) = status else { return false };
        self.entries.push_back(Entry {
            offset,
            is_finished: false,
            prior_deliveries,
            is_in_flight: false,
        });
        true
    }

    /// Records that every offset before `offset` has been read.
    pub(crate) fn skip_to(&mut self, offset: i64) {
        self.next_offset = self.next_offset.max(offset);
        while self.inherited_runs.front().is_some_and(|run| run.end <= self.next_offset) {
            self.inherited_runs.pop_front();
        }
    }

    /// Marks a record as in flight, and returns its number of prior deliveries.
    pub(crate) fn mark_in_flight(&mut self, offset: i64) -> u32 {
        let Some(entry) = find_unfinished(&mut self.entries, offset) else { return 0 };
        self.in_flight_count += usize::from(!std::mem::replace(&mut entry.is_in_flight, true));
        entry.prior_deliveries
    }

    /// Marks an unfinished record as no longer in flight.
    pub(crate) fn release(&mut self, offset: i64, counts_as_delivery: bool) {
        if let Some(entry) = find_unfinished(&mut self.entries, offset) {
            self.in_flight_count -= usize::from(std::mem::take(&mut entry.is_in_flight));
            entry.prior_deliveries =
                entry.prior_deliveries.saturating_add(counts_as_delivery.into());
        }
    }

    pub(crate) fn finish(&mut self, offset: i64) {
        if let Some(entry) = find_unfinished(&mut self.entries, offset) {
            entry.is_finished = true;
            self.finished_count += 1;
            self.in_flight_count -= usize::from(entry.is_in_flight);
        }
        while self.entries.front().is_some_and(|entry| entry.is_finished) {
            self.entries.pop_front();
            self.finished_count -= 1;
        }
        // Finished entries would otherwise accumulate behind a stuck record.
        if self.finished_count > MAX_FINISHED_ENTRIES.max(self.entries.len() / 2) {
            self.entries.retain(|entry| !entry.is_finished);
            self.finished_count = 0;
        }
    }

    pub(crate) fn build_commit_state(&self, reason: CommitReason) -> CommitState {
        let mut commit_state = CommitState {
            is_owner_active: reason == CommitReason::Periodic,
            ..CommitState::from_offset(self.finished_offset())
        };
        for entry in self.entries.iter().filter(|entry| !entry.is_finished) {
            let offset = entry.offset;
            let counts_as_delivery = entry.is_in_flight && reason != CommitReason::Revoked;
            commit_state.push_run(offset, OffsetStatus::Finished);
            commit_state.push_run(
                offset + 1,
                OffsetStatus::Unfinished(
                    entry.prior_deliveries.saturating_add(counts_as_delivery.into()),
                ),
            );
        }
        commit_state.push_run(self.next_offset, OffsetStatus::Finished);
        self.inherited_runs.iter().for_each(|run| commit_state.push_run(run.end, run.status));
        commit_state
    }
}

/// Offsets rarely have gaps, so the distance from the first entry is tried before a binary search.
fn find_unfinished(entries: &mut VecDeque<Entry>, offset: i64) -> Option<&mut Entry> {
    let expected_index = usize::try_from(offset - entries.front()?.offset).ok()?;
    let index = match entries.get(expected_index) {
        Some(entry) if entry.offset == offset => expected_index,
        _ => entries.binary_search_by_key(&offset, |entry| entry.offset).ok()?,
    };
    entries.get_mut(index).filter(|entry| !entry.is_finished)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{
        collection::{btree_set, vec},
        prelude::*,
        sample::Index,
    };

    use super::*;

    fn build_next_tracker(
        tracker: &OffsetTracker,
        reason: CommitReason,
        end: i64,
    ) -> OffsetTracker {
        let committed = tracker.build_commit_state(reason);
        let parsed = CommitState::parse(committed.offset, &committed.default_metadata());
        OffsetTracker::new(if parsed.is_owner_active {
            parsed.apply_unclean_shutdown(end)
        } else {
            parsed
        })
    }

    proptest! {
        #![proptest_config(crate::fuzz::build_seeded_config())]

        #[test]
        fn the_next_owner_gets_exactly_the_unfinished_records(
            log in btree_set(0..200i64, 1..80),
            owners in vec((0..40usize, vec(any::<Index>(), 0..30), any::<bool>()), 1..6),
        ) {
            let (mut tracker, mut pending) = (OffsetTracker::new(CommitState::from_offset(0)), log.clone());
            for (read_count, finishes, crashes) in owners {
                let unread = log.range(tracker.next_offset()..).take(read_count).copied();
                let mut in_flight: Vec<_> = unread.filter(|offset| tracker.track(*offset)).collect();
                prop_assert!(in_flight.iter().eq(pending.iter().take(in_flight.len())));
                for finish in finishes.iter().take(in_flight.len()) {
                    let offset = in_flight.remove(finish.index(in_flight.len()));
                    tracker.finish(offset);
                    pending.remove(&offset);
                }
                tracker = build_next_tracker(&tracker, if crashes { CommitReason::Periodic } else { CommitReason::Revoked }, 200);
            }
            let remaining: BTreeSet<_> = log.into_iter().filter(|offset| tracker.track(*offset)).collect();
            prop_assert_eq!(remaining, pending);
        }
    }

    /// The prior deliveries of offsets 0 to 2, after `owner_count` owners each stopped with only
    /// offset 0 in flight.
    fn count_prior_deliveries(reason: CommitReason, owner_count: usize) -> [u32; 3] {
        let mut tracker = OffsetTracker::new(CommitState::from_offset(0));
        for _ in 0..owner_count {
            assert!(tracker.track(0) && tracker.track(1));
            tracker.mark_in_flight(0);
            tracker = build_next_tracker(&tracker, reason, 3);
        }
        [0, 1, 2].map(|offset| {
            tracker.track(offset);
            tracker.mark_in_flight(offset)
        })
    }

    #[test]
    fn crashes_accumulate_only_for_the_record_in_flight() {
        assert_eq!(count_prior_deliveries(CommitReason::Periodic, 5), [5, 1, 1]);
        assert_eq!(count_prior_deliveries(CommitReason::Dropped, 5), [5, 0, 0]);
    }

    #[test]
    fn clean_shutdowns_do_not_count_as_deliveries() {
        assert_eq!(count_prior_deliveries(CommitReason::Revoked, 100), [0, 0, 0]);
    }

    #[test]
    fn records_that_finish_after_a_stuck_record_use_bounded_memory() {
        let mut tracker = OffsetTracker::new(CommitState::from_offset(0));
        for offset in 0..100_000 {
            tracker.track(offset);
            tracker.mark_in_flight(offset);
            if offset % 50_000 != 7 {
                tracker.finish(offset);
            }
        }
        assert!(tracker.entries.len() <= MAX_FINISHED_ENTRIES + 2);
        assert_eq!((tracker.finished_offset(), tracker.in_flight_count()), (7, 2));
        tracker.finish(7);
        assert_eq!(tracker.finished_offset(), 50_007);
        tracker.finish(50_007);
        assert_eq!((tracker.finished_offset(), tracker.in_flight_count()), (100_000, 0));
    }
}
