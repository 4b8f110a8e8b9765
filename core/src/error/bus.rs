//! Errors of starting and operating a bus.

use super::{store::StoreError, transport::TransportError};
use crate::{
    capability::{Capabilities, Capability},
    message::InvalidName,
};

/// Why a bus did not start or stop cleanly, or an operation on parked messages did not finish.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL, the builder or an argument is invalid. A retry cannot succeed.
    #[error("{0}")]
    Config(String),

    /// The configuration needs a capability that the transport does not support.
    #[error(
        "{needed_by} needs {capability}, which the {transport} transport does not support; \
         change the configuration, or use a transport that supports it"
    )]
    Unsupported {
        /// The unsupported capability.
        capability: Capability,
        /// The transport's name.
        transport: String,
        /// The part of the configuration that needs it.
        needed_by: String,
    },

    /// A shutdown had to cancel handlers that were still running.
    #[error(
        "the bus stopped with work unfinished, whose messages return to the broker; to let it finish, \
         increase `drain_timeout`"
    )]
    DrainTimeout,

    /// The bus stopped because one of its internal tasks panicked. A handler's panic is only a failed
    /// attempt.
    #[error(
        "the bus stopped because one of its tasks panicked, and unfinished messages return to the \
         broker; restart the bus, and report the panic"
    )]
    Panicked,

    /// The broker was unreachable, or rejected the operation.
    #[error(transparent)]
    Transport(#[from] TransportError),

    /// The store of the inbox or the outbox was unreachable, or rejected the operation.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Error {
    /// Whether the broker or a store was temporarily unavailable, so that a retry may succeed.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Transport(error) => error.is_outage(),
            Self::Store(error) => error.is_outage(),
            _ => false,
        }
    }
}

/// A `main` that returns the error prints this, so it is the same as `Display`.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl From<InvalidName> for Error {
    fn from(error: InvalidName) -> Self {
        Self::Config(error.to_string())
    }
}

impl Capabilities {
    /// Fails with [`Error::Unsupported`] unless the transport has `capability`.
    pub(crate) fn require(&self, capability: Capability, needed_by: &str) -> Result<(), Error> {
        if self.has(capability) {
            return Ok(());
        }
        let (transport, needed_by) = (self.transport.clone(), needed_by.to_owned());
        Err(Error::Unsupported { capability, transport, needed_by })
    }
}
