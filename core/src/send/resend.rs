//! Sends the messages of one handler in the order of each key, and retries during outages.

use tokio::time::Instant;

use super::{batch::SendBatch, error::SendError, producer::Producer};
use crate::{
    runtime::{KeyedQueue, RetryBackoff},
    transport::Outgoing,
};

/// Sends `messages`. While the broker is unavailable or denies access, they are resent with the
/// same ids until `deadline`. The error is `Refused` only if a message is at fault.
///
/// Different keys are sent concurrently. The next message of a key is sent only when the previous
/// one is confirmed, because a broker can fail one message and accept the next.
pub(crate) async fn send_in_key_order(
    producer: &Producer,
    mut messages: Vec<Outgoing>,
    deadline: Instant,
    mut on_retry: impl FnMut(),
) -> Result<(), SendError> {
    let mut successors = KeyedQueue::new(get_ordering_key);
    if messages.len() > 1 {
        messages = messages.into_iter().filter_map(|message| successors.push(message)).collect();
    }
    let mut backoff = RetryBackoff::default();
    while !messages.is_empty() {
        let mut batch = SendBatch::new(producer);
        for message in &messages {
            batch.push(Ok(message.clone())).await;
        }
        let outcomes = batch.finish().await.err().map_or_else(Vec::new, |error| error.outcomes);
        let mut errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        let refusal = errors.clone().find(|error| error.is_message_fault());
        let should_give_up = || Instant::now() >= deadline || producer.broker.is_closed();
        if let Some(error) = refusal.or(errors.next().filter(|_| should_give_up())) {
            return Err(error.clone().into_handler_send_error());
        }
        let select_next = |(index, message): (usize, Outgoing)| match outcomes.get(index) {
            Some(Err(_)) => Some(message),
            _ => successors.advance(get_ordering_key(&message)?),
        };
        messages = messages.into_iter().enumerate().filter_map(select_next).collect();
        if !outcomes.is_empty() {
            on_retry();
            backoff.wait().await;
        }
    }
    Ok(())
}

/// A delayed message has no order.
fn get_ordering_key(message: &Outgoing) -> Option<&str> {
    message.envelope.key.as_deref().filter(|_| message.delay.is_none())
}
