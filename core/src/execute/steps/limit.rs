//! Waits for the backoff and the permits of one attempt, and holds the permits while it runs.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;

use super::{download, record};
use crate::{
    execute::executor::Execution,
    execute::interrupt::{check_can_start, run_until_interrupted},
    execute::member::{Member, has_unfinished},
    execute::permits::Permits,
    execute::result::{AttemptResult, Interruption},
};

pub(super) async fn run(
    execution: &Execution<'_>,
    members: &mut [Member<'_>],
    attempt_number: u32,
    backoff: Duration,
) -> AttemptResult {
    let mut permits = Permits::default();
    if attempt_number > 1 || needs_permits(execution) {
        match wait_for_permits(execution, members, backoff).await {
            Ok(acquired) => permits = acquired,
            Err(interruption) => return AttemptResult::Interrupted(interruption),
        }
    }
    if attempt_number == 1 && members.iter().any(|member| member.input.payload.is_some()) {
        // Every endpoint on the store shares that permit, and a download may take long.
        let had_transaction_permit = permits.transaction.take().is_some();
        Box::pin(download::run(execution, members)).await;
        if !has_unfinished(members) {
            return AttemptResult::Skipped;
        }
        if had_transaction_permit {
            match download::acquire_transaction_permit(execution, members).await {
                Ok(permit) => permits.transaction = permit,
                Err(interruption) => return AttemptResult::Interrupted(interruption),
            }
        }
    }
    let result = record::run(execution, members, attempt_number).await;
    drop(permits);
    result
}

fn needs_permits(execution: &Execution<'_>) -> bool {
    execution.state.transactions.is_some()
        || execution.executor.attempt_semaphore.is_some()
        || !execution.state.limits.is_unlimited()
}

async fn wait_for_permits<'a>(
    execution: &Execution<'a>,
    members: &[Member<'_>],
    backoff: Duration,
) -> Result<Permits<'a>, Interruption> {
    if backoff.is_zero()
        && let Some(result) = acquire_permits(execution, members).now_or_never()
    {
        return result;
    }
    let wait = async {
        if !backoff.is_zero() {
            sleep(backoff).await;
        }
        acquire_permits(execution, members).await
    };
    // Boxed, because it is large, and the future of every delivery would otherwise contain it.
    Box::pin(run_until_interrupted(execution, wait)).await
}

async fn acquire_permits<'a>(
    execution: &Execution<'a>,
    members: &[Member<'_>],
) -> Result<Permits<'a>, Interruption> {
    let (state, is_dispatch) = (execution.state, execution.source.is_dispatch());
    check_can_start(execution, members)?;
    // A dispatch from inside a handler must not wait for the permit that its caller holds.
    let endpoint_semaphore = execution.executor.attempt_semaphore.as_ref().filter(|_| !is_dispatch);
    let permits =
        state.limits.acquire(endpoint_semaphore, state.transaction_semaphore(), is_dispatch).await;
    check_can_start(execution, members).map(|()| permits)
}
