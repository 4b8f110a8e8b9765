//! The error type of every command, and the process exit codes.

use std::fmt::Display;

use surebus::{Error, SendError, SendErrorKind, transport::ErrorKind};

pub(crate) type CliResult<T = ()> = Result<T, CliError>;

/// The process exit code. Scripts depend on these values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    /// The reader closed standard output, as `head` does. This is not an error.
    OutputClosed = 0,
    Refused = 1,
    Usage = 2,
    NotFound = 3,
    Unavailable = 4,
    Interrupted = 130,
}

pub(crate) struct CliError {
    pub(crate) exit: Exit,
    pub(crate) message: String,
}

impl Exit {
    pub(crate) fn with_message(self, message: impl Display) -> CliError {
        CliError { exit: self, message: message.to_string() }
    }
}

pub(crate) fn no_match_error() -> CliError {
    Exit::NotFound.with_message("no message matches the filters; run `list` to see the messages")
}

/// Requires a filter or `--all`, so that an omitted filter never selects every message.
pub(crate) fn require_selection(has_selection: bool) -> CliResult {
    if has_selection {
        Ok(())
    } else {
        Err(Exit::Usage.with_message("pass a filter such as --id, or --all"))
    }
}

impl From<Error> for CliError {
    fn from(error: Error) -> Self {
        match &error {
            _ if error.is_outage() => Exit::Unavailable,
            Error::Transport(cause) if cause.kind() == ErrorKind::Missing => Exit::NotFound,
            Error::Config(_) => Exit::Usage,
            _ => Exit::Refused,
        }
        .with_message(error)
    }
}

impl From<&SendError> for CliError {
    fn from(error: &SendError) -> Self {
        match error.kind() {
            SendErrorKind::Refused => Exit::Refused,
            SendErrorKind::Unavailable | SendErrorKind::Unknown => Exit::Unavailable,
        }
        .with_message(error)
    }
}
