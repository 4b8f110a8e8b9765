//! The stored form of a response: a line of JSON, and then the body. This format is frozen.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::message::{CodecError, Envelope};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Header {
    Response {
        #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
        message_type: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        content_type: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        key: Option<String>,
    },
    /// No body follows.
    Omitted { cause: String },
}

/// Encodes `response`, or only the cause if it failed to encode or its body is over `max_bytes`.
pub(super) fn encode(response: &Result<Envelope, CodecError>, max_bytes: usize) -> Bytes {
    let omit = |cause: String| (Header::Omitted { cause }, &[][..]);
    let (header, body) = match response {
        Ok(envelope) if envelope.body.len() <= max_bytes => {
            let header = Header::Response {
                message_type: envelope.message_type.as_deref().map(Into::into),
                content_type: envelope.content_type.as_deref().map(Into::into),
                key: envelope.key.clone(),
            };
            (header, &envelope.body[..])
        }
        Ok(envelope) => omit(format!(
            "the response of {} bytes was over the inbox's `max_response_bytes` of {max_bytes}",
            envelope.body.len()
        )),
        Err(_) => omit("the response failed to encode".into()),
    };
    [&serde_json::to_vec(&header).unwrap_or_default()[..], b"\n", body].concat().into()
}

/// Decodes what the store returned. The error is the cause that the requester is given.
pub(super) fn decode(stored: Option<Bytes>) -> Result<Envelope, String> {
    let stored = stored.ok_or(
        "the inbox record has no response: it was written for a plain send, by an older version, \
         or to a store that keeps no responses",
    )?;
    let malformed = || "the stored response has a format that this version cannot read".to_owned();
    let header_length = stored.iter().position(|&byte| byte == b'\n').ok_or_else(malformed)?;
    match serde_json::from_slice(&stored[..header_length]).map_err(|_| malformed())? {
        Header::Response { message_type, content_type, key } => Ok(Envelope {
            message_type: message_type.map(Into::into),
            content_type: content_type.map(Into::into),
            key,
            body: stored.slice(header_length + 1..),
            ..Envelope::default()
        }),
        Header::Omitted { cause } => Err(cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_is_frozen() {
        let envelope = Envelope {
            message_type: Some("quote".into()),
            content_type: Some("application/octet-stream".into()),
            key: Some("a\nb".into()),
            body: Bytes::from_static(b"\n\xff\0"),
            ..Envelope::default()
        };
        let stored = encode(&Ok(envelope.clone()), 3);
        let header = br#"{"response":{"type":"quote","content_type":"application/octet-stream","key":"a\nb"}}"#;
        assert_eq!(stored, [&header[..], b"\n\n\xff\0"].concat());
        assert_eq!(decode(Some(stored)), Ok(envelope.clone()));

        let cause = "the response of 3 bytes was over the inbox's `max_response_bytes` of 2";
        let stored = encode(&Ok(envelope), 2);
        assert_eq!(stored, format!("{{\"omitted\":{{\"cause\":\"{cause}\"}}}}\n"));
        assert_eq!(decode(Some(stored)), Err(cause.into()));
    }

    #[test]
    fn an_unknown_format_is_an_error() {
        for stored in ["", "{}", "{}\n", "{\"compressed\":{}}\nbody"] {
            assert!(decode(Some(stored.into())).unwrap_err().contains("format"), "{stored}");
        }
    }
}
