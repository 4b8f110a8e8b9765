//! Measures stalls: periods after a fault in which pending work makes no progress.

use std::collections::HashMap;

/// An activity that must make progress independently of all others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Track {
    /// The sends of one sender. All messages of a round are within the send limit when its fault
    /// ends.
    Sender(u64),
    /// The handling of one sender's messages: with its direct key (`Some(true)`), with its outbox
    /// key (`Some(false)`), or with no key (`None`).
    Handlers(u64, Option<bool>),
    /// A process that is not ready.
    Process(u32),
}

#[derive(Default)]
pub(crate) struct Progress {
    fault_ended_at: u64,
    last_progress_at: HashMap<Track, u64>,
    pending_counts: HashMap<Track, u64>,
    pub(crate) max_stall_ms: u64,
}

impl Progress {
    pub(crate) fn reset(&mut self, fault_ended_at: u64) {
        (self.fault_ended_at, self.max_stall_ms) = (fault_ended_at, 0);
    }

    pub(crate) fn record_progress(&mut self, track: Track, time_ms: u64) {
        let last_progress_at = self.last_progress_at.entry(track).or_default();
        self.max_stall_ms = self
            .max_stall_ms
            .max(time_ms.saturating_sub(self.fault_ended_at.max(*last_progress_at)));
        *last_progress_at = time_ms.max(*last_progress_at);
    }

    /// A track with no pending message is not stalled, so timing starts at its first message.
    pub(crate) fn add_pending(&mut self, track: Track, time_ms: u64) {
        let pending_count = self.pending_counts.entry(track).or_default();
        if *pending_count == 0 {
            self.last_progress_at.insert(track, time_ms);
        }
        *pending_count += 1;
    }

    pub(crate) fn complete_pending(&mut self, track: Track) {
        *self.pending_counts.entry(track).or_default() -= 1;
    }
}
