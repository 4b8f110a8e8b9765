use std::{fmt, sync::Arc};

use super::{attempt::Attempt, error::HandlerError, transaction::AttemptTransaction};
use crate::{
    message::{Envelope, Headers, Message, MessageId, header_names},
    send::{SendOptions, Target},
};

/// A handler's access to the application state and the message's metadata, and its way to send.
///
/// Sends are buffered until the attempt has succeeded, and the message is completed only when the
/// broker has confirmed them all. The sends of a transactional handler are committed to the outbox
/// instead.
pub struct Context<S = ()> {
    state: Arc<S>,
    pub(super) attempt: Arc<Attempt>,
}

impl<S> Context<S> {
    pub(crate) fn new(state: Arc<S>, attempt: Arc<Attempt>) -> Self {
        Self { state, attempt }
    }

    pub(crate) fn envelope(&self) -> &Envelope {
        &self.attempt.envelope
    }

    pub(crate) fn transaction(&self) -> Option<Arc<dyn AttemptTransaction>> {
        self.attempt.transaction.as_ref()?.upgrade()
    }

    /// The value that was passed to the builder's `state`.
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The message's id. It is the same on every retry, redelivery and replay.
    pub fn message_id(&self) -> &str {
        self.envelope().id.as_ref().map_or("", MessageId::as_str)
    }

    /// The name of the message's type.
    pub fn message_type(&self) -> &str {
        &self.attempt.handler.message_type
    }

    /// The id that all messages of one conversation share. Messages that are sent through this context
    /// inherit it, or this message's id if there is none.
    pub fn correlation_id(&self) -> Option<&str> {
        self.envelope().correlation_id.as_deref()
    }

    /// The id of the message whose handler sent this one.
    pub fn causation_id(&self) -> Option<&str> {
        self.header(header_names::CAUSATION_ID)
    }

    /// The key that the sender set.
    pub fn key(&self) -> Option<&str> {
        self.envelope().key.as_deref()
    }

    /// The header `name`, if it is present and has a text form.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.envelope().header(name)
    }

    /// All headers. Messages that are sent through this context inherit none of them.
    pub fn headers(&self) -> &Headers {
        &self.envelope().headers
    }

    /// The name of this endpoint.
    pub fn endpoint(&self) -> &str {
        self.attempt.handler.endpoint.as_str()
    }

    /// The name of this handler.
    pub fn handler(&self) -> &str {
        &self.attempt.handler.name
    }

    /// The number of this attempt within the current delivery, starting at 1.
    pub fn attempt(&self) -> u32 {
        self.attempt.number
    }

    /// How many redeliveries the message has had: 0 on its first delivery, and again on a replay.
    pub fn redeliveries(&self) -> u32 {
        self.attempt.redelivery_count
    }

    /// Sends `message` to `endpoint` if this attempt succeeds, and returns the id that it will have.
    ///
    /// It fails, permanently, for a message that could never be sent, such as one over the size limit.
    pub fn send<M: Message>(&self, endpoint: &str, message: &M) -> Result<MessageId, HandlerError> {
        self.send_with(endpoint, message, SendOptions::new())
    }

    /// Like [`send`](Self::send), with options.
    pub fn send_with<M: Message>(
        &self,
        endpoint: &str,
        message: &M,
        options: SendOptions,
    ) -> Result<MessageId, HandlerError> {
        self.attempt.buffer_send(Target::Endpoint(endpoint), message, options)
    }

    /// Publishes `message` if this attempt succeeds, and returns the id that it will have.
    pub fn publish<M: Message>(&self, message: &M) -> Result<MessageId, HandlerError> {
        self.publish_with(message, SendOptions::new())
    }

    /// Like [`publish`](Self::publish), with options.
    pub fn publish_with<M: Message>(
        &self,
        message: &M,
        options: SendOptions,
    ) -> Result<MessageId, HandlerError> {
        self.attempt.buffer_send(Target::Subscribers, message, options)
    }
}

impl<S> Clone for Context<S> {
    fn clone(&self) -> Self {
        Self::new(Arc::clone(&self.state), Arc::clone(&self.attempt))
    }
}

impl<S> fmt::Debug for Context<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("endpoint", &self.endpoint())
            .field("handler", &self.handler())
            .field("message_id", &self.message_id())
            .finish_non_exhaustive()
    }
}
