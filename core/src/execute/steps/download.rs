//! Downloads the bodies of claim check references, for the messages that the inbox lets run.

use tokio::sync::SemaphorePermit;

use super::transaction::TransactionScope;
use crate::{
    execute::executor::Execution,
    execute::interrupt::{check_can_start, run_until_interrupted},
    execute::lazy_payload::PayloadError,
    execute::member::Member,
    execute::permits::acquire_permit,
    execute::result::{HandlerResult, Interruption},
};

/// Finishes each unfinished message whose body is not available. The caller holds no transaction permit.
pub(super) async fn run(execution: &Execution<'_>, members: &mut [Member<'_>]) {
    let mut outage = None;
    for member in members {
        let Some(payload) = member.input.payload.filter(|_| member.is_unfinished()) else {
            continue;
        };
        // Each further download would wait for its own timeout.
        if outage.is_some() {
            member.result.clone_from(&outage);
            continue;
        }
        // A transactional handler's inbox is read by opening a transaction, which must not stay open
        // during a download.
        if let Some(scope) =
            TransactionScope::new(execution).filter(|_| !payload.is_download_finished())
        {
            match acquire_transaction_permit(execution, std::slice::from_ref(member)).await {
                Ok(_permit) => scope.check_inbox(member).await,
                Err(interruption) => member.result = Some(interruption.into_result(0)),
            }
            if !member.is_unfinished() {
                continue;
            }
        }
        let error = execution.executor.resolve_payload(payload, member.input.envelope).await.err();
        member.result = error.map(|error| match error {
            PayloadError::Consumed => HandlerResult::Duplicate,
            PayloadError::Interrupted(cause) => {
                outage.insert(HandlerResult::Interrupted { attempts: 0, cause }).clone()
            }
            PayloadError::Invalid(reason, cause) => execution.build_rejection(reason, cause),
        });
    }
}

pub(super) async fn acquire_transaction_permit<'a>(
    execution: &Execution<'a>,
    members: &[Member<'_>],
) -> Result<Option<SemaphorePermit<'a>>, Interruption> {
    let wait = async {
        let permit = acquire_permit(execution.state.transaction_semaphore()).await;
        check_can_start(execution, members).map(|()| permit)
    };
    Box::pin(run_until_interrupted(execution, wait)).await
}
