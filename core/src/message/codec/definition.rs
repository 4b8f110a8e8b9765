//! The contract for serializing and deserializing message bodies.

use serde::{Serialize, de::DeserializeOwned};

/// A format for message bodies. A message picks one with `#[message(codec = MyCodec)]`.
pub trait Codec: 'static {
    /// The content type that sent messages carry.
    const CONTENT_TYPE: &'static str;

    /// Serializes `value` as a complete body.
    fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError>;

    /// Deserializes `body`. `content_type` is the one that the producer set, if any.
    fn decode<T: DeserializeOwned>(
        body: &[u8],
        content_type: Option<&str>,
    ) -> Result<T, CodecError>;
}

/// Why a message could not be encoded or decoded.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct CodecError(String);

impl CodecError {
    /// `cause` goes into logs and headers, so it must not quote the message's values.
    pub fn new(cause: impl Into<String>) -> Self {
        Self(cause.into())
    }
}
