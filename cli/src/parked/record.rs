//! The JSON format of a parked message, for `show` and `--export`.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use surebus::{ClaimError, HeaderValue, ParkedMessage, Reason, transport::header_names};

use super::{kind::ParkedKind, summary::ParkedSummary};
use crate::terminal::Body;

pub(super) type FetchResult = Result<ParkedMessage, ClaimError>;

#[derive(Serialize)]
pub(super) struct ParkedRecord<'a> {
    #[serde(flatten)]
    pub(super) summary: ParkedSummary,
    pub(super) cause: String,
    pub(super) host: Option<&'a str>,
    pub(super) content_type: Option<&'a str>,
    pub(super) correlation_id: Option<&'a str>,
    pub(super) reply_to: Option<&'a str>,
    pub(super) key: Option<&'a str>,
    pub(super) headers: BTreeMap<&'a str, Header<'a>>,
    /// The blob key, if the body is in a claim check store.
    pub(super) claim_check: Option<&'a str>,
    /// The error from fetching that blob.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) body_error: Option<String>,
    pub(super) body_bytes: usize,
    #[serde(flatten)]
    pub(super) body: Option<Body<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Header<'a> {
    Hidden,
    Text(&'a str),
    Other { text: Option<&'a str>, base64: String },
}

impl<'a> ParkedRecord<'a> {
    /// `fetched` is the message with its claim check resolved. If it is `None`, the record omits
    /// the body and the values of the sender's headers, which often contain tokens.
    pub(super) fn new(
        message: &'a ParkedMessage,
        kind: ParkedKind,
        fetched: Option<&'a FetchResult>,
    ) -> Self {
        let body = fetched.and_then(|result| result.as_ref().ok()).map(ParkedMessage::body);
        let (summary, envelope) = (ParkedSummary::from_message(message, kind), message.envelope());
        let header = |(name, value): (&'a String, &'a HeaderValue)| {
            // `surebus-original-headers` contains the sender's unparsable headers.
            let is_library_header = name.starts_with(header_names::PREFIX)
                && name.strip_prefix(header_names::ORIGINAL_PREFIX) != Some("headers");
            let value = match value {
                _ if fetched.is_none() && !is_library_header => Header::Hidden,
                HeaderValue::Text(text) => Header::Text(text),
                HeaderValue::Other { text, encoded } => {
                    Header::Other { text: text.as_deref(), base64: BASE64_STANDARD.encode(encoded) }
                }
            };
            (name.as_str(), value)
        };
        Self {
            cause: summary.cause().name(),
            summary,
            host: message.host(),
            content_type: envelope.content_type.as_deref(),
            correlation_id: envelope.correlation_id.as_deref(),
            reply_to: envelope.reply_to.as_deref(),
            key: envelope.key.as_deref(),
            headers: envelope.headers.iter().map(header).collect(),
            claim_check: message.claim_check(),
            body_error: fetched.and_then(|result| result.as_ref().err()).map(describe_claim_error),
            body_bytes: body.unwrap_or(message.body()).len(),
            body: body.map(Body::from_bytes),
        }
    }
}

pub(super) fn describe_claim_error(error: &ClaimError) -> String {
    match error.reason() {
        Some(Reason::NoClaimCheck) => {
            "the body is in a claim check store; pass --claim-check".to_owned()
        }
        _ => error.to_string(),
    }
}
