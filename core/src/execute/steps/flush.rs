//! Sends the effects of a successful attempt. A handler is done only when its sends are confirmed.

use tokio::time::Instant;

use crate::{
    execute::errors::{fail_remaining, redact_errors},
    execute::executor::Execution,
    execute::member::{Member, finish_remaining, list_unfinished},
    execute::result::{AttemptError, HandlerResult},
    handler::{Effects, HandlerError},
    request::send_reply,
    send::{SendErrorKind, send_in_key_order},
};

/// Finishes every unfinished message. `attempts` includes the successful one.
pub(super) async fn run(
    execution: &Execution<'_>,
    members: &mut [Member<'_>],
    effects: Effects,
    attempts: u32,
) {
    let (executor, source) = (execution.executor, execution.source);
    let Effects { messages, reply, .. } = effects;
    let mut released_slot = None;
    if execution.is_only_handler && reply.is_none() {
        let outgoing_bytes = messages.iter().map(|message| message.envelope.body.len()).sum();
        let deliveries = members.iter().filter_map(|member| member.input.delivery);
        released_slot = executor.try_release_slot(source, deliveries, outgoing_bytes);
    }
    // While sends fail, running more handlers would only add to the work that a crash repeats.
    let reclaim_slot = || drop(released_slot.take());
    // The caller of a dispatch is waiting, so its sends get one try.
    let deadline = if source.is_dispatch() {
        Instant::now()
    } else {
        executor.config.send_deadline(source.received_at)
    };
    match send_in_key_order(&executor.producer, messages, deadline, reclaim_slot).await {
        Ok(()) => {}
        Err(refusal) if refusal.kind() == SendErrorKind::Refused => {
            let mut error = AttemptError::from(HandlerError::permanent(refusal));
            redact_errors(execution, list_unfinished(members), &mut error.errors);
            return fail_remaining(execution, members, &error, attempts);
        }
        Err(outage) => {
            let interrupt =
                |_: &Member<'_>| HandlerResult::Interrupted { attempts, cause: outage.to_string() };
            return finish_remaining(members, interrupt);
        }
    }
    // Only a responder has a reply, and it takes one message.
    if let Some((reply, request)) =
        reply.zip(members.iter_mut().find(|member| member.is_unfinished()))
    {
        if let Some(inbox) = &executor.inbox
            && execution.state.transactions.is_none()
            && execution.is_request(request)
        {
            request.stored_response = Some(inbox.client.encode_response(&reply));
        }
        let (endpoint, request) = (executor.config.name(), request.input.envelope);
        Box::pin(send_reply(&executor.producer, endpoint, request, *reply)).await;
    }
    finish_remaining(members, |_| HandlerResult::Done);
}
