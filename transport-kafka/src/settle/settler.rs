//! Completes and releases the deliveries of an assigned partition.

use std::sync::{Arc, atomic::Ordering};

use surebus_core::transport::{Confirmation, Delivery, Settler};

use super::partition::{AssignedPartition, Phase};
use crate::names::Role;

impl Settler for AssignedPartition {
    fn complete(&self, token: u64) -> bool {
        let is_effective = self.finish(token.cast_signed());
        self.consumer_state.release_prefetch_slot();
        is_effective
    }

    fn release(&self, delivery: &Delivery) {
        let offset = delivery.token().cast_signed();
        // A release while paused is caused by the pause or a shutdown and not by the record, so it
        // does not count.
        let counts_as_delivery = self.partition.role == Role::Quarantine
            || !self.consumer_state.is_paused.load(Ordering::Relaxed);
        self.update_state(|state| {
            state.tracker.release(offset, counts_as_delivery);
            // On an ordered endpoint, later records of its key are already delivered, so the record
            // is left for the partition's next owner.
            if !self.consumer_state.is_ordered {
                state.buffered.insert(offset, Arc::clone(delivery.envelope()));
            }
        });
        self.consumer_state.release_prefetch_slot();
    }

    fn is_held(&self, _: u64) -> bool {
        if !self.consumer_state.is_ordered {
            return self.phase() < Phase::Revoked;
        }
        let mut state = self.state.lock();
        if self.consumer_state.is_evicted() {
            state.phase = state.phase.max(Phase::Revoked);
        }
        // While the partition drains, a running record may still complete, but later records must
        // not start.
        state.phase == Phase::Active
    }

    fn watch_completion(&self, token: u64) -> Option<Confirmation> {
        let (confirmer, confirmation) = Confirmation::channel();
        self.state.lock().watchers.push((token.cast_signed(), confirmer));
        Some(confirmation)
    }
}
