//! The state of one assigned partition: its buffered and in-flight records, and what to commit.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use parking_lot::Mutex;
use surebus_core::transport::{Confirmer, Envelope};
use tokio::sync::Notify;

use super::{
    consumer_state::ConsumerState,
    offset_tracker::OffsetTracker,
    partition_queue::{ConsumerQueue, PartitionReader},
};
use crate::{
    client::commit_metadata::{CommitState, MAX_METADATA_BYTES},
    names::{Partition, Role},
};

pub(crate) struct AssignedPartition {
    pub(crate) partition: Partition,
    /// The partition's end offset when it was assigned.
    pub(crate) end_offset: i64,
    /// Notified when the queue receives a record, or the phase advances.
    pub(crate) data_notify: Arc<Notify>,
    pub(super) reader: PartitionReader,
    pub(super) state: Mutex<DeliveryState>,
    pub(super) consumer_state: Arc<ConsumerState>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Active,
    /// No further record is delivered, and in-flight records may still complete.
    Draining,
    /// Settlements are ignored.
    Revoked,
    /// The topic was deleted or truncated, so the tracked offsets must not be committed.
    Invalidated,
}

pub(super) struct DeliveryState {
    pub(super) phase: Phase,
    pub(super) tracker: OffsetTracker,
    /// Records that were read or released, and are waiting to be staged.
    pub(super) buffered: BTreeMap<i64, Arc<Envelope>>,
    /// In-flight records, with their prior deliveries, that are not delivered yet. They wait until
    /// `required_commit_version` is committed, or for the next batch.
    pub(super) staged: Vec<(i64, Arc<Envelope>, u32)>,
    /// Incremented by every change that a commit would record.
    pub(super) version: u64,
    pub(super) required_commit_version: u64,
    pub(super) committed_version: u64,
    /// Each confirmer is resolved when the committed offset passes its offset.
    pub(super) watchers: Vec<(i64, Confirmer)>,
    /// See [`CommitState::created_before`].
    pub(super) created_before: Option<i64>,
    /// The limit of the commit metadata. It is lowered when the broker refuses a commit as too
    /// large.
    pub(super) max_metadata_bytes: usize,
}

impl AssignedPartition {
    pub(crate) fn new(
        partition: Partition,
        commit_state: CommitState,
        end_offset: i64,
        queue: ConsumerQueue,
        consumer_state: Arc<ConsumerState>,
    ) -> Arc<Self> {
        let is_delay = matches!(partition.role, Role::Delay(_));
        let data_notify =
            if is_delay { Arc::default() } else { Arc::clone(&consumer_state.receiver_notify) };
        let reader = PartitionReader::new(queue, partition.role, Arc::clone(&data_notify));
        let created_before = commit_state.created_before;
        let owner_crashed = commit_state.is_owner_active && partition.role.is_handler_input();
        let tracker = OffsetTracker::new(if owner_crashed {
            commit_state.apply_unclean_shutdown(end_offset)
        } else {
            commit_state
        });
        let (buffered, staged) = Default::default();
        // Nothing is delivered before a commit has marked the partition as `open`. Otherwise the
        // next owner could not detect a crash.
        let state = DeliveryState {
            phase: Phase::Active,
            tracker,
            buffered,
            staged,
            version: 1,
            required_commit_version: 1,
            committed_version: 0,
            watchers: Vec::new(),
            created_before,
            max_metadata_bytes: MAX_METADATA_BYTES,
        };
        Arc::new(Self {
            partition,
            end_offset,
            data_notify,
            reader,
            state: Mutex::new(state),
            consumer_state,
        })
    }

    /// Returns the staged records to the buffer.
    pub(crate) fn unstage(&self) {
        let state = &mut *self.state.lock();
        self.consumer_state.in_flight_count.fetch_sub(state.staged.len(), Ordering::Relaxed);
        for (offset, envelope, _) in state.staged.drain(..) {
            state.tracker.release(offset, false);
            state.buffered.insert(offset, envelope);
            state.version += 1;
        }
    }

    /// Marks a fetched record as in flight without delivering it. Returns `false` unless the
    /// partition is active.
    pub(crate) fn mark_in_flight(&self, offset: i64) -> bool {
        let mut state = self.state.lock();
        let is_active = state.phase == Phase::Active;
        if is_active {
            state.tracker.mark_in_flight(offset);
        }
        is_active
    }

    /// Marks a record as finished. Returns `false` if the partition was already revoked.
    pub(crate) fn finish(&self, offset: i64) -> bool {
        self.update_state(|state| state.tracker.finish(offset))
    }

    pub(crate) fn phase(&self) -> Phase {
        self.state.lock().phase
    }

    pub(crate) fn advance_phase(&self, phase: Phase) {
        let mut state = self.state.lock();
        state.phase = state.phase.max(phase);
        drop(state);
        self.unstage();
        self.reader.close();
        self.data_notify.notify_one();
    }

    pub(crate) fn in_flight_count(&self) -> usize {
        self.state.lock().tracker.in_flight_count()
    }

    pub(super) fn update_state(&self, update: impl FnOnce(&mut DeliveryState)) -> bool {
        let mut state = self.state.lock();
        let is_effective = state.phase < Phase::Revoked;
        if is_effective {
            update(&mut state);
            state.version += 1;
        }
        is_effective
    }
}
