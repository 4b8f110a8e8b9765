use std::{error::Error, fmt, time::Duration};

use humantime::format_duration;

use crate::{
    message::{CodecError, Fault, MessageId, summarize_failures},
    send::SendError,
};

/// Why a request of type `M` has no response.
#[non_exhaustive]
pub enum RequestError<M> {
    /// The request was not sent.
    NotSent(SendError),
    /// The endpoint parked the request. An operator may still replay it.
    Fault(Box<Fault<M>>),
    /// No reply arrived within the timeout, or before the bus shut down. The request may or may not
    /// have been handled.
    Timeout {
        /// The id to repeat the request with, so that the responder can detect a duplicate.
        id: MessageId,
        /// The timeout of the request.
        timeout: Duration,
    },
    /// A reply arrived, but it does not decode as the response type, or its body could not be
    /// downloaded from the claim check.
    Unreadable(CodecError),
    /// A request with this id **was handled successfully** before, and the responder's
    /// [inbox](crate::Inbox) does not have its response. The handler did not run again.
    ResponseUnavailable {
        /// The id of the request.
        id: MessageId,
        /// Why the response is not stored.
        cause: String,
    },
}

impl<M> From<SendError> for RequestError<M> {
    fn from(error: SendError) -> Self {
        Self::NotSent(error)
    }
}

impl<M> fmt::Display for RequestError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent(error) => error.fmt(f),
            Self::Fault(fault) => {
                write!(
                    f,
                    "endpoint {:?} parked the request: {:?}",
                    fault.endpoint,
                    summarize_failures(&fault.failures)
                )
            }
            Self::Timeout { id, timeout } => write!(
                f,
                "request {id:?} had no reply within {}, so its outcome is unknown; repeat it with \
                 the same id",
                format_duration(*timeout)
            ),
            Self::Unreadable(error) => {
                write!(f, "the reply to the request does not decode: {error}")
            }
            Self::ResponseUnavailable { id, cause } => write!(
                f,
                "request {id:?} was already handled, and its response is unavailable ({cause:?}); \
                 query the result with another request, as a new id would run this one again"
            ),
        }
    }
}

impl<M> fmt::Debug for RequestError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RequestError").field(&format_args!("{self}")).finish()
    }
}

impl<M> Error for RequestError<M> {}
