//! Settles a delivery on a transport that is not durable, where its outbox row is the durable copy.
//! Nothing is copied or parked: the row is told which handlers are still pending.

use super::{decision::Settlement, fault::publish_fault, settler::SettlementService};
use crate::{
    message::{Failure, Reason, summarize_failures},
    transport::{Delivery, EndpointOutcome, PermanentFailure, QueueKind, Receipt},
};

pub(super) async fn settle_with_receipt(
    settler: &SettlementService,
    delivery: Delivery,
    receipt: &Receipt,
    settlement: Settlement,
) {
    let outcome = match settlement {
        Settlement::Complete => EndpointOutcome::default(),
        Settlement::Ignore => {
            settler.producer.telemetry.counters.ignored.increment();
            EndpointOutcome::default()
        }
        Settlement::Release => return settler.release(delivery, QueueKind::Input).await,
        Settlement::NotYetDue(wait) => EndpointOutcome { wait, ..EndpointOutcome::not_handled() },
        // A row has no count of deferrals, so they use its attempts.
        Settlement::Defer { delay: wait, .. } => {
            let error = Some(
                "this version lacks the message's type, or one of its pending handlers".into(),
            );
            EndpointOutcome { error, wait, ..EndpointOutcome::not_handled() }
        }
        Settlement::Reject(_, _, error) => {
            let permanent_failure = Some(PermanentFailure { handlers: Vec::new(), error });
            EndpointOutcome { permanent_failure, ..EndpointOutcome::default() }
        }
        Settlement::Failed { redelivery, parked } => {
            let (mut unfinished, mut transient) =
                redelivery.map(|plan| (plan.handlers, plan.failures)).unwrap_or_default();
            let (exhausted, mut faults): (Vec<_>, Vec<_>) =
                parked.into_iter().partition(|failure| failure.reason == Reason::Exhausted);
            unfinished.extend(list_handlers(&exhausted));
            transient.extend(exhausted);
            let outcome = EndpointOutcome {
                unfinished: (!unfinished.is_empty()).then_some(unfinished),
                error: summarize_if_any(&transient),
                permanent_failure: summarize_if_any(&faults)
                    .map(|error| PermanentFailure { handlers: list_handlers(&faults), error }),
                ..EndpointOutcome::default()
            };
            if receipt.is_last_attempt() {
                faults.extend(transient);
            }
            // The fault precedes the outcome, so a crash between them repeats it and does not lose it.
            if !faults.is_empty() {
                publish_fault(&settler.producer, &settler.config, delivery.envelope(), faults)
                    .await;
            }
            outcome
        }
    };
    receipt.report_outcome(outcome);
    // The row holds the body, and uploads it again each time that it is sent.
    settler.complete_and_release_blob(delivery, true);
}

fn list_handlers(failures: &[Failure]) -> Vec<String> {
    failures.iter().map(|failure| failure.handler.clone()).collect()
}

fn summarize_if_any(failures: &[Failure]) -> Option<String> {
    (!failures.is_empty()).then(|| summarize_failures(failures))
}
