//! Scans a queue of parked messages, which stay in the queue during the scan.

use std::{collections::HashSet, ops::Range, sync::Arc};

use parking_lot::Mutex;
use surebus_core::transport::{Delivery, QueueKind, Scan, Settler, TransportError, async_trait};

use crate::client::EndpointQueues;

pub(crate) struct ParkedScan {
    removals: Arc<PendingRemovals>,
    /// The sequence numbers left to visit, which exclude messages that arrive during the scan.
    remaining_sequences: Range<u64>,
}

/// The completed deliveries of a scan. They are removed together when the scan is dropped, so that
/// a purge takes linear time.
struct PendingRemovals {
    queues: Arc<EndpointQueues>,
    kind: QueueKind,
    sequences: Mutex<HashSet<u64>>,
}

impl ParkedScan {
    pub(crate) fn new(queues: Arc<EndpointQueues>, kind: QueueKind) -> Self {
        let remaining_sequences = 0..queues.lock().next_sequence;
        Self {
            removals: Arc::new(PendingRemovals { queues, kind, sequences: Mutex::default() }),
            remaining_sequences,
        }
    }
}

#[async_trait]
impl Scan for ParkedScan {
    async fn next(&mut self) -> Result<Option<Delivery>, TransportError> {
        let mut state = self.removals.queues.lock();
        let entries = state.entries_mut(self.removals.kind);
        let next = entries
            .get(entries.partition_point(|entry| entry.sequence < self.remaining_sequences.start));
        let Some(entry) = next.filter(|entry| self.remaining_sequences.contains(&entry.sequence))
        else {
            return Ok(None);
        };
        self.remaining_sequences.start = entry.sequence + 1;
        Ok(Some(Delivery::new(
            Arc::clone(&entry.envelope),
            0,
            entry.sequence,
            Arc::clone(&self.removals) as _,
        )))
    }

    async fn finish(self: Box<Self>) -> Result<(), TransportError> {
        Ok(())
    }
}

impl Drop for ParkedScan {
    fn drop(&mut self) {
        let PendingRemovals { queues, kind, sequences } = &*self.removals;
        let removed = sequences.lock();
        queues.lock().entries_mut(*kind).retain(|entry| !removed.contains(&entry.sequence));
        queues.capacity_freed.notify_waiters();
    }
}

impl Settler for PendingRemovals {
    fn complete(&self, sequence: u64) -> bool {
        self.sequences.lock().insert(sequence);
        true
    }

    fn release(&self, _: &Delivery) {}

    fn is_held(&self, _: u64) -> bool {
        true
    }
}
