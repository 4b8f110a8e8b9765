//! Why a message was parked.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a message is parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reason {
    /// A handler failed until its retries and redeliveries were exhausted.
    Exhausted,
    /// A handler failed permanently.
    Permanent,
    /// The message could not be decoded.
    Undecodable,
    /// The message crashed the process repeatedly, when run in isolation.
    Crashed,
    /// No handler accepts the message's type.
    UnknownType,
    /// The message is pending for a handler that the endpoint does not have.
    UnknownHandler,
    /// The message had to be copied, and the copy would exceed the broker's size limit.
    TooLarge,
    /// The message is a request whose deadline passed before it was handled.
    Expired,
    /// The message references a blob, and the bus has no claim check.
    NoClaimCheck,
    /// The message has a blob reference that no claim check wrote.
    ClaimInvalid,
    /// The referenced blob is not in the store.
    ClaimMissing,
    /// The referenced blob exceeds its declared size, or the limit of the claim check.
    ClaimOversize,
    /// The referenced blob differs from the one that was sent.
    ClaimAltered,
    /// The broker dead-lettered the message by one of its own rules, such as an expiry.
    Broker,
    /// A reason that this version of the library does not know.
    #[serde(other)]
    Other,
}

impl Reason {
    /// The value of the header `surebus-reason`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Exhausted => "exhausted",
            Self::Permanent => "permanent",
            Self::Undecodable => "undecodable",
            Self::Crashed => "crashed",
            Self::UnknownType => "unknown-type",
            Self::UnknownHandler => "unknown-handler",
            Self::TooLarge => "too-large",
            Self::Expired => "expired",
            Self::NoClaimCheck => "no-claim-check",
            Self::ClaimInvalid => "claim-invalid",
            Self::ClaimMissing => "claim-missing",
            Self::ClaimOversize => "claim-oversize",
            Self::ClaimAltered => "claim-altered",
            Self::Broker => "broker",
            Self::Other => "other",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// How one handler failed on one message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// The handler's name.
    pub handler: String,
    /// The kind of failure.
    pub reason: Reason,
    /// How many times the handler was invoked, over all deliveries.
    pub attempts: u32,
    /// The last error, followed by its causes.
    pub errors: Vec<String>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.handler, self.errors.join(": "))
    }
}

/// Every failure on one line.
pub(crate) fn summarize_failures(failures: &[Failure]) -> String {
    failures.iter().map(Failure::to_string).collect::<Vec<_>>().join("; ")
}
