//! The queues of one endpoint, and its delayed messages, behind one lock.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
};

use parking_lot::{Mutex, MutexGuard};
use surebus_core::transport::{Envelope, FAULT_BOUNDS, Name, Outgoing, QueueKind, Receipt};
use tokio::{sync::Notify, time::Instant};

use super::deferred_drop::DeferredDrop;

/// The minimum extra capacity for messages with `blocks_settlement`. Without it, a handler that
/// sends to its own full queue could never finish, and the queue could never drain.
const MIN_RESERVED_CAPACITY: usize = 100_000;

pub(crate) struct EndpointQueues {
    pub(crate) name: Name,
    pub(crate) is_ordered: bool,
    state: Mutex<QueueState>,
    /// Written under the lock, but read without it, so that workers do not contend with senders.
    is_deleted: AtomicBool,
    /// Wakes the senders that wait while a queue is full.
    pub(crate) capacity_freed: Notify,
    /// Each consumer holds a clone, so the reference count gives the number of consumers.
    consumer_token: Arc<()>,
}

pub(crate) struct Entry {
    /// The position in arrival order, to which a released message returns.
    pub(crate) sequence: u64,
    pub(crate) envelope: Arc<Envelope>,
    pub(crate) delivery_count: u32,
    pub(crate) receipt: Option<Receipt>,
}

#[derive(Default)]
pub(crate) struct QueueState {
    capacity: usize,
    pub(crate) next_sequence: u64,
    input: VecDeque<Entry>,
    quarantine: VecDeque<Entry>,
    error: VecDeque<Entry>,
    skipped: VecDeque<Entry>,
    faults: VecDeque<Entry>,
    /// Keyed by due time and sequence number. A message that can be cancelled has a ticket.
    delayed: BTreeMap<(Instant, u64), (Arc<Envelope>, Option<u64>)>,
    /// The sequence number, store time and body size of each fault report, for [`FAULT_BOUNDS`]. An
    /// entry remains after its report is purged.
    fault_log: VecDeque<(u64, Instant, usize)>,
    fault_bytes: usize,
    /// The consumers that wait for a message, or to become the active consumer.
    idle_consumers: Vec<Waker>,
    /// Whether an ordered endpoint has its single active consumer.
    pub(crate) has_active_consumer: bool,
    pub(crate) deferred_drop: DeferredDrop,
}

impl EndpointQueues {
    pub(crate) fn new(name: Name, is_ordered: bool, capacity: usize) -> Self {
        Self {
            name,
            is_ordered,
            state: Mutex::new(QueueState { capacity, ..QueueState::default() }),
            is_deleted: AtomicBool::new(false),
            capacity_freed: Notify::new(),
            consumer_token: Arc::default(),
        }
    }

    /// Locks the queues, and applies the delays and expiries that are due. So no timer task is
    /// needed.
    pub(crate) fn lock(&self) -> MutexGuard<'_, QueueState> {
        let mut state = self.state.lock();
        if !state.delayed.is_empty() || !state.fault_log.is_empty() {
            state.apply_timers(Instant::now());
        }
        state
    }

    /// Returns a token that counts as one consumer until it is dropped.
    pub(crate) fn register_consumer(&self) -> Arc<()> {
        Arc::clone(&self.consumer_token)
    }

    pub(crate) fn consumer_count(&self) -> usize {
        Arc::strong_count(&self.consumer_token) - 1
    }

    pub(crate) fn cancel_scheduled(&self, ticket: u64) {
        self.lock().delayed.retain(|_, (_, other)| *other != Some(ticket));
        self.capacity_freed.notify_waiters();
    }

    pub(crate) fn delete(&self) {
        self.delete_locked(&mut self.lock());
    }

    /// Returns whether the endpoint was deleted. Senders take the same lock, so no send is
    /// confirmed between the check and the deletion.
    pub(crate) fn delete_if_empty(&self) -> bool {
        let mut state = self.lock();
        let kinds = [QueueKind::Input, QueueKind::Quarantine, QueueKind::Error, QueueKind::Skipped];
        let is_empty = kinds.into_iter().all(|kind| state.len(kind) == 0)
            && state.delayed_count() == 0
            && self.consumer_count() == 0;
        if is_empty {
            self.delete_locked(&mut state);
        }
        is_empty
    }

    fn delete_locked(&self, state: &mut QueueState) {
        state.wake_consumers();
        self.is_deleted.store(true, Ordering::Relaxed);
        // With unlimited capacity, no sender waits for a deleted endpoint.
        *state = QueueState { capacity: usize::MAX, ..QueueState::default() };
        self.capacity_freed.notify_waiters();
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.is_deleted.load(Ordering::Relaxed)
    }
}

impl QueueState {
    pub(crate) fn entries_mut(&mut self, kind: QueueKind) -> &mut VecDeque<Entry> {
        match kind {
            QueueKind::Input => &mut self.input,
            QueueKind::Quarantine => &mut self.quarantine,
            QueueKind::Error => &mut self.error,
            QueueKind::Skipped => &mut self.skipped,
            QueueKind::Fault => &mut self.faults,
        }
    }

    pub(crate) fn len(&mut self, kind: QueueKind) -> usize {
        self.entries_mut(kind).len()
    }

    /// Returns how many input messages form the next batch: at most `max_count`, and none after the
    /// one that brings the total body size to `max_bytes`.
    pub(crate) fn next_batch_size(&self, max_count: usize, max_bytes: usize) -> usize {
        let mut total_bytes = 0_usize;
        let last_index = self.input.iter().take(max_count).position(|entry| {
            total_bytes = total_bytes.saturating_add(entry.envelope.body.len());
            total_bytes >= max_bytes
        });
        last_index.map_or(max_count.min(self.input.len()), |index| index + 1)
    }

    /// Removes the first `count` messages of the input queue.
    pub(crate) fn take_input(&mut self, count: usize) -> impl ExactSizeIterator<Item = Entry> {
        self.input.drain(..count).inspect(|entry| self.deferred_drop.retain(&entry.envelope))
    }

    pub(crate) fn delayed_count(&self) -> usize {
        self.delayed.len()
    }

    pub(crate) fn next_due_time(&self) -> Option<Instant> {
        self.delayed.first_key_value().map(|((due, _), _)| *due)
    }

    pub(crate) fn has_capacity(&mut self, kind: QueueKind, message: &Outgoing) -> bool {
        let reserved_capacity =
            if message.blocks_settlement { self.capacity.max(MIN_RESERVED_CAPACITY) } else { 0 };
        // A delayed message enters the queue when it is due, even if that is full, so it must fit
        // in advance.
        let message_count =
            self.len(kind) + if message.delay.is_some() { self.delayed_count() } else { 0 };
        message_count < self.capacity.saturating_add(reserved_capacity)
    }

    /// Stores `message` for the endpoint `name`, unless its receipt shows that the endpoint needs
    /// no copy. Call `has_capacity` first.
    pub(crate) fn push(
        &mut self,
        name: &Name,
        kind: QueueKind,
        message: &Outgoing,
        ticket: Option<u64>,
    ) {
        let receipt = match message.receipt.as_ref().map(|receipt| receipt.for_endpoint(name)) {
            Some(None) => return,
            endpoint_receipt => endpoint_receipt.flatten(),
        };
        self.deferred_drop.drop_finished();
        let envelope = Arc::clone(&message.envelope);
        if kind == QueueKind::Fault {
            self.fault_log.push_back((self.next_sequence, Instant::now(), envelope.body.len()));
            self.fault_bytes += envelope.body.len();
        }
        match message.delay {
            Some(delay) => {
                let sequence = self.allocate_sequence();
                self.delayed.insert((Instant::now() + delay, sequence), (envelope, ticket));
            }
            None => self.append(kind, envelope, receipt),
        }
        self.wake_consumers();
    }

    /// Inserts a released `entry` at its original position.
    pub(crate) fn requeue(&mut self, kind: QueueKind, entry: Entry) {
        let entries = self.entries_mut(kind);
        entries.insert(entries.partition_point(|other| other.sequence < entry.sequence), entry);
        self.wake_consumers();
    }

    pub(crate) fn register_waker(&mut self, waker: &Waker) {
        if !self.idle_consumers.iter().any(|other| other.will_wake(waker)) {
            self.idle_consumers.push(waker.clone());
        }
    }

    pub(crate) fn wake_consumers(&mut self) {
        self.idle_consumers.drain(..).for_each(Waker::wake);
    }

    fn allocate_sequence(&mut self) -> u64 {
        self.next_sequence += 1;
        self.next_sequence - 1
    }

    fn append(&mut self, kind: QueueKind, envelope: Arc<Envelope>, receipt: Option<Receipt>) {
        let sequence = self.allocate_sequence();
        self.entries_mut(kind).push_back(Entry { sequence, envelope, delivery_count: 0, receipt });
    }

    /// Moves the due delayed messages to the input queue, and enforces [`FAULT_BOUNDS`].
    fn apply_timers(&mut self, now: Instant) {
        while let Some(due) = self.delayed.first_entry().filter(|entry| entry.key().0 <= now) {
            let (envelope, _) = due.remove();
            self.append(QueueKind::Input, envelope, None);
        }
        while let Some(&(sequence, stored_at, bytes)) = self.fault_log.front()
            && (self.fault_log.len() > FAULT_BOUNDS.messages as usize
                || self.fault_bytes > FAULT_BOUNDS.bytes as usize
                || now - stored_at > FAULT_BOUNDS.age)
        {
            self.fault_log.pop_front();
            self.fault_bytes -= bytes;
            if self.faults.front().is_some_and(|oldest| oldest.sequence == sequence) {
                self.faults.pop_front();
            }
        }
    }
}
