//! Redacts an attempt's error, and reports the attempt to the metrics and the observer.

use super::transaction;
use crate::{
    execute::errors::redact_errors,
    execute::executor::Execution,
    execute::member::{Member, list_unfinished},
    execute::result::AttemptResult,
    handler::HandlerInfo,
    observe::AttemptEvent,
};

pub(super) async fn run(
    execution: &Execution<'_>,
    members: &mut [Member<'_>],
    attempt_number: u32,
) -> AttemptResult {
    let telemetry = &*execution.executor.producer.telemetry;
    let started_at = telemetry.metrics.start_timer();
    let mut result = transaction::run(execution, members, attempt_number).await;
    if let Some(started_at) = started_at.filter(|_| !matches!(result, AttemptResult::Skipped)) {
        let metrics = &execution.state.metrics;
        metrics.duration.record(started_at.elapsed());
        metrics.retried.increment((attempt_number > 1).into());
        metrics.failed.increment(matches!(result, AttemptResult::Failed(_)).into());
    }
    let errors = match &mut result {
        AttemptResult::Succeeded(_) => None,
        AttemptResult::Failed(error) => {
            redact_errors(execution, list_unfinished(members), &mut error.errors);
            Some(&*error.errors)
        }
        AttemptResult::Interrupted(_) | AttemptResult::Skipped => return result,
    };
    if let Some(observer) = &telemetry.observer {
        let HandlerInfo { endpoint, name: handler, message_type, .. } = &*execution.state.info;
        for envelope in list_unfinished(members).map(Member::resolved_envelope) {
            observer.on_attempt(&AttemptEvent {
                endpoint,
                handler,
                message_type,
                envelope,
                errors,
            });
        }
    }
    result
}
