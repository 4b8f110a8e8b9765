//! The classes of database errors. Each dialect maps its own error codes to them.

/// The cause of a database error, which decides how the store reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    /// The connection has failed, and is closed.
    Connection,
    /// The statement was cancelled or exceeded a limit, because of the host or of its own cost.
    Interrupted,
    /// A temporary fault of the host, or a lock that another transaction holds.
    Host,
    /// The session's state is invalid. The pool's other connections probably have the same state,
    /// so all are closed.
    Session,
    /// The database was opened read-only. All connections are closed, in case that has been fixed.
    ReadOnly,
    /// A deadlock or a serialization failure.
    Conflict,
    /// No statement can succeed until an operator acts.
    Configuration,
    /// The statement is invalid or forbidden, regardless of its parameters.
    Statement,
    /// The statement's data was refused.
    Data,
}

impl ErrorClass {
    /// Whether the other connections of the pool probably have the same fault.
    pub(crate) fn affects_pool(self) -> bool {
        matches!(self, Self::Session | Self::ReadOnly)
    }
}
