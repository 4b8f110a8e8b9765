//! Calls the application's code: the codec, the middleware and the handler.

use std::{
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
};

use futures_util::FutureExt;
use humantime::format_duration;

use crate::{
    execute::executor::Execution,
    execute::member::{Member, list_unfinished},
    execute::result::{AttemptError, AttemptResult, Interruption},
    handler::{Attempt, AttemptTransaction, HandlerError},
    message::Reason,
    runtime::{extract_panic_message, with_lazy_timeout},
};

pub(super) async fn run(
    execution: &Execution<'_>,
    members: &[Member<'_>],
    attempt_number: u32,
    transaction: Option<&Arc<dyn AttemptTransaction>>,
) -> AttemptResult {
    let attempt = match create_attempt(execution, members, attempt_number, transaction) {
        Ok(attempt) => attempt,
        Err(error) => return AttemptResult::Failed(error.into()),
    };
    let result = AssertUnwindSafe(pin!(call_handler(execution, &attempt))).catch_unwind().await;
    let effects = attempt.finish();
    match result {
        Ok(Some(Ok(()))) => AttemptResult::Succeeded(effects),
        Ok(Some(Err(error))) => AttemptResult::Failed(error),
        Ok(None) => AttemptResult::Interrupted(Interruption::Shutdown),
        Err(panic) => {
            let cause = format!("the handler panicked: {}", extract_panic_message(&*panic));
            AttemptResult::Failed(HandlerError::transient(cause).into())
        }
    }
}

/// Every kind of [`Handler`](crate::Handler) takes one message, so its set must have exactly one.
fn create_attempt(
    execution: &Execution<'_>,
    members: &[Member<'_>],
    attempt_number: u32,
    transaction: Option<&Arc<dyn AttemptTransaction>>,
) -> Result<Arc<Attempt>, HandlerError> {
    let mut unfinished = list_unfinished(members);
    let (Some(member), None) = (unfinished.next(), unfinished.next()) else {
        return Err(HandlerError::permanent(
            "the handler takes one message, and was given several",
        ));
    };
    let (info, envelope) =
        (Arc::clone(&execution.state.info), Arc::clone(member.resolved_envelope()));
    Ok(Attempt::new(info, envelope, attempt_number, member.input.redelivery_count, transaction))
}

/// Returns `None` if the shutdown cannot wait for the handler any longer.
async fn call_handler(
    execution: &Execution<'_>,
    attempt: &Arc<Attempt>,
) -> Option<Result<(), AttemptError>> {
    let handler = execution.handler;
    let fail_undecodable = |cause: &dyn Display| {
        let cause = format!("the body is not a valid {:?}: {cause}", handler.message_type.name);
        Some(Err(HandlerError::new(Reason::Undecodable, cause).into()))
    };
    let invocation =
        match catch_unwind(AssertUnwindSafe(|| (handler.create_invocation)(Arc::clone(attempt)))) {
            Ok(Ok(invocation)) => invocation,
            Ok(Err(error)) => return fail_undecodable(&error),
            Err(_) => return fail_undecodable(&"decoding it panicked"),
        };
    let timeout = handler.policy.timeout;
    let invocation = pin!(with_lazy_timeout(timeout, invocation));
    let result = tokio::select! {
        biased;
        result = invocation => result,
        () = async { execution.executor.shutdown.aborting.cancelled().await } => return None,
    };
    let fail_timeout =
        || Err(format!("the handler timed out after {}", format_duration(timeout)).into());
    Some(result.unwrap_or_else(fail_timeout).map_err(AttemptError::from))
}
