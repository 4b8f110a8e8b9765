use std::fmt;

use crate::{
    error::{ErrorKind, TransportError},
    message::MessageId,
    transport::Outgoing,
};

/// Why a message was not confirmed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct SendError {
    kind: SendErrorKind,
    is_access_denied: bool,
    id: Option<MessageId>,
    text: String,
}

/// The outcome of a send that was not confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendErrorKind {
    /// The message was not sent, and sending it again will fail too.
    Refused,
    /// The message was not sent, because the broker is unreachable. Send it again later.
    Unavailable,
    /// The broker may have stored the message. Send it again with [the same id](SendError::id), so
    /// that its receiver can detect a duplicate.
    Unknown,
}

impl SendError {
    /// The outcome of the send.
    pub fn kind(&self) -> SendErrorKind {
        self.kind
    }

    /// The id to send the message again with. Only a refused message can lack one.
    pub fn id(&self) -> Option<&MessageId> {
        self.id.as_ref()
    }

    pub(super) fn is_message_fault(&self) -> bool {
        self.kind == SendErrorKind::Refused && !self.is_access_denied
    }

    /// For a handler's send, a denied access is an outage, and must not park the handler's message.
    pub(super) fn into_handler_send_error(self) -> Self {
        if self.is_access_denied { Self { kind: SendErrorKind::Unavailable, ..self } } else { self }
    }

    pub(crate) fn refused(message_type: &str, cause: impl fmt::Display) -> Self {
        let text = format!("{message_type:?} was refused: {cause}");
        Self { kind: SendErrorKind::Refused, is_access_denied: false, id: None, text }
    }

    pub(crate) fn new(message: &Outgoing, cause: &TransportError) -> Self {
        let (id, route) = (message.envelope.id.clone(), &message.route);
        let message_type = message.envelope.message_type.as_deref().unwrap_or_default();
        let subject = format!("{message_type:?} for {route}");
        let (kind, text) = match cause.kind() {
            ErrorKind::Missing => (
                SendErrorKind::Refused,
                format!(
                    "{subject} was refused: {cause}; start the service that consumes it, or declare it \
                     as a `Peer`"
                ),
            ),
            ErrorKind::Refused => {
                (SendErrorKind::Refused, format!("{subject} was refused: {cause}"))
            }
            ErrorKind::Unavailable => {
                (SendErrorKind::Unavailable, format!("{subject} was not sent: {cause}"))
            }
            ErrorKind::Unknown => (
                SendErrorKind::Unknown,
                format!(
                    "{subject} may or may not have been sent: {cause}; send it again with the id {:?}",
                    id.as_ref().map_or("", MessageId::as_str)
                ),
            ),
        };
        Self { kind, is_access_denied: cause.is_access_denied(), id, text }
    }
}

/// A batch in which at least one message was not confirmed. The others were sent.
#[derive(Clone, Debug)]
pub struct BatchError {
    pub(super) outcomes: Vec<Result<MessageId, SendError>>,
}

impl BatchError {
    /// The outcome of each message, in the order of the batch.
    pub fn outcomes(&self) -> &[Result<MessageId, SendError>] {
        &self.outcomes
    }
}

impl fmt::Display for BatchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut errors = self.outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        write!(
            f,
            "{} of {} messages were not confirmed",
            errors.clone().count(),
            self.outcomes.len()
        )?;
        errors.next().map_or(Ok(()), |first| write!(f, "; the first: {first}"))
    }
}

impl std::error::Error for BatchError {}
