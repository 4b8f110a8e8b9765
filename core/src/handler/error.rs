use std::{error::Error, fmt, iter};

use crate::message::Reason;

const MAX_CHAIN_LENGTH: usize = 8;

type Source = Box<dyn Error + Send + Sync>;

/// Why a handler failed.
///
/// `?` converts any error to a transient one, to which the retry and redelivery policies apply. A
/// permanent one parks the message immediately. Its text is logged and stored with the parked message,
/// so it must contain no secret.
pub struct HandlerError {
    source: Source,
    /// The reason for parking the message, if this is its last attempt.
    pub(crate) reason: Reason,
}

impl HandlerError {
    /// A failure that a later attempt may not repeat.
    pub fn transient(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::new(Reason::Exhausted, error)
    }

    /// A failure that every attempt would repeat.
    pub fn permanent(error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::new(Reason::Permanent, error)
    }

    /// Whether it skips retry and redelivery.
    pub fn is_permanent(&self) -> bool {
        self.reason != Reason::Exhausted
    }

    /// The wrapped error, which middleware can downcast.
    pub fn get_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.source
    }

    pub(crate) fn new(reason: Reason, error: impl Into<Source>) -> Self {
        Self { source: error.into(), reason }
    }

    /// The text of the error and of its causes, outermost first. A chain can be cyclic, so its length
    /// is limited.
    pub(crate) fn chain(&self) -> Vec<String> {
        let first: &dyn Error = &*self.source;
        iter::successors(Some(first), |&error| error.source())
            .take(MAX_CHAIN_LENGTH)
            .map(ToString::to_string)
            .collect()
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        Self::transient(error)
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.chain().join(": "))
    }
}

impl fmt::Debug for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_permanent() { "Permanent" } else { "Transient" };
        f.debug_tuple(kind).field(&self.chain()).finish()
    }
}

/// Marks the error of a result as permanent: `card.parse().or_permanent()?`.
pub trait OrPermanent<T> {
    /// Converts the error to one that parks the message immediately.
    fn or_permanent(self) -> Result<T, HandlerError>;
}

impl<T, E: Into<HandlerError>> OrPermanent<T> for Result<T, E> {
    fn or_permanent(self) -> Result<T, HandlerError> {
        self.map_err(|error| HandlerError { reason: Reason::Permanent, ..error.into() })
    }
}
