//! The entry points of execution.

use futures_util::future::join_all;

use super::{
    executor::{Execution, Executor},
    member::{Input, Member, Source},
    result::HandlerResult,
    steps,
};
use crate::handler::ErasedHandler;

/// Runs one handler for `members`, and gives each of them a result.
///
/// The messages must have distinct ids. On an ordered endpoint they must also have distinct keys, since a
/// step can pass one message on while an earlier one is busy. An attempt fails for the whole set, so it is
/// for the caller to find the message at fault, by executing smaller sets.
pub(crate) async fn execute_handler(
    executor: &Executor,
    handler_index: usize,
    source: Source,
    is_only_handler: bool,
    members: &mut [Member<'_>],
) {
    let (handler, state) =
        (&executor.config.handlers[handler_index], &executor.handlers[handler_index]);
    let execution = Execution { executor, handler, state, source, is_only_handler };
    match &executor.inbox {
        Some(inbox) => Box::pin(steps::deduplicate::run(&execution, inbox, members)).await,
        None => steps::retry::run(&execution, members).await,
    }
    let is_done = |member: &&Member<'_>| matches!(member.result, Some(HandlerResult::Done));
    state.metrics.handled.increment(members.iter().filter(is_done).count() as u64);
}

/// Runs the handlers at `handler_indices` concurrently for one message, each with its own retries, and
/// then passes their results to `record_result` in order.
pub(crate) async fn execute_siblings<'a>(
    executor: &'a Executor,
    handler_indices: &[usize],
    source: Source,
    input: Input<'_>,
    mut record_result: impl FnMut(&'a ErasedHandler, HandlerResult),
) {
    let handlers = &executor.config.handlers;
    if let [index] = *handler_indices {
        let mut members = [Member::new(input)];
        execute_handler(executor, index, source, true, &mut members).await;
        let [member] = members;
        return record_result(&handlers[index], member.into_result());
    }
    let mut members: Vec<_> = handler_indices.iter().map(|_| Member::new(input)).collect();
    let executions: Vec<_> = (handler_indices.iter().zip(members.chunks_mut(1)))
        .map(|(&index, members)| execute_handler(executor, index, source, false, members))
        .collect();
    join_all(executions).await;
    for (&index, member) in handler_indices.iter().zip(members) {
        record_result(&handlers[index], member.into_result());
    }
}
