//! What ends the waits of an execution early.

use std::time::Duration;

use tokio::time::sleep;

use super::{
    executor::{Execution, Executor},
    member::{Input, Member, list_unfinished},
    result::Interruption,
};
use crate::runtime::sleep_until_optional;

/// Fails if no further attempt may start.
pub(super) fn check_can_start(
    execution: &Execution<'_>,
    members: &[Member<'_>],
) -> Result<(), Interruption> {
    if execution.source.is_dispatch() {
        return Ok(());
    }
    if execution.executor.flow.blocks_attempt(execution.source.is_probe) {
        return Err(Interruption::Pause);
    }
    for Input { delivery, envelope, .. } in list_unfinished(members).map(|member| member.input) {
        if delivery.is_some_and(|delivery| !delivery.is_held()) {
            return Err(Interruption::DeliveryLost);
        }
        if envelope.has_expired() {
            return Err(Interruption::RequestExpired);
        }
    }
    Ok(())
}

/// Runs `wait` until a shutdown, a pause, a suspect or the broker's hold limit interrupts it.
pub(super) async fn run_until_interrupted<T>(
    execution: &Execution<'_>,
    wait: impl Future<Output = Result<T, Interruption>>,
) -> Result<T, Interruption> {
    let (Executor { config, flow, isolation, shutdown, .. }, source) =
        (execution.executor, execution.source);
    let latest_start_time = (config.max_hold_duration).map(|duration| {
        source.received_at + duration.saturating_sub(execution.handler.policy.timeout)
    });
    // A dispatch cannot be released, and its caller may be a handler that is draining.
    let shutdown_token = if source.is_dispatch() { &shutdown.aborting } else { &shutdown.draining };
    tokio::select! {
        biased;
        result = wait => result,
        () = async { shutdown_token.cancelled().await } => Err(Interruption::Shutdown),
        () = flow.wait_until_blocked(source.is_probe), if !source.is_dispatch() => Err(Interruption::Pause),
        () = isolation.wait_until_exclusive_requested(), if source.is_input_queue() => Err(Interruption::Pause),
        () = sleep_until_optional(latest_start_time) => Err(Interruption::HoldLimit),
    }
}

/// Waits for `delay`, without holding any of the handler's permits.
pub(super) async fn wait_for_delay(
    execution: &Execution<'_>,
    members: &[Member<'_>],
    delay: Duration,
) -> Result<(), Interruption> {
    let wait = async {
        sleep(delay).await;
        check_can_start(execution, members)
    };
    Box::pin(run_until_interrupted(execution, wait)).await
}

/// Returns why a failed attempt does not count, if the bus itself may have caused the failure.
///
/// A shutdown or a suspect stops the endpoints that a handler may have sent a request to. The end of
/// `drain_timeout` fails the handler's dispatches, which it may report as a permanent failure.
pub(super) fn find_interruption(
    execution: &Execution<'_>,
    is_transient: bool,
) -> Option<Interruption> {
    let (Executor { isolation, shutdown, .. }, source) = (execution.executor, execution.source);
    if !is_transient {
        return shutdown.aborting.is_cancelled().then_some(Interruption::Shutdown);
    }
    if !source.is_dispatch() && shutdown.draining.is_cancelled() {
        return Some(Interruption::Shutdown);
    }
    (source.is_input_queue() && isolation.is_exclusive_requested()).then_some(Interruption::Pause)
}
