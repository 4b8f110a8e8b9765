use crate::capability::Capability;

/// The error of a transport call. Its text names the resource, the cause and the fix, and never
/// contains a credential or a payload.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct TransportError {
    kind: ErrorKind,
    text: String,
    detail: Option<Detail>,
}

/// What a [`TransportError`] means for the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The endpoint or topic does not exist.
    Missing,
    /// The broker rejected the operation, and would reject a retry.
    Refused,
    /// The broker is unreachable, and the operation had no effect.
    Unavailable,
    /// The operation may or may not have taken effect.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detail {
    TooLarge,
    AccessDenied,
    Backpressure,
}

impl TransportError {
    /// An error of this kind.
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into(), detail: None }
    }

    /// An error of the kind [`ErrorKind::Missing`].
    pub fn missing(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::Missing, text)
    }

    /// An error of the kind [`ErrorKind::Refused`].
    pub fn refused(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, text)
    }

    /// A rejection of a message for its size. If the message is a copy, the bus moves its body to the
    /// claim check, or else has the transport [park](crate::transport::Settler::park) the original
    /// instead.
    pub fn too_large(text: impl Into<String>) -> Self {
        Self { detail: Some(Detail::TooLarge), ..Self::refused(text) }
    }

    /// A rejection of the account, and not of the message: a permission is missing, or the destination
    /// is disabled. Its kind is [`ErrorKind::Refused`]. A handler's send and an outbox row wait for an
    /// operator, and it does not count as a failed attempt.
    pub fn access_denied(text: impl Into<String>) -> Self {
        Self { detail: Some(Detail::AccessDenied), ..Self::refused(text) }
    }

    /// The result of a call that needs `capability`, on a transport without it. Its kind is
    /// [`ErrorKind::Refused`].
    pub fn unsupported(capability: Capability) -> Self {
        Self::refused(format!("this transport does not support {capability}"))
    }

    /// Whether it was made by [`access_denied`](Self::access_denied).
    pub fn is_access_denied(&self) -> bool {
        self.detail == Some(Detail::AccessDenied)
    }

    /// An error of the kind [`ErrorKind::Unavailable`].
    pub fn unavailable(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, text)
    }

    /// An error of the kind [`ErrorKind::Unknown`].
    pub fn unknown(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unknown, text)
    }

    /// A rejection of a message because a queue is full. Its kind is [`ErrorKind::Unknown`], since the
    /// other subscribers of a topic may have stored it. The bus backs off from that destination.
    pub fn backpressure(text: impl Into<String>) -> Self {
        Self { detail: Some(Detail::Backpressure), ..Self::unknown(text) }
    }

    /// Whether it was made by [`backpressure`](Self::backpressure).
    pub fn is_backpressure(&self) -> bool {
        self.detail == Some(Detail::Backpressure)
    }

    /// The kind of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether it was made by [`too_large`](Self::too_large).
    pub fn is_too_large(&self) -> bool {
        self.detail == Some(Detail::TooLarge)
    }

    /// Whether a retry of the same call may succeed.
    pub fn is_outage(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Unknown)
    }
}
