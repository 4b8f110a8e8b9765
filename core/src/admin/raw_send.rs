//! Sends serialized messages, without their Rust types.

use std::{borrow::Cow, fmt};

use bytes::Bytes;

use super::operator::Operator;
use crate::{
    message::{Envelope, MessageId, Name},
    send::{
        BatchError, Draft, InitialStorage, Origin, SendBatch, SendError, SendOptions, Target,
        resolve_route,
    },
    transport::Outgoing,
};

/// Where a [`RawMessage`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination<'a> {
    /// To this endpoint, which must exist.
    Endpoint(&'a str),
    /// To every subscriber of this topic. If there is none, [`Counters::unrouted`] is incremented,
    /// provided that the broker reports it.
    ///
    /// [`Counters::unrouted`]: crate::Counters::unrouted
    Topic(&'a str),
}

/// A message that is already serialized. Its body is sent unchanged.
#[derive(Clone)]
#[must_use]
pub struct RawMessage {
    encoded: Envelope,
    options: SendOptions,
}

impl RawMessage {
    /// `message_type` is the name that the receiver's type has in `#[message(name = "…")]`.
    pub fn new(
        message_type: impl Into<Cow<'static, str>>,
        content_type: impl Into<Cow<'static, str>>,
        body: impl Into<Bytes>,
    ) -> Self {
        let encoded = Envelope {
            message_type: Some(message_type.into()),
            content_type: Some(content_type.into()),
            body: body.into(),
            ..Envelope::default()
        };
        Self { encoded, options: SendOptions::new() }
    }

    /// Sets its id, key, headers or delay.
    pub fn options(mut self, options: SendOptions) -> Self {
        self.options = options;
        self
    }
}

impl fmt::Debug for RawMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawMessage").field(&self.encoded).finish()
    }
}

impl Operator<'_> {
    /// Sends `messages` in order, with many in flight, and returns their ids.
    ///
    /// A batch is not atomic. Its error has the outcome of each message.
    pub async fn send(
        &self,
        to: Destination<'_>,
        messages: impl IntoIterator<Item = RawMessage>,
    ) -> Result<Vec<MessageId>, BatchError> {
        let mut batch = SendBatch::new(self.producer);
        for message in messages {
            batch.push(self.prepare(to, message)).await;
        }
        batch.finish().await
    }

    /// Checks `message` against the transport's limits and capabilities, and sends nothing.
    pub fn check_send(&self, to: Destination<'_>, message: RawMessage) -> Result<(), SendError> {
        self.prepare(to, message).map(drop)
    }

    fn prepare(&self, to: Destination<'_>, message: RawMessage) -> Result<Outgoing, SendError> {
        let RawMessage { encoded, options } = message;
        let message_type = encoded.message_type.as_deref().unwrap_or_default();
        if message_type.trim().is_empty() {
            return Err(SendError::refused(
                message_type,
                "the message type has no name; pass a non-empty `message_type`",
            ));
        }
        let (target, topic) = match to {
            Destination::Endpoint(name) => (Target::Endpoint(name), ""),
            Destination::Topic(name) => (Target::Subscribers, name),
        };
        let route = resolve_route(target, || Name::parse_topic(topic), &options)
            .map_err(|cause| SendError::refused(message_type, cause))?;
        let draft = Draft::new(route, encoded).with_options(options)?;
        self.producer.preparer.prepare(draft, Origin::Application, InitialStorage::Broker)
    }
}
