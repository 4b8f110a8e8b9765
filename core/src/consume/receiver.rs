//! What the ordered and the unordered fetch loop have in common.

use tokio::time::Instant;

use super::prefetch::MAX_PREFETCH_BYTES;
use crate::{
    error::TransportError,
    flow::{Job, WorkQueue},
    runtime::call_broker,
    transport::{Delivery, Prefetch, Receiver},
};

/// An open receiver, and the prefetch that it was last given. With 0, it is paused.
pub(crate) struct ActiveReceiver {
    pub(super) receiver: Box<dyn Receiver>,
    pub(super) prefetch: usize,
}

/// Why a fetch loop ended without an error.
pub(super) enum StopReason {
    Shutdown,
    /// An ordered endpoint has to return all its deliveries, by reopening its receiver.
    Reset,
}

pub(super) async fn resume_receiver(
    receiver: &mut dyn Receiver,
    message_count: usize,
) -> Result<(), TransportError> {
    call_broker(receiver.resume(Prefetch::new(message_count).with_bytes(MAX_PREFETCH_BYTES))).await
}

/// Moves `batch` to the work queue, and gives each message an id if it has none.
pub(super) fn enqueue_batch(
    work_queue: &WorkQueue,
    batch: &mut Vec<Delivery>,
    received_at: Instant,
) {
    for delivery in batch.iter_mut() {
        delivery.ensure_id();
    }
    work_queue.extend(batch.drain(..).map(|delivery| Job { delivery, received_at }));
}
