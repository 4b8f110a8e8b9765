//! Translation of messages that external systems produce in their own formats.

use std::{
    borrow::Cow,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytes::Bytes;

use super::{charset, definition::CodecError};
use crate::message::{envelope::Envelope, id::MessageId};

/// The result of an endpoint's [translation hook](crate::Endpoint::translate). Each field that is not
/// set keeps the value of the received message.
#[derive(Clone, Default)]
#[must_use]
pub struct Translation {
    id: Option<MessageId>,
    message_type: Option<String>,
    content_type: Option<String>,
    body: Option<Bytes>,
}

impl Translation {
    /// A translation that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the id that handlers and the inbox see. An empty `id` is ignored.
    pub fn id(mut self, id: impl Into<MessageId>) -> Self {
        self.id = Some(id.into()).filter(|id| !id.as_str().is_empty());
        self
    }

    /// Sets the type name, which selects the handlers.
    pub fn message_type(mut self, name: impl Into<String>) -> Self {
        self.message_type = Some(name.into());
        self
    }

    /// Sets the content type that is passed to the codec.
    pub fn content_type(mut self, content_type: impl Into<String>) -> Self {
        self.content_type = Some(content_type.into());
        self
    }

    /// Sets the body that the codec decodes.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = Some(body.into());
        self
    }

    fn apply_to(self, received: &Envelope) -> Option<Envelope> {
        if let Self { id: None, message_type: None, content_type: None, body: None } = self {
            return None;
        }
        let mut received = received.clone();
        if self.body.is_some() {
            // That charset described the original body.
            received.headers.retain(|name, value| charset::parse_header(name, value).is_none());
        }
        Some(Envelope {
            id: self.id.or(received.id),
            message_type: self.message_type.map(Cow::Owned).or(received.message_type),
            content_type: self.content_type.map(Cow::Owned).or(received.content_type),
            body: self.body.unwrap_or(received.body),
            ..received
        })
    }
}

impl fmt::Debug for Translation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Translation")
            .field("id", &self.id)
            .field("message_type", &self.message_type)
            .finish_non_exhaustive()
    }
}

type TranslateFn = dyn Fn(&Envelope) -> Result<Translation, CodecError> + Send + Sync;

pub(crate) struct Translator(pub(crate) Box<TranslateFn>);

impl Translator {
    /// Returns the message as handlers see it, or `None` if it is unchanged. An error is the cause for
    /// parking it.
    pub(crate) fn translate(&self, received: &Envelope) -> Result<Option<Envelope>, String> {
        match catch_unwind(AssertUnwindSafe(|| (self.0)(received))) {
            Ok(Ok(translation)) => Ok(translation.apply_to(received)),
            Ok(Err(error)) => {
                Err(format!("the endpoint's `translate` hook refused the message: {error}"))
            }
            // A panic message often contains a value of the payload, so it is discarded.
            Err(_) => Err("the endpoint's `translate` hook panicked on the message".into()),
        }
    }
}
