//! Redacts errors, and turns those of handlers and stores into results.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use super::{
    executor::{EndpointInbox, Execution},
    member::{Member, finish_remaining},
    result::{AttemptError, HandlerResult},
};
use crate::{
    error::StoreError,
    message::{Failure, Reason, truncate_text},
};

/// The length to which each error in a chain is truncated.
pub(super) const MAX_ERROR_BYTES: usize = 2048;

/// The minimum delay for a busy inbox key, and the polling interval where the message cannot be delayed.
pub(super) const MIN_BUSY_DELAY: Duration = Duration::from_millis(200);

/// Removes the `not_logged` values of `members` from `errors`, and only then truncates them.
pub(super) fn redact_errors<'m, 'e: 'm>(
    execution: &Execution<'_>,
    members: impl IntoIterator<Item = &'m Member<'e>>,
    errors: &mut [String],
) {
    if let Some(redact) = execution.handler.message_type.redact {
        for envelope in members.into_iter().map(Member::resolved_envelope) {
            if let Ok(Some((_, secrets))) = catch_unwind(AssertUnwindSafe(|| redact(envelope))) {
                secrets.redact(errors);
            }
        }
    }
    errors.iter_mut().for_each(|text| *text = truncate_text(text, MAX_ERROR_BYTES).into());
}

/// Fails every unfinished message with `error`, after `attempts` attempts in this delivery.
pub(super) fn fail_remaining(
    execution: &Execution<'_>,
    members: &mut [Member<'_>],
    error: &AttemptError,
    attempts: u32,
) {
    let handler = execution.handler;
    let invocation_count = attempts - u32::from(error.reason == Reason::Undecodable);
    finish_remaining(members, |member| {
        let earlier_attempts =
            member.input.redelivery_count.saturating_mul(handler.policy.retry.max_attempts);
        HandlerResult::Failed(Failure {
            handler: handler.name.clone(),
            reason: error.reason,
            attempts: earlier_attempts.saturating_add(invocation_count),
            errors: error.errors.clone(),
        })
    });
}

/// Handles an error of the inbox's store that is not the fault of `member`, by pausing the endpoint.
pub(super) fn handle_store_outage(
    execution: &Execution<'_>,
    inbox: &EndpointInbox,
    members: &[Member<'_>],
    member: &Member<'_>,
    error: &StoreError,
) -> HandlerResult {
    // A store's error can quote any of the `members` that shared the call.
    let mut errors = [error.to_string()];
    redact_errors(execution, members, &mut errors);
    let [text] = errors;
    if error.is_conflict() && inbox.conflict_exemptions.try_acquire(&member.id()) {
        tracing::debug!(message_id = ?member.id(), error = ?text, "transaction conflict; retrying");
        return HandlerResult::Busy(MIN_BUSY_DELAY);
    }
    let cause = format!("the inbox cannot be used: {text}");
    if !execution.source.is_dispatch() {
        execution.executor.flow.pause_for_store_outage(cause.clone());
    }
    HandlerResult::Interrupted { attempts: 0, cause }
}
