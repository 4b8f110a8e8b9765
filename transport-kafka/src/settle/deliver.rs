//! Turns an assigned partition's records into deliveries.

use std::sync::{Arc, atomic::Ordering};

use surebus_core::transport::Delivery;

use super::{
    partition::{AssignedPartition, DeliveryState, Phase},
    partition_queue::FetchedRecord,
};
use crate::names::Role;

impl AssignedPartition {
    /// Appends deliveries to `batch` in order, and stages at most `max_count` new records. Stops
    /// once the appended bodies total `max_bytes`. The next call continues with the remaining
    /// records, and no notification announces them.
    pub(crate) fn deliver(
        self: &Arc<Self>,
        max_count: usize,
        max_bytes: usize,
        batch: &mut Vec<Delivery>,
    ) {
        let mut state = self.state.lock();
        if state.phase != Phase::Active || state.committed_version < state.required_commit_version {
            return;
        }
        if state.staged.is_empty() && max_count > 0 {
            let fetch_count = max_count.saturating_sub(state.buffered.len());
            drop(state);
            let fetched = self.fetch(fetch_count, max_bytes.max(1));
            state = self.state.lock();
            self.stage(&mut state, max_count, fetched);
            if state.committed_version < state.required_commit_version {
                return self.consumer_state.wake_member();
            }
        }
        let mut body_bytes = 0;
        let last_index = state.staged.iter().position(|(_, envelope, _)| {
            body_bytes += envelope.body.len();
            body_bytes >= max_bytes
        });
        let count = last_index.map_or(state.staged.len(), |index| index + 1);
        batch.extend(state.staged.drain(..count).map(|(offset, envelope, prior_deliveries)| {
            Delivery::new(envelope, prior_deliveries, offset.cast_unsigned(), Arc::clone(self) as _)
        }));
    }

    fn stage(&self, state: &mut DeliveryState, max_count: usize, fetched: Vec<FetchedRecord>) {
        let fetched = fetched.into_iter().map(|record| (record.offset, record.envelope));
        if state.phase != Phase::Active {
            return;
        }
        let mut buffered = std::iter::from_fn(|| state.buffered.pop_first()).chain(fetched);
        let mut requires_commit = false;
        for (offset, envelope) in buffered.by_ref().take(max_count) {
            let prior_deliveries = state.tracker.mark_in_flight(offset);
            // An ordered endpoint has no crash guard.
            let prior_deliveries =
                if self.consumer_state.is_ordered { 0 } else { prior_deliveries };
            requires_commit |= prior_deliveries > 0 || self.partition.role == Role::Quarantine;
            state.staged.push((offset, envelope, prior_deliveries));
        }
        // A concurrent release may have buffered a record, so that not every fetched record was
        // staged.
        let remaining: Vec<_> = buffered.collect();
        state.buffered.extend(remaining);
        state.version += u64::from(!state.staged.is_empty());
        if requires_commit {
            // These records may crash the process immediately, so their delivery is committed
            // first.
            state.required_commit_version = state.version;
        }
        self.consumer_state.in_flight_count.fetch_add(state.staged.len(), Ordering::Relaxed);
    }
}
