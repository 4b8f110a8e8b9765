//! Receivers of deliveries and of replies.

use std::sync::Arc;

use async_trait::async_trait;

use super::delivery::Delivery;
use crate::{error::TransportError, message::Envelope};

/// How much a [`Receiver`] may fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prefetch {
    /// The maximum number of unsettled deliveries.
    pub messages: usize,
    /// The maximum body bytes of one batch, which lets the bus lower `messages` or pause before the
    /// next batch. [`Receiver::next`] appends no further delivery once it has appended this many.
    ///
    /// A transport whose broker pushes messages by count alone already has them in memory, and may
    /// ignore this limit.
    pub bytes: usize,
}

impl Prefetch {
    /// At most `messages` unsettled deliveries, of any size.
    pub fn new(messages: usize) -> Self {
        Self { messages, bytes: usize::MAX }
    }

    /// Sets [`bytes`](Self::bytes).
    #[must_use]
    pub fn with_bytes(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }
}

/// A consumer of one endpoint's messages. After any error, the bus drops it and opens another.
///
/// When it is dropped or closed, its unsettled deliveries may return to the queue.
///
/// For an [ordered](super::EndpointSpec::ordered) endpoint, three more rules apply:
///
/// - The messages of one key arrive in order, and at one receiver at a time. Another receiver gets the
///   key only after the unsettled deliveries of this one have returned to the queue.
/// - The bus calls `resume` once, never pauses, and takes no suspects. To return a delivery, it starts
///   no further handler, releases every delivery and closes the receiver, after which they are
///   delivered again in order. So a release may do nothing until then, and no delivery limit of the
///   broker may dead-letter them.
/// - Once a delivery is not [held](super::Settler::is_held), no later delivery of its key is held.
#[async_trait]
pub trait Receiver: Send {
    /// Starts fetching, or changes the limits.
    async fn resume(&mut self, prefetch: Prefetch) -> Result<(), TransportError>;

    /// Stops fetching, and appends the deliveries that were already fetched to `fetched`.
    async fn pause(&mut self, fetched: &mut Vec<Delivery>) -> Result<(), TransportError>;

    /// Waits for the next event, and appends any deliveries to `batch`. Cancelling it loses nothing.
    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError>;

    /// Takes one message from [`QueueKind::Quarantine`](super::QueueKind::Quarantine), while paused.
    ///
    /// The crash guard depends on two properties. A suspect's delivery count rises only when it is
    /// taken here and not completed. Earlier settlements reach the broker before the next is taken.
    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError>;

    /// Sends every buffered settlement to the broker, and closes the consumer.
    async fn close(self: Box<Self>);
}

/// The result of [`Receiver::next`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReceiveEvent {
    /// At least one delivery was appended to the batch.
    Deliveries,
    /// The quarantine queue is not empty. A receiver reports this before its first delivery, and
    /// within a minute whenever it is true.
    Suspects,
    /// The broker deleted messages before the endpoint read them, as the text explains. The receiver
    /// continues with the remaining messages.
    MessagesLost(String),
}

/// A consumer of the replies to one bus's requests. Replies need no settlement, and may include those
/// of other buses. After any error, the bus drops it and opens another.
#[async_trait]
pub trait ReplyReceiver: Send {
    /// The reply address that requests carry.
    fn address(&self) -> &str;

    /// Waits for the next reply.
    async fn next(&mut self) -> Result<Arc<Envelope>, TransportError>;

    /// Deletes the broker resources that were created for this bus alone.
    async fn close(self: Box<Self>);
}
