//! Runs the handler only for the messages that the inbox has neither as done nor as busy.
//!
//! A transactional handler learns that when it opens its transaction. Any other holds a lease on each
//! message while it runs, and records the message as done afterwards.

use std::{convert::Infallible, slice, time::Duration};

use futures_util::future::join_all;

use super::retry;
use crate::{
    capability::Capability,
    execute::errors::{MIN_BUSY_DELAY, handle_store_outage},
    execute::executor::{EndpointInbox, Execution},
    execute::interrupt::wait_for_delay,
    execute::member::{Member, finish_remaining, has_unfinished},
    execute::result::HandlerResult,
    inbox::LeaseGuard,
    message::Reason,
    request::{build_unavailable_reply, send_reply},
    store::{LeaseOutcome, validate_key},
};

/// The maximum delay of a request whose key is busy. A whole lease would outlast its deadline.
const MAX_BUSY_REQUEST_DELAY: Duration = Duration::from_secs(1);

pub(in crate::execute) async fn run(
    execution: &Execution<'_>,
    inbox: &EndpointInbox,
    members: &mut [Member<'_>],
) {
    for member in members.iter_mut() {
        if let Err(cause) = validate_key("id", member.id().as_str()) {
            member.result = Some(execution.build_rejection(Reason::Undecodable, cause));
        }
    }
    loop {
        let indices: Vec<_> =
            (0..members.len()).filter(|&index| members[index].is_unfinished()).collect();
        if indices.is_empty() {
            return;
        }
        if execution.state.transactions.is_some() {
            retry::run(execution, members).await;
        } else {
            run_with_leases(execution, inbox, members, &indices).await;
        }
        for index in indices {
            let member = &mut members[index];
            if execution.is_request(member) {
                answer_repeated_request(execution, inbox, member).await;
            }
            if matches!(member.result, Some(HandlerResult::Busy(_)))
                && !can_defer(execution, member)
            {
                member.result = None;
            }
        }
        if has_unfinished(members)
            && let Err(interruption) = wait_for_delay(execution, members, MIN_BUSY_DELAY).await
        {
            finish_remaining(members, |_| interruption.into_result(0));
        }
    }
}

/// `indices` are those of the unfinished messages.
async fn run_with_leases(
    execution: &Execution<'_>,
    inbox: &EndpointInbox,
    members: &mut [Member<'_>],
    indices: &[usize],
) {
    let leases = acquire_leases(execution, inbox, members, indices).await;
    if leases.is_empty() {
        return;
    }
    let renew_leases = async {
        let renewals: Vec<_> =
            leases.iter().map(|(_, lease)| inbox.client.run_renewal_loop(lease)).collect();
        join_all(renewals).await;
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        biased;
        () = retry::run(execution, members) => {}
        never = renew_leases => match never {},
    }
    let endings: Vec<_> = leases
        .iter()
        .map(|(index, lease)| end_lease(execution, inbox, &members[*index], lease))
        .collect();
    join_all(endings).await;
}

/// Returns the leases that were acquired, each with its message's index. Finishes the other messages.
async fn acquire_leases<'a>(
    execution: &Execution<'_>,
    inbox: &'a EndpointInbox,
    members: &mut [Member<'_>],
    indices: &[usize],
) -> Vec<(usize, LeaseGuard<'a>)> {
    let register = |&index: &usize| {
        (index, inbox.client.register_leases(execution.list_inbox_keys([&members[index]])))
    };
    let mut leases: Vec<_> = indices.iter().map(register).collect();
    let requests: Vec<_> =
        leases.iter().map(|(_, lease)| inbox.client.acquire_leases(lease)).collect();
    for (&index, outcome) in indices.iter().zip(join_all(requests).await) {
        members[index].result = match outcome {
            Ok(LeaseOutcome::Acquired) => None,
            Ok(LeaseOutcome::Busy(delay)) => Some(HandlerResult::Busy(delay.max(MIN_BUSY_DELAY))),
            Ok(LeaseOutcome::Done) => Some(HandlerResult::Duplicate),
            Err(error) => {
                Some(handle_store_outage(execution, inbox, members, &members[index], &error))
            }
        };
    }
    leases.retain(|(index, _)| members[*index].is_unfinished());
    leases
}

/// Records `member` as done, or else releases its lease.
async fn end_lease(
    execution: &Execution<'_>,
    inbox: &EndpointInbox,
    member: &Member<'_>,
    lease: &LeaseGuard<'_>,
) {
    if !matches!(member.result, Some(HandlerResult::Done)) {
        return inbox.client.release_leases(lease).await;
    }
    // The work is done, with or without its record. Releasing the delivery would only repeat it.
    let record = inbox.client.mark_done(lease, member.stored_response.as_ref());
    if let Some(Err(error)) = execution.executor.shutdown.aborting.run_until_cancelled(record).await
    {
        tracing::warn!(message_id = ?member.id(), error = ?error.to_string(), "handled, but not recorded in the inbox");
        handle_store_outage(execution, inbox, slice::from_ref(member), member, &error);
    }
}

/// Replies to a duplicate with the stored response, or with the cause of its absence. Shortens the delay
/// of a busy request.
async fn answer_repeated_request(
    execution: &Execution<'_>,
    inbox: &EndpointInbox,
    member: &mut Member<'_>,
) {
    match &mut member.result {
        Some(HandlerResult::Busy(delay)) => return *delay = MAX_BUSY_REQUEST_DELAY.min(*delay),
        Some(HandlerResult::Duplicate) => {}
        _ => return,
    }
    match inbox.client.fetch_response(&execution.list_inbox_keys([&*member])).await {
        Ok(response) => {
            let (executor, reply) =
                (execution.executor, response.unwrap_or_else(build_unavailable_reply));
            let (endpoint, request) = (executor.config.name(), member.input.envelope);
            Box::pin(send_reply(&executor.producer, endpoint, request, Ok(reply))).await;
        }
        Err(error) => {
            member.result =
                Some(handle_store_outage(execution, inbox, slice::from_ref(member), member, &error))
        }
    }
}

/// Whether a delayed copy may replace the delivery. A suspect is not copied, since that would reset its
/// delivery count.
fn can_defer(execution: &Execution<'_>, member: &Member<'_>) -> bool {
    !execution.executor.config.spec.ordered
        && execution.source.is_input_queue()
        && member.input.delivery.is_some_and(|delivery| delivery.receipt().is_none())
        && execution.executor.producer.capabilities().has(Capability::DelayedDelivery)
}
