//! Repeats attempts according to the handler's retry policy, until every message has its result.

use std::time::Duration;

use super::{flush, limit};
use crate::{
    execute::errors::{MAX_ERROR_BYTES, fail_remaining},
    execute::executor::Execution,
    execute::interrupt::find_interruption,
    execute::member::{Member, finish_remaining, list_unfinished},
    execute::result::{AttemptError, AttemptResult, HandlerResult, Interruption},
    flow::TripSource,
    message::{Reason, truncate_text},
    policy::Ordered,
};

pub(in crate::execute) async fn run(execution: &Execution<'_>, members: &mut [Member<'_>]) {
    let (retry, reporter) = (&execution.handler.policy.retry, &*execution.executor.reporter);
    let (mut failed_attempts, mut backoff, mut held_keys) = (0u32, Duration::ZERO, Vec::new());
    let interruption = loop {
        let attempt_number = failed_attempts.saturating_add(1);
        let error = match limit::run(execution, members, attempt_number, backoff).await {
            AttemptResult::Succeeded(effects) => {
                execution.state.consecutive_failures.reset();
                if effects.is_empty() {
                    return finish_remaining(members, |_| HandlerResult::Done);
                }
                return Box::pin(flush::run(execution, members, effects, attempt_number)).await;
            }
            AttemptResult::Failed(error) => error,
            AttemptResult::Interrupted(interruption) => break interruption,
            AttemptResult::Skipped => return,
        };
        let is_transient = error.reason == Reason::Exhausted;
        if let Some(interruption) = find_interruption(execution, is_transient) {
            break interruption;
        }
        if !is_transient {
            return fail_remaining(execution, members, &error, attempt_number);
        }
        if !execution.source.is_dispatch() {
            record_breaker_failure(execution, &error);
            // Once the endpoint has tripped, only the failure of a probe is attributed to its message.
            if !execution.source.is_probe && execution.executor.flow.is_tripped() {
                break Interruption::Pause;
            }
        }
        backoff = match retry.next_delay(attempt_number) {
            Some(delay) => delay,
            None if holds_keys(execution) => {
                if held_keys.is_empty() {
                    let report = |member: &Member<'_>| {
                        reporter.report_held_key(member.input.envelope, &error.errors)
                    };
                    held_keys.extend(list_unfinished(members).map(report));
                }
                retry.max_wait()
            }
            None => return fail_remaining(execution, members, &error, attempt_number),
        };
        failed_attempts = attempt_number;
        log_retry(execution, members, failed_attempts, &error);
    };
    finish_remaining(members, |_| interruption.into_result(failed_attempts));
}

/// Counts a transient failure, and trips the endpoint if that opens the handler's circuit breaker.
fn record_breaker_failure(execution: &Execution<'_>, error: &AttemptError) {
    if let Some(breaker) = execution.handler.policy.circuit_breaker
        && execution.state.consecutive_failures.increment() >= breaker.failures
    {
        let (name, last_error) = (&execution.handler.name, error.errors.join(": "));
        let last_error = truncate_text(&last_error, MAX_ERROR_BYTES);
        let cause = format!("the circuit breaker of `{name}` opened, on: {last_error}");
        execution.executor.flow.trip(TripSource::CircuitBreaker, cause, breaker.cool_down);
    }
}

/// Whether the attempts continue without limit. A probe must end, so that the next cool-down can begin.
fn holds_keys(execution: &Execution<'_>) -> bool {
    execution.executor.config.ordered == Some(Ordered::HoldKey)
        && !execution.source.is_dispatch()
        && !execution.source.is_probe
}

fn log_retry(
    execution: &Execution<'_>,
    members: &[Member<'_>],
    attempts: u32,
    error: &AttemptError,
) {
    let (endpoint, handler) = (execution.executor.config.name(), &execution.handler.name);
    for message_id in list_unfinished(members).map(|member| &member.input.envelope.id) {
        tracing::debug!(%endpoint, handler, ?message_id, attempts, error = ?error.errors, "retrying");
    }
}
