//! The results of an attempt, and of a handler for one message.

use std::time::Duration;

use crate::{
    handler::{Effects, HandlerError},
    message::{Failure, Reason},
};

/// How one handler ended for one message.
#[derive(Clone, Debug)]
pub(crate) enum HandlerResult {
    /// The handler succeeded, and its sends are confirmed.
    Done,
    /// The inbox has the message as done, so the handler did not run.
    Duplicate,
    /// The inbox has the handler as running elsewhere, for up to this long.
    Busy(Duration),
    /// The handler failed, and has no retry left.
    Failed(Failure),
    /// A shutdown, a pause or an outage stopped the handler. That is not the message's fault.
    Interrupted { attempts: u32, cause: String },
}

/// Why a handler was not started, or not started again. None of these is the message's fault.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Interruption {
    #[error("the bus shut down before the handler finished")]
    Shutdown,
    #[error("the endpoint paused before the handler finished")]
    Pause,
    #[error("the handler would have had to wait longer than the broker allows")]
    HoldLimit,
    #[error("the broker took the message back")]
    DeliveryLost,
    #[error("the request expired")]
    RequestExpired,
}

/// How one attempt ended, for all the messages that are unfinished.
pub(super) enum AttemptResult {
    Succeeded(Effects),
    Failed(AttemptError),
    Interrupted(Interruption),
    /// A step has given every message its result, so the attempt does not count.
    Skipped,
}

/// A handler's error as text, so that none of the application's code runs outside an attempt.
#[derive(Debug)]
pub(super) struct AttemptError {
    pub(super) reason: Reason,
    /// The error, followed by its causes.
    pub(super) errors: Vec<String>,
}

impl Interruption {
    /// `attempts` is the number of attempts that ended before the interruption.
    pub(super) fn into_result(self, attempts: u32) -> HandlerResult {
        HandlerResult::Interrupted { attempts, cause: self.to_string() }
    }
}

impl From<HandlerError> for AttemptError {
    fn from(error: HandlerError) -> Self {
        Self { reason: error.reason, errors: error.chain() }
    }
}
