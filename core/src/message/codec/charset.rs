//! The charset of a body, which a producer names in its content type or its content encoding.

use encoding_rs::{Encoding, UTF_8};
use serde::de::DeserializeOwned;

use super::definition::{Codec, CodecError};
use crate::message::{
    envelope::{Envelope, HeaderValue},
    header_names,
};

/// The header for AMQP's property, and the one that producers use on other brokers.
const CONTENT_ENCODING_HEADERS: [&str; 2] =
    [header_names::AMQP_CONTENT_ENCODING, "content-encoding"];

/// Returns the charset parameter of `content_type`.
pub(super) fn parse_content_type(content_type: &str) -> Option<&'static Encoding> {
    if content_type == mime::APPLICATION_JSON.as_ref() {
        return None;
    }
    let content_type: mime::Mime = content_type.parse().ok()?;
    Encoding::for_label(content_type.get_param(mime::CHARSET)?.as_str().as_bytes())
}

/// Returns the charset in `value`, if `name` is a content encoding header and the charset is not UTF-8.
pub(super) fn parse_header(name: &str, value: &HeaderValue) -> Option<&'static Encoding> {
    CONTENT_ENCODING_HEADERS.iter().find(|header| name.eq_ignore_ascii_case(header))?;
    Encoding::for_label(value.as_str()?.as_bytes()).filter(|charset| *charset != UTF_8)
}

impl Envelope {
    /// Decodes the body with the codec `C`. A charset in the content encoding, where Spring puts it,
    /// is added to a content type that names none.
    pub(crate) fn decode<C: Codec, T: DeserializeOwned>(&self) -> Result<T, CodecError> {
        let content_type = self.content_type.as_deref();
        match self.headers.iter().find_map(|(name, value)| parse_header(name, value)) {
            Some(charset) if content_type.and_then(parse_content_type).is_none() => {
                let media_type = content_type.unwrap_or(C::CONTENT_TYPE);
                C::decode(&self.body, Some(&format!("{media_type}; charset={}", charset.name())))
            }
            _ => C::decode(&self.body, content_type),
        }
    }
}
