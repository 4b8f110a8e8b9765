//! The requests that are waiting for a reply.

use std::{
    collections::{HashMap, HashSet, VecDeque, hash_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::message::{Envelope, MessageId, header_names};

/// The maximum number of ids of timed-out or cancelled requests that are kept. Instances may share
/// a reply address, so these ids distinguish a late reply from a reply to another instance.
const MAX_ABANDONED_IDS: usize = 4096;

#[derive(Default)]
pub(crate) struct Waiters(Mutex<State>);

#[derive(Default)]
struct State {
    /// The sender is `None` once the reply is delivered. Only its [`Waiter`] removes an entry.
    waiting: HashMap<MessageId, Option<oneshot::Sender<Arc<Envelope>>>>,
    abandoned: HashSet<MessageId>,
    abandoned_in_order: VecDeque<MessageId>,
}

/// The registration of one request. Dropping it unregisters the request.
pub(super) struct Waiter<'a> {
    waiters: &'a Waiters,
    id: MessageId,
    reply: oneshot::Receiver<Arc<Envelope>>,
}

impl Waiters {
    /// Returns `None` if a request with this id is already waiting.
    pub(super) fn register(&self, id: MessageId) -> Option<Waiter<'_>> {
        let state = &mut *self.0.lock();
        let Entry::Vacant(entry) = state.waiting.entry(id.clone()) else { return None };
        let (sender, reply) = oneshot::channel();
        entry.insert(Some(sender));
        Some(Waiter { waiters: self, id, reply })
    }

    /// Passes `reply` to its request. Returns `false` if the reply is late.
    pub(super) fn deliver(&self, reply: Arc<Envelope>) -> bool {
        let request_id =
            reply.header(header_names::CAUSATION_ID).or(reply.correlation_id.as_deref());
        let id = MessageId::from(request_id.unwrap_or_default());
        let state = &mut *self.0.lock();
        match state.waiting.get_mut(&id).and_then(Option::take) {
            Some(waiter) => waiter.send(reply).is_ok(),
            None => !state.abandoned.remove(&id),
        }
    }

    /// Wakes every waiting request without a reply.
    pub(super) fn cancel_all(&self) {
        self.0.lock().waiting.values_mut().for_each(|waiter| *waiter = None);
    }
}

impl Waiter<'_> {
    pub(super) async fn wait_for_reply(&mut self) -> Option<Arc<Envelope>> {
        (&mut self.reply).await.ok()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let State { waiting, abandoned, abandoned_in_order } = &mut *self.waiters.0.lock();
        if waiting.remove(&self.id).flatten().is_none() {
            return;
        }
        abandoned.insert(self.id.clone());
        abandoned_in_order.push_back(self.id.clone());
        if abandoned_in_order.len() > MAX_ABANDONED_IDS
            && let Some(oldest) = abandoned_in_order.pop_front()
        {
            abandoned.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_number_of_abandoned_ids_is_bounded() {
        let waiters = Waiters::default();
        for index in 0..3 * MAX_ABANDONED_IDS {
            drop(waiters.register(index.to_string().into()).unwrap());
        }
        let state = waiters.0.lock();
        assert_eq!((state.waiting.len(), state.abandoned.len()), (0, MAX_ABANDONED_IDS));
    }
}
