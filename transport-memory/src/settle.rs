//! Settles the deliveries of one consumer, and limits how many are unsettled.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use futures_util::task::AtomicWaker;
use surebus_core::transport::{Confirmation, Delivery, QueueKind, SendOutcome, Settler};

use crate::client::{EndpointQueues, Entry};

pub(crate) struct UnsettledDeliveries {
    pub(crate) queues: Arc<EndpointQueues>,
    kind: QueueKind,
    count: AtomicUsize,
    pub(crate) prefetch_count: AtomicUsize,
    /// Woken when `count` falls below `prefetch_count`.
    pub(crate) consumer_waker: AtomicWaker,
    /// Whether this is the single active consumer of an ordered endpoint. Each delivery holds a
    /// reference to this struct, so no other consumer becomes active until all are settled.
    pub(crate) is_active_consumer: AtomicBool,
}

impl UnsettledDeliveries {
    pub(crate) fn new(queues: Arc<EndpointQueues>, kind: QueueKind) -> Arc<Self> {
        let (count, prefetch_count, consumer_waker, is_active_consumer) = Default::default();
        Arc::new(Self { queues, kind, count, prefetch_count, consumer_waker, is_active_consumer })
    }

    pub(crate) fn deliver(
        self: &Arc<Self>,
        entries: impl ExactSizeIterator<Item = Entry>,
    ) -> impl Iterator<Item = Delivery> {
        self.count.fetch_add(entries.len(), Ordering::SeqCst);
        entries.map(|entry| {
            Delivery::new(
                entry.envelope,
                entry.delivery_count,
                entry.sequence,
                Arc::clone(self) as _,
            )
            .with_receipt(entry.receipt)
        })
    }

    pub(crate) fn available_capacity(&self) -> usize {
        self.prefetch_count.load(Ordering::SeqCst).saturating_sub(self.count.load(Ordering::SeqCst))
    }

    fn record_settlement(&self) {
        if self.count.fetch_sub(1, Ordering::SeqCst) == self.prefetch_count.load(Ordering::SeqCst) {
            self.consumer_waker.wake();
        }
    }
}

impl Drop for UnsettledDeliveries {
    fn drop(&mut self) {
        if *self.is_active_consumer.get_mut() {
            let mut state = self.queues.lock();
            state.has_active_consumer = false;
            state.wake_consumers();
        }
    }
}

impl Settler for UnsettledDeliveries {
    fn complete(&self, _: u64) -> bool {
        self.record_settlement();
        true
    }

    fn release(&self, delivery: &Delivery) {
        let entry = Entry {
            sequence: delivery.token(),
            envelope: Arc::clone(delivery.envelope()),
            delivery_count: delivery.prior_deliveries().saturating_add(1),
            receipt: delivery.receipt().cloned(),
        };
        self.queues.lock().requeue(self.kind, entry);
        self.record_settlement();
    }

    fn is_held(&self, _: u64) -> bool {
        !self.queues.is_deleted()
    }

    fn watch_completion(&self, _: u64) -> Option<Confirmation> {
        Some(Confirmation::ready(SendOutcome::Stored))
    }
}
