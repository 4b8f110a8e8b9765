//! The failure details of a parked message, read from its headers or from a fault's body.

use std::time::SystemTime;

use serde::{Serialize, de::IgnoredAny};
use sha2::{Digest, Sha256};
use surebus::{Fault, MessageId, ParkedMessage, Reason};

use super::kind::ParkedKind;

/// A three-digit number after one of these words is a status code, and distinguishes causes.
const STATUS_CODE_PREFIXES: [&str; 4] = ["status", "http", "code", "error"];

#[derive(Serialize)]
pub(super) struct ParkedSummary {
    /// For a fault, the id of the message that failed.
    pub(super) id: Option<MessageId>,
    #[serde(rename = "type")]
    pub(super) message_type: Option<String>,
    pub(super) reason: Reason,
    pub(super) handlers: Vec<String>,
    pub(super) error: Option<String>,
    pub(super) attempts: Option<u32>,
    #[serde(with = "humantime_serde")]
    pub(super) parked_at: Option<SystemTime>,
}

/// The grouping key of messages that failed in the same way.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Cause {
    message_type: Option<String>,
    reason: Reason,
    handlers: String,
    pub(super) pattern: String,
}

impl ParkedSummary {
    pub(super) fn from_message(message: &ParkedMessage, kind: ParkedKind) -> Self {
        let fault =
            (kind == ParkedKind::Faults).then(|| serde_json::from_slice(message.body()).ok());
        fault.flatten().map(Self::from_fault).unwrap_or_else(|| Self {
            id: message.id().cloned(),
            message_type: message.message_type().map(str::to_owned),
            // Only the application can decode the reason of a fault that is not JSON.
            reason: if kind == ParkedKind::Faults { Reason::Other } else { message.reason() },
            handlers: message.handlers().map(str::to_owned).collect(),
            error: message.error().map(str::to_owned),
            attempts: message.attempts(),
            parked_at: message.parked_at(),
        })
    }

    fn from_fault(fault: Fault<IgnoredAny>) -> Self {
        let failures = fault.failures.iter();
        Self {
            id: Some(fault.message_id),
            message_type: Some(fault.message_type),
            reason: fault.failures.first().map_or(Reason::Other, |failure| failure.reason),
            handlers: failures.clone().map(|failure| failure.handler.clone()).collect(),
            error: Some(failures.clone().map(ToString::to_string).collect::<Vec<_>>().join("; ")),
            attempts: failures.map(|failure| failure.attempts).max(),
            parked_at: Some(fault.time),
        }
    }

    pub(super) fn cause(&self) -> Cause {
        Cause {
            message_type: self.message_type.clone(),
            reason: self.reason,
            handlers: self.handlers.join(","),
            pattern: mask_numbers(self.error.as_deref().unwrap_or_default()),
        }
    }
}

impl Cause {
    /// Returns a short hash that is stable across runs, for `--cause`.
    pub(super) fn name(&self) -> String {
        let message_type = self.message_type.as_deref().unwrap_or_default();
        let parts = [message_type, self.reason.as_str(), &self.handlers, &self.pattern];
        hex::encode(&Sha256::digest(parts.join("\0"))[..5])
    }
}

/// Replaces each word of `error` that contains a digit with `#`, except for status codes. Such
/// words are mostly ids, amounts and times.
fn mask_numbers(error: &str) -> String {
    let is_word_char = |c: char| c.is_alphanumeric() || c == '-' || c == '_';
    let (mut pattern, mut previous) = (String::with_capacity(error.len()), "");
    for piece in error.split_inclusive(|c| !is_word_char(c)) {
        let word = piece.trim_end_matches(|c| !is_word_char(c));
        let is_code = word.len() == 3
            && STATUS_CODE_PREFIXES.iter().any(|prefix| previous.eq_ignore_ascii_case(prefix));
        let is_variable = !is_code && word.bytes().any(|byte| byte.is_ascii_digit());
        pattern.push_str(if is_variable { "#" } else { word });
        pattern.push_str(&piece[word.len()..]);
        previous = if word.is_empty() { previous } else { word };
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_amounts_are_masked_but_status_codes_are_not() {
        let cases = [
            ("order A17 is over 12.50 €", "order # is over #.# €"),
            ("no row 0198c2de-5d0f-7c4b-9f0e-abcdefabcdef!", "no row #!"),
            ("HTTP 503 for order 503", "HTTP 503 for order #"),
            ("status: 404, code 12345", "status: 404, code #"),
            ("", ""),
        ];
        for (error, expected) in cases {
            assert_eq!(mask_numbers(error), expected);
        }
    }
}
