//! Stores a message in its destination queues, and waits while one is full.

use std::{future::poll_fn, sync::Arc, task::Poll};

use surebus_core::transport::{
    Capability, Outgoing, QueueKind, Route, SendOutcome, TransportError,
};
use tokio::task::coop;

use crate::{
    client::{Broker, EndpointQueues},
    error::build_missing_error,
};

/// Equal to tokio's cooperative budget, which is the number of sends that a task makes before it
/// must yield.
const MAX_SHORT_QUEUE_LENGTH: usize = 128;

pub(crate) async fn send_message(
    broker: &Broker,
    message: &Outgoing,
) -> Result<SendOutcome, TransportError> {
    // A loop of sends never waits, so it must yield, or it would starve the consumer that it wakes.
    if !coop::has_budget_remaining() && is_queue_short(broker, &message.route) {
        yield_to_run_queue().await;
    }
    coop::consume_budget().await;
    // Random, so that a ticket that an earlier process stored cancels nothing in this one.
    let ticket = message.cancellable.then(|| fastrand::u64(..1 << 53));
    let outcome = ticket.map_or(SendOutcome::Stored, SendOutcome::Scheduled);
    match &message.route {
        Route::Endpoint(name, kind) => {
            let queues = broker.find_endpoint(name)?;
            while !try_send(&queues, *kind, message, ticket)? {
                Box::pin(wait_for_capacity(&queues, *kind, message)).await;
            }
            Ok(outcome)
        }
        Route::Reply(address) => {
            broker.replies.send(address, &message.envelope).await.map(|()| outcome)
        }
        Route::Exchange(_) => Err(TransportError::unsupported(Capability::Exchanges)),
        Route::Topic(topic) => {
            let subscribers = broker.find_subscribers(topic)?;
            while let Err(full) = try_publish(subscribers.values(), message, ticket) {
                Box::pin(wait_for_capacity(full, QueueKind::Input, message)).await;
            }
            Ok(if subscribers.is_empty() { SendOutcome::NoSubscriber } else { outcome })
        }
    }
}

/// Whether `route` leads to exactly one input queue, whose consumer keeps up with the sender.
/// Otherwise the consumers need every core, and a sender that moved between threads would halve
/// their throughput.
fn is_queue_short(broker: &Broker, route: &Route) -> bool {
    let is_short = |queues: &Arc<EndpointQueues>| {
        queues.lock().len(QueueKind::Input) <= MAX_SHORT_QUEUE_LENGTH
    };
    match route {
        Route::Endpoint(name, _) => {
            broker.find_endpoint(name).is_ok_and(|queues| is_short(&queues))
        }
        Route::Topic(topic) => broker
            .find_subscribers(topic)
            .is_ok_and(|subscribers| subscribers.len() == 1 && subscribers.values().all(is_short)),
        Route::Reply(_) | Route::Exchange(_) => false,
    }
}

/// A throughput optimization that lets a sender and its consumer run on different cores.
///
/// tokio's `yield_now` and `consume_budget` defer a task until its worker thread has no other work,
/// so both tasks would share one thread. A task that wakes itself goes to the run queue, where
/// another worker can steal it.
async fn yield_to_run_queue() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

pub(crate) fn cancel_scheduled(
    broker: &Broker,
    route: &Route,
    ticket: u64,
) -> Result<(), TransportError> {
    match route {
        Route::Endpoint(name, _) => broker.find_endpoint(name)?.cancel_scheduled(ticket),
        Route::Topic(topic) => broker
            .find_subscribers(topic)?
            .values()
            .for_each(|subscriber| subscriber.cancel_scheduled(ticket)),
        Route::Reply(_) | Route::Exchange(_) => {}
    }
    Ok(())
}

/// Returns `false` if the queue is full.
fn try_send(
    queues: &EndpointQueues,
    kind: QueueKind,
    message: &Outgoing,
    ticket: Option<u64>,
) -> Result<bool, TransportError> {
    let mut state = queues.lock();
    if queues.is_deleted() {
        return Err(build_missing_error("endpoint", &queues.name));
    }
    let has_capacity = state.has_capacity(kind, message);
    if has_capacity {
        state.push(&queues.name, kind, message, ticket);
    }
    Ok(has_capacity)
}

/// Stores `message` for all subscribers or for none, so that a cancelled publish has sent nothing.
/// The error is the first subscriber whose queue is full.
fn try_publish<'a>(
    subscribers: impl Iterator<Item = &'a Arc<EndpointQueues>>,
    message: &Outgoing,
    ticket: Option<u64>,
) -> Result<(), &'a EndpointQueues> {
    let mut locked = Vec::new();
    for queues in subscribers {
        let mut state = queues.lock();
        if !state.has_capacity(QueueKind::Input, message) {
            return Err(queues);
        }
        locked.push((&queues.name, state));
    }
    locked.iter_mut().for_each(|(name, state)| state.push(name, QueueKind::Input, message, ticket));
    Ok(())
}

async fn wait_for_capacity(queues: &EndpointQueues, kind: QueueKind, message: &Outgoing) {
    // Register before the check, so that a notification in between is not missed.
    let capacity_freed = queues.capacity_freed.notified();
    if !queues.lock().has_capacity(kind, message) {
        capacity_freed.await;
    }
}
