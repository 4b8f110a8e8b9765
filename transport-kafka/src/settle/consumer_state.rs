//! The state that a group member, its assigned partitions and its receiver share.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, Thread},
};

use parking_lot::RwLock;
use rdkafka::consumer::Consumer;
use surebus_core::transport::TransportError;
use tokio::sync::{Notify, mpsc};

use crate::client::consumer::KafkaConsumer;

/// Tells the receiver that the group member has failed, or has left its group.
pub(crate) enum MemberEvent {
    Failed(TransportError),
    Left,
}

/// Why the member stops.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StopReason {
    Closed,
    Failed,
    Dropped,
}

pub(crate) struct ConsumerState {
    pub(crate) max_ahead: i64,
    pub(crate) is_ordered: bool,
    /// The number of staged and unsettled deliveries, which `Prefetch::messages` limits.
    pub(crate) in_flight_count: AtomicUsize,
    pub(crate) is_paused: AtomicBool,
    /// Wakes the receiver.
    pub(crate) receiver_notify: Arc<Notify>,
    events: mpsc::UnboundedSender<MemberEvent>,
    member_thread: OnceLock<Thread>,
    client: RwLock<Option<Arc<KafkaConsumer>>>,
    stop_reason: OnceLock<StopReason>,
}

impl ConsumerState {
    pub(crate) fn new(
        max_ahead: i64,
        is_ordered: bool,
        events: mpsc::UnboundedSender<MemberEvent>,
    ) -> Self {
        let (in_flight_count, is_paused, receiver_notify, member_thread, client, stop_reason) =
            Default::default();
        Self {
            max_ahead,
            is_ordered,
            in_flight_count,
            is_paused,
            receiver_notify,
            events,
            member_thread,
            client,
            stop_reason,
        }
    }

    /// Whether the group has evicted this member. This reads the client directly, because the
    /// member's thread may be blocked in a request.
    pub(crate) fn is_evicted(&self) -> bool {
        self.client.read().as_ref().is_some_and(|client| client.assignment_lost())
    }

    pub(crate) fn release_prefetch_slot(&self) {
        self.in_flight_count.fetch_sub(1, Ordering::Relaxed);
        self.receiver_notify.notify_one();
    }

    pub(crate) fn wake_member(&self) {
        self.member_thread.get().inspect(|member_thread| member_thread.unpark());
    }

    /// Requests the member to stop. Only the first `reason` is recorded.
    pub(crate) fn stop(&self, reason: StopReason) {
        self.stop_reason.get_or_init(|| reason);
        self.wake_member();
    }

    pub(crate) fn fail(&self, error: TransportError) {
        self.stop(StopReason::Failed);
        self.send_event(MemberEvent::Failed(error));
    }

    pub(crate) fn register_member(&self, client: Arc<KafkaConsumer>) {
        self.member_thread.get_or_init(thread::current);
        *self.client.write() = Some(client);
    }

    pub(crate) fn unregister_member(&self) {
        *self.client.write() = None;
    }

    pub(crate) fn stop_reason(&self) -> Option<StopReason> {
        self.stop_reason.get().copied()
    }

    pub(crate) fn send_event(&self, event: MemberEvent) {
        // The receiver may have been dropped.
        let _ = self.events.send(event);
        self.receiver_notify.notify_one();
    }
}
