use std::{fmt, sync::Arc};

use super::{receipt::Receipt, send::Confirmation};
use crate::message::{Envelope, MessageId, Name};

/// A received message, which the broker keeps until it is completed.
///
/// Settling consumes it, so it cannot be settled twice. Dropping it releases it.
pub struct Delivery {
    envelope: Arc<Envelope>,
    prior_deliveries: u32,
    token: u64,
    receipt: Option<Receipt>,
    /// `None` once it is completed.
    settler: Option<Arc<dyn Settler>>,
}

/// The transport's side of a [`Delivery`].
///
/// No call may block: a transport batches settlements and sends them in the background. A lost
/// settlement only causes a duplicate.
pub trait Settler: Send + Sync {
    /// Removes the message. Returns `false`, and does nothing, if the broker has requeued it.
    fn complete(&self, token: u64) -> bool;

    /// Returns the message to its queue, and increments its delivery count. While the receiver is
    /// paused the count need not change, since the bus then releases messages that did not fail.
    fn release(&self, delivery: &Delivery);

    /// Whether this receiver still holds the delivery, as far as the transport knows.
    fn is_held(&self, token: u64) -> bool;

    /// Has the broker move the message to its own dead-letter store, with the id and the headers of
    /// `parked`, for a transport whose [`QueueKind::Error`](super::QueueKind::Error) cannot be sent to.
    ///
    /// With `None`, the bus sends a copy there instead. In both cases it calls `complete` after the
    /// confirmation. If the broker moved the message, that call must only return `true`.
    fn park(&self, token: u64, parked: &Envelope) -> Option<Confirmation> {
        let _ = (token, parked);
        None
    }

    /// Returns a confirmation that resolves when the broker has recorded the completion. The bus calls
    /// this just before [`complete`](Self::complete), and only if it then deletes something, such as a
    /// claim check's blob.
    ///
    /// `None` means that the transport cannot confirm a completion, and then no blob is deleted.
    fn watch_completion(&self, token: u64) -> Option<Confirmation> {
        let _ = token;
        None
    }
}

impl Delivery {
    /// `prior_deliveries` is 0 if the transport does not count deliveries. `token` is opaque to all but
    /// `settler`.
    pub fn new(
        envelope: Arc<Envelope>,
        prior_deliveries: u32,
        token: u64,
        settler: Arc<dyn Settler>,
    ) -> Self {
        Self { envelope, prior_deliveries, token, receipt: None, settler: Some(settler) }
    }

    /// Adds the [`Receipt`] that the message was sent with.
    #[must_use]
    pub fn with_receipt(mut self, receipt: Option<Receipt>) -> Self {
        self.receipt = receipt;
        self
    }

    /// The receipt from [`with_receipt`](Self::with_receipt). It stays with a message that is released.
    pub fn receipt(&self) -> Option<&Receipt> {
        self.receipt.as_ref()
    }

    /// The message.
    pub fn envelope(&self) -> &Arc<Envelope> {
        &self.envelope
    }

    /// How many earlier deliveries of this message ended without completion.
    pub fn prior_deliveries(&self) -> u32 {
        self.prior_deliveries
    }

    /// The transport's identifier of this delivery.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Whether this receiver still holds it. If not, the broker delivers it again however it is
    /// settled.
    pub fn is_held(&self) -> bool {
        self.settler.as_ref().is_some_and(|settler| settler.is_held(self.token))
    }

    /// Removes the message from the broker. Returns `false` if the broker had requeued it.
    pub fn complete(mut self) -> bool {
        self.settler.take().is_some_and(|settler| settler.complete(self.token))
    }

    /// Returns the message to the broker.
    pub fn release(self) {}

    pub(crate) fn park(&self, parked: &Envelope) -> Option<Confirmation> {
        self.settler.as_ref()?.park(self.token, parked)
    }

    /// See [`Settler::watch_completion`].
    pub fn watch_completion(&self) -> Option<Confirmation> {
        self.settler.as_ref()?.watch_completion(self.token)
    }

    /// Writes the pending handlers of its receipt to the header in which a copy would carry them.
    pub(crate) fn apply_receipt_handlers(&mut self, endpoint: &Name) {
        let handlers = self.receipt.as_ref().and_then(Receipt::pending_handlers);
        if let Some(handlers) = handlers.filter(|handlers| !handlers.is_empty()) {
            Arc::make_mut(&mut self.envelope).set_pending_handlers(endpoint, handlers);
        }
    }

    /// Generates an id for a message that has none. Its copies keep that id.
    pub(crate) fn ensure_id(&mut self) {
        if self.envelope.id.as_ref().is_none_or(|id| id.as_str().is_empty()) {
            Arc::make_mut(&mut self.envelope).id = Some(MessageId::fresh());
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        if let Some(settler) = self.settler.take() {
            settler.release(self);
        }
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("envelope", &self.envelope)
            .field("prior_deliveries", &self.prior_deliveries)
            .finish_non_exhaustive()
    }
}
