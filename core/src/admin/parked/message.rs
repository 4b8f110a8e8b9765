use std::{sync::Arc, time::SystemTime};

use crate::{
    claim_check::reference,
    message::{CodecError, Envelope, Headers, Message, MessageId, Reason, header_names},
};

/// A message in `_error`, `_skipped` or `_fault`, as it is stored.
#[derive(Clone, Debug)]
pub struct ParkedMessage(pub(crate) Arc<Envelope>);

impl ParkedMessage {
    /// Its id. Only a message that the broker parked can lack one.
    pub fn id(&self) -> Option<&MessageId> {
        self.0.id.as_ref()
    }

    /// The name of its message type.
    pub fn message_type(&self) -> Option<&str> {
        self.0.message_type.as_deref()
    }

    /// The body, as it was received.
    pub fn body(&self) -> &[u8] {
        &self.0.body
    }

    /// Decodes the body as an `M`. In `_fault`, that is a [`Fault`](crate::Fault).
    pub fn decode<M: Message>(&self) -> Result<M, CodecError> {
        self.0.decode::<M::Codec, M>()
    }

    /// The header `name`, if it is present and is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.header(name)
    }

    /// Every header, the library's included.
    pub fn headers(&self) -> &Headers {
        &self.0.headers
    }

    /// The complete message, as the transport stores it.
    pub fn envelope(&self) -> &Envelope {
        &self.0
    }

    /// Why it is in `_error` or `_skipped`. A fault has its reasons in its body instead.
    pub fn reason(&self) -> Reason {
        let parse_reason =
            |text: &str| serde_json::from_value(text.into()).unwrap_or(Reason::Other);
        self.header(header_names::REASON).map_or(Reason::Broker, parse_reason)
    }

    /// The handlers that failed.
    pub fn handlers(&self) -> impl Iterator<Item = &str> {
        self.header(header_names::HANDLER).into_iter().flat_map(|names| names.split(','))
    }

    /// The error text, truncated to 4 KiB.
    pub fn error(&self) -> Option<&str> {
        self.header(header_names::ERROR)
    }

    /// The number of times that the handler was invoked. If several handlers failed, it is the
    /// maximum.
    pub fn attempts(&self) -> Option<u32> {
        self.0.counter_header(header_names::ATTEMPTS)
    }

    /// When it was parked.
    pub fn parked_at(&self) -> Option<SystemTime> {
        self.0.time_header(header_names::PARKED_AT)
    }

    /// The host that parked it.
    pub fn host(&self) -> Option<&str> {
        self.header(header_names::HOST)
    }

    /// The key of its body in the claim check's store, if it is a reference.
    /// [`Bus::with_body`](crate::Bus::with_body) downloads the body.
    pub fn claim_check(&self) -> Option<&str> {
        self.header(header_names::CLAIM_CHECK)
            .filter(|_| reference::is_reference(self.envelope(), false))
    }
}
