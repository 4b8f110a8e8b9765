//! Converts the errors of `fe2o3-amqp`.

use fe2o3_amqp::{
    connection::{self, ConnectionStopReason, OpenError},
    link::{
        DetachError, IllegalLinkStateError, LinkStateError, ReceiverAttachError, RecvError,
        SendError, SenderAttachError, SessionStopReason,
    },
    session::BeginError,
    types::{definitions, messaging::Rejected},
};
use serde_amqp::Value;

use super::{classify::Cause, client_error::ClientError};

impl From<&definitions::Error> for ClientError {
    fn from(error: &definitions::Error) -> Self {
        let condition = match serde_amqp::to_value(&error.condition) {
            Ok(Value::Symbol(symbol)) => symbol.into_inner(),
            _ => format!("{:?}", error.condition),
        };
        Self::from_response(
            &condition,
            0,
            error.description.as_deref().unwrap_or("the service gave no description"),
        )
    }
}

/// `fe2o3-amqp` has an error type for each call, and each wraps the service's error differently.
macro_rules! impl_from_amqp_error {
    ($($error:ty { $($variant:pat => $inner:expr),* })*) => {
        $(impl From<&$error> for ClientError {
            fn from(error: &$error) -> Self {
                match error {
                    $($variant => $inner.into(),)*
                    other => Self::other(other),
                }
            }
        })*
    };
}

impl_from_amqp_error! {
    OpenError { OpenError::RemoteClosedWithError(inner) => classify_open_error(inner) }
    connection::Error { connection::Error::RemoteClosedWithError(inner) => ClientError::from(inner).into_connection_error() }
    BeginError { BeginError::RemoteEndedWithError(inner) => ClientError::from(inner).into_connection_error() }
    SenderAttachError {
        SenderAttachError::RemoteClosedWithError(inner) => inner,
        SenderAttachError::SessionStopped(inner) => inner
    }
    ReceiverAttachError {
        ReceiverAttachError::RemoteClosedWithError(inner) => inner,
        ReceiverAttachError::SessionStopped(inner) => inner
    }
    DetachError {
        DetachError::RemoteClosedWithError(inner) | DetachError::RemoteDetachedWithError(inner) => inner,
        DetachError::SessionStopped(inner) => inner
    }
    LinkStateError {
        LinkStateError::RemoteClosedWithError(inner) | LinkStateError::RemoteDetachedWithError(inner) => inner,
        LinkStateError::SessionStopped(inner) => inner
    }
    IllegalLinkStateError { IllegalLinkStateError::SessionStopped(inner) => inner }
    RecvError { RecvError::LinkStateError(inner) => inner }
}

/// A connection that is refused as invalid fails start-up, unlike one that is closed later.
fn classify_open_error(error: &definitions::Error) -> ClientError {
    let error = ClientError::from(error);
    if error.cause == Cause::Invalid { error } else { error.into_connection_error() }
}

impl From<&SessionStopReason> for ClientError {
    fn from(reason: &SessionStopReason) -> Self {
        match reason {
            SessionStopReason::RemoteEndedWithError(inner)
            | SessionStopReason::ConnectionStopped(ConnectionStopReason::RemoteClosedWithError(
                inner,
            )) => Self::from(inner).into_connection_error(),
            SessionStopReason::ConnectionStopped(_) => Self::other("the connection has ended"),
            _ => Self::other("the AMQP session of the link has ended"),
        }
    }
}

impl From<&SendError> for ClientError {
    fn from(error: &SendError) -> Self {
        match error {
            SendError::LinkStateError(error) => Self::from(error).into_link_error(),
            SendError::Detached(error) => Self::from(error).into_link_error(),
            SendError::MessageSizeExceeded(inner) => Self::new(
                Cause::TooLarge,
                format_args!(
                    "the message's {} bytes are over the size limit of {}",
                    inner.size, inner.max_size
                ),
            ),
            SendError::MessageEncodeError => Self::new(Cause::Invalid, error),
            other => Self::other(other),
        }
    }
}

/// Converts an owned error, for use with `map_err`.
pub(crate) fn to_client_error<E>(error: E) -> ClientError
where
    for<'a> &'a E: Into<ClientError>,
{
    (&error).into()
}

pub(crate) fn convert_rejection(rejected: &Rejected) -> ClientError {
    rejected.error.as_ref().map_or_else(
        || ClientError::other("the service rejected the message without an error"),
        ClientError::from,
    )
}

#[cfg(test)]
mod tests {
    use fe2o3_amqp::types::definitions::{AmqpError, ErrorCondition, LinkError};
    use surebus_core::transport::ErrorKind;

    use super::*;

    #[test]
    fn the_error_that_ends_a_link_session_or_connection_never_refuses_a_message() {
        let conditions: [ErrorCondition; 3] = [
            AmqpError::NotAllowed.into(),
            AmqpError::DecodeError.into(),
            LinkError::MessageSizeExceeded.into(),
        ];
        for condition in conditions {
            let build_error = || definitions::Error::new(condition.clone(), None, None);
            let errors = [
                to_client_error(SendError::Detached(DetachError::RemoteClosedWithError(
                    build_error(),
                ))),
                to_client_error(SessionStopReason::RemoteEndedWithError(build_error())),
                to_client_error(connection::Error::RemoteClosedWithError(build_error())),
            ];
            for error in errors {
                assert_eq!(error.to_sent_error("send").kind(), ErrorKind::Unknown, "{error:?}");
            }
        }
    }

    #[test]
    fn a_transient_error_is_classified_as_neither_missing_nor_refused() {
        let not_found = || definitions::Error::new(AmqpError::NotFound, None, None);
        let errors = [
            to_client_error(SessionStopReason::RemoteEndedWithError(not_found())),
            to_client_error(BeginError::RemoteEndedWithError(not_found())),
            to_client_error(connection::Error::RemoteClosedWithError(not_found())),
            ClientError::from_response("com.microsoft:store-lock-lost", 410, ""),
        ];
        for error in errors {
            assert_eq!(error.to_sent_error("send").kind(), ErrorKind::Unknown, "{error:?}");
        }
    }
}
