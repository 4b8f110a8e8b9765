//! The error type of this crate, and its conversion to [`TransportError`].

use std::{fmt::Display, time::Duration};

use surebus_core::{
    Error,
    transport::{ErrorKind, TransportError},
};

use super::classify::{Cause, classify_error, is_cancellation_in_progress};

/// An error of the service, of the network or of a client library.
#[derive(Clone, Debug)]
pub(crate) struct ClientError {
    pub(crate) cause: Cause,
    text: String,
}

impl ClientError {
    pub(crate) fn new(cause: Cause, text: impl Display) -> Self {
        Self { cause, text: text.to_string() }
    }

    pub(crate) fn other(text: impl Display) -> Self {
        Self::new(Cause::Other, text)
    }

    pub(crate) fn no_response(timeout: Duration) -> Self {
        Self::other(format_args!("no response within {}", humantime::format_duration(timeout)))
    }

    /// Classifies by the AMQP `condition`, or by `status` if `condition` is empty.
    pub(crate) fn from_response(condition: &str, status: u16, description: &str) -> Self {
        let cause = classify_error(condition, status, description);
        let code = if condition.is_empty() { status.to_string() } else { condition.to_owned() };
        Self::new(cause, format_args!("{} ({code})", description.trim_end()))
    }

    /// For the error of a session or a connection, which says nothing about an entity or a message.
    pub(crate) fn into_connection_error(self) -> Self {
        match self.cause {
            Cause::EntityNotFound => Self::other(self.text),
            _ => self.into_link_error().into_credential_error(),
        }
    }

    /// For the error that ended a link. One request may have caused it, but it reaches all of them.
    pub(crate) fn into_link_error(self) -> Self {
        match self.cause {
            Cause::Invalid | Cause::TooLarge => Self::other(self.text),
            _ => self,
        }
    }

    /// For a context in which `unauthorized-access` is about the token, and not about a right.
    pub(crate) fn into_credential_error(self) -> Self {
        match self.cause {
            Cause::Unauthorized => Self { cause: Cause::Unauthenticated, ..self },
            _ => self,
        }
    }

    pub(crate) fn is_cancellation_in_progress(&self) -> bool {
        is_cancellation_in_progress(&self.text)
    }

    /// Converts the error of a call that is safe to repeat, or that had not started. `operation`
    /// completes the phrase "cannot …".
    pub(crate) fn to_transport_error(&self, operation: impl Display) -> TransportError {
        self.convert(operation, ErrorKind::Unavailable)
    }

    /// Converts the error of a send whose transfer had not started.
    pub(crate) fn to_unsent_error(&self, operation: impl Display) -> TransportError {
        self.convert_send_error(operation, ErrorKind::Unavailable)
    }

    /// Converts the error of a send whose transfer had started.
    pub(crate) fn to_sent_error(&self, operation: impl Display) -> TransportError {
        let error = self.convert_send_error(operation, ErrorKind::Unknown);
        match self.cause {
            Cause::QuotaExceeded => TransportError::backpressure(error.to_string()),
            _ => error,
        }
    }

    /// A refused send parks the message of its handler, so an error of the environment must not be
    /// `Refused`.
    fn convert_send_error(
        &self,
        operation: impl Display,
        default_kind: ErrorKind,
    ) -> TransportError {
        let error = self.convert(operation, default_kind);
        match self.cause {
            Cause::Unauthenticated => TransportError::unavailable(error.to_string()),
            Cause::MessageNotFound | Cause::LockLost => {
                TransportError::new(default_kind, error.to_string())
            }
            _ => error,
        }
    }

    fn convert(&self, operation: impl Display, default_kind: ErrorKind) -> TransportError {
        let text = format!("cannot {operation}: {}", self.text);
        match self.cause {
            Cause::EntityNotFound => {
                TransportError::missing(format!("{text}; the entity does not exist"))
            }
            Cause::Unauthorized | Cause::Unauthenticated => TransportError::access_denied(format!(
                "{text}; check the key or the identity, and its rights"
            )),
            Cause::TooLarge => TransportError::too_large(text),
            Cause::Invalid | Cause::MessageNotFound | Cause::LockLost => {
                TransportError::refused(text)
            }
            Cause::QuotaExceeded => TransportError::unavailable(format!(
                "{text}; a quota is exceeded: if the entity is full, consume its messages, replay or \
                 purge its dead letters, or raise `MaxSizeInMegabytes`"
            )),
            Cause::Disabled => TransportError::unavailable(format!(
                "{text}; set its `Status` to `Active`, or after an interrupted removal provision the \
                 topology"
            )),
            Cause::Throttled
            | Cause::TokenUnavailable
            | Cause::Conflict
            | Cause::NoMatchingSubscription => TransportError::unavailable(text),
            Cause::UnknownCount => TransportError::unknown(text),
            Cause::ForcedDetach | Cause::ServerTimeout | Cause::Other => {
                TransportError::new(default_kind, text)
            }
        }
    }
}

/// Converts a local failure to obtain a token.
impl From<TransportError> for ClientError {
    fn from(error: TransportError) -> Self {
        Self::new(if error.is_outage() { Cause::TokenUnavailable } else { Cause::Invalid }, error)
    }
}

/// An error in the settings. `cause` completes a sentence whose subject is the URL.
pub(crate) fn config_error(cause: &str) -> Error {
    Error::Config(format!("the Service Bus URL or connection string {cause}"))
}
