//! A serialized message: its body, properties and headers.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use bytes::Bytes;

use super::{header_names, id::MessageId};

/// Headers by name.
pub type Headers = BTreeMap<String, HeaderValue>;

/// The value of a header. The library writes only text; other producers may write any type.
#[derive(Clone, PartialEq, Eq)]
pub enum HeaderValue {
    /// Text.
    Text(String),
    /// A number, a table, raw bytes or any other type that the broker has.
    Other {
        /// Its text form, such as `42` or `true`, if it has one.
        text: Option<String>,
        /// The transport's own encoding of it, from which a copy gets exactly the same value.
        encoded: Bytes,
    },
}

impl HeaderValue {
    /// The value's text form, if it has one.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Other { text, .. } => text.as_deref(),
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Other { encoded, .. } => encoded.len(),
        }
    }
}

impl<T: Into<String>> From<T> for HeaderValue {
    fn from(text: T) -> Self {
        Self::Text(text.into())
    }
}

/// Headers often contain tokens, so only the size is printed.
impl fmt::Debug for HeaderValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}

/// A message as a transport carries it. Other producers may leave out any part.
///
/// A transport maps each field to the broker's own property where there is one, and to a header
/// otherwise.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Envelope {
    /// The message's id.
    pub id: Option<MessageId>,
    /// The name of its type.
    pub message_type: Option<Cow<'static, str>>,
    /// The format of its body.
    pub content_type: Option<Cow<'static, str>>,
    /// The id that all messages of one conversation share.
    pub correlation_id: Option<String>,
    /// The address to which a reply is sent.
    pub reply_to: Option<String>,
    /// The key of the entity that the message is about.
    pub key: Option<String>,
    /// The user's headers and the library's.
    pub headers: Headers,
    /// The serialized message.
    pub body: Bytes,
}

/// An upper bound on the framing overhead of one header, on any broker.
const FRAMING_BYTES: usize = 8;

pub(crate) fn header_size(name: &str, value: &HeaderValue) -> usize {
    name.len() + value.len() + FRAMING_BYTES
}

impl Envelope {
    /// The header `name`, if it is present and has a text form.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.as_str()
    }

    /// The address for a reply, unless it is missing or empty.
    pub(crate) fn reply_address(&self) -> Option<&str> {
        self.reply_to.as_deref().filter(|address| !address.is_empty())
    }

    pub(crate) fn set_header(&mut self, name: &str, value: impl Into<String>) {
        self.headers.insert(name.to_owned(), HeaderValue::Text(value.into()));
    }

    /// Marks this message as caused by `cause`, and as part of its conversation unless it has one.
    pub(crate) fn continue_from(&mut self, cause: &Self) {
        let cause_id = cause.id.as_ref().map_or("", MessageId::as_str);
        let conversation = cause.correlation_id.as_deref().filter(|id| !id.is_empty());
        self.correlation_id.get_or_insert_with(|| conversation.unwrap_or(cause_id).to_owned());
        self.set_header(header_names::CAUSATION_ID, cause_id);
    }

    pub(crate) fn properties(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let properties = [
            ("id", self.id.as_ref().map(MessageId::as_str)),
            ("type", self.message_type.as_deref()),
            ("content type", self.content_type.as_deref()),
            ("correlation id", self.correlation_id.as_deref()),
            ("reply address", self.reply_to.as_deref()),
            ("key", self.key.as_deref()),
        ];
        properties.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    /// The approximate size in bytes of the properties and headers on a broker.
    pub fn headers_size(&self) -> usize {
        let properties = self.properties().map(|(_, value)| value.len() + FRAMING_BYTES);
        properties.chain(self.headers.iter().map(|(name, value)| header_size(name, value))).sum()
    }
}

impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Envelope")
            .field("id", &self.id)
            .field("message_type", &self.message_type)
            .field("headers", &self.headers)
            .field("body", &format_args!("<{} bytes>", self.body.len()))
            .finish_non_exhaustive()
    }
}
