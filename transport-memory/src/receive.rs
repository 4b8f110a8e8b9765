//! Receives the messages of an endpoint, in competition with its other consumers.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll},
};

use surebus_core::transport::{
    Delivery, Prefetch, QueueKind, ReceiveEvent, Receiver, TransportError, async_trait,
};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::{client::EndpointQueues, error::build_missing_error, settle::UnsettledDeliveries};

pub(crate) struct Consumer {
    input: Arc<UnsettledDeliveries>,
    quarantine: Arc<UnsettledDeliveries>,
    /// See [`Prefetch::bytes`].
    max_batch_bytes: usize,
    /// Fires when the next delayed message is due.
    timer: Pin<Box<Sleep>>,
    _consumer_token: Arc<()>,
}

impl Consumer {
    pub(crate) fn new(queues: Arc<EndpointQueues>) -> Self {
        Self {
            _consumer_token: queues.register_consumer(),
            input: UnsettledDeliveries::new(Arc::clone(&queues), QueueKind::Input),
            quarantine: UnsettledDeliveries::new(queues, QueueKind::Quarantine),
            max_batch_bytes: usize::MAX,
            timer: Box::pin(sleep_until(Instant::now())),
        }
    }

    fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
        batch: &mut Vec<Delivery>,
    ) -> Poll<Result<ReceiveEvent, TransportError>> {
        let (unsettled, queues) = (&self.input, &self.input.queues);
        let mut state = queues.lock();
        if queues.is_deleted() {
            return Poll::Ready(Err(build_missing_error("endpoint", &queues.name)));
        }
        if state.len(QueueKind::Quarantine) > 0 {
            return Poll::Ready(Ok(ReceiveEvent::Suspects));
        }
        if queues.is_ordered && !unsettled.is_active_consumer.load(Ordering::Relaxed) {
            if std::mem::replace(&mut state.has_active_consumer, true) {
                state.register_waker(cx.waker());
                return Poll::Pending;
            }
            unsettled.is_active_consumer.store(true, Ordering::Relaxed);
        }
        unsettled.consumer_waker.register(cx.waker());
        let capacity = unsettled.available_capacity();
        let batch_size = state.next_batch_size(capacity, self.max_batch_bytes);
        if batch_size > 0 {
            batch.extend(unsettled.deliver(state.take_input(batch_size)));
            drop(state);
            queues.capacity_freed.notify_waiters();
            return Poll::Ready(Ok(ReceiveEvent::Deliveries));
        }
        if capacity > 0 {
            state.register_waker(cx.waker());
            if let Some(due) = state.next_due_time() {
                self.timer.as_mut().reset(due);
                if self.timer.as_mut().poll(cx).is_ready() {
                    cx.waker().wake_by_ref();
                }
            }
        }
        Poll::Pending
    }
}

#[async_trait]
impl Receiver for Consumer {
    async fn resume(&mut self, prefetch: Prefetch) -> Result<(), TransportError> {
        self.max_batch_bytes = prefetch.bytes;
        self.input.queues.lock().deferred_drop.reset(prefetch.messages);
        self.input.prefetch_count.store(prefetch.messages, Ordering::SeqCst);
        Ok(())
    }

    async fn pause(&mut self, _: &mut Vec<Delivery>) -> Result<(), TransportError> {
        self.resume(Prefetch::new(0)).await
    }

    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError> {
        poll_fn(|cx| self.poll_next(cx, batch)).await
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError> {
        let suspect = self.quarantine.queues.lock().entries_mut(QueueKind::Quarantine).pop_front();
        Ok(self.quarantine.deliver(suspect.into_iter()).next())
    }

    async fn close(self: Box<Self>) {}
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use surebus_core::transport::{Envelope, Name, Outgoing, Route};

    use super::*;

    /// Enqueues bodies of `body_sizes`, and returns the length of each batch that is received
    /// without settling anything.
    async fn receive_batch_lengths(body_sizes: &[usize], prefetch: Prefetch) -> Vec<usize> {
        let name = Name::new("orders").unwrap();
        let queues = Arc::new(EndpointQueues::new(name.clone(), false, body_sizes.len()));
        for &size in body_sizes {
            let envelope = Envelope { body: vec![0; size].into(), ..Envelope::default() };
            let message = Outgoing::new(Route::Endpoint(name.clone(), QueueKind::Input), envelope);
            queues.lock().push(&name, QueueKind::Input, &message, None);
        }
        let mut consumer = Consumer::new(queues);
        consumer.resume(prefetch).await.unwrap();
        let (mut batches, mut batch) = (Vec::new(), Vec::new());
        while let Some(event) = consumer.next(&mut batch).now_or_never() {
            assert_eq!(event.unwrap(), ReceiveEvent::Deliveries);
            batches.push(std::mem::take(&mut batch));
        }
        batches.iter().map(Vec::len).collect()
    }

    #[tokio::test]
    async fn a_batch_ends_with_the_message_that_reaches_the_byte_limit() {
        let body_sizes = [40, 60, 99, 50, 500, 1, 1];
        let prefetch = Prefetch::new(10);
        assert_eq!(
            receive_batch_lengths(&body_sizes, prefetch.with_bytes(100)).await,
            [2, 2, 1, 2]
        );
        assert_eq!(receive_batch_lengths(&body_sizes, prefetch).await, [7]);
    }

    #[tokio::test]
    async fn a_batch_has_at_least_one_message_and_respects_the_message_limit() {
        let prefetch = Prefetch::new(3);
        assert_eq!(receive_batch_lengths(&[0, 9], prefetch.with_bytes(0)).await, [1, 1]);
        assert_eq!(receive_batch_lengths(&[9; 5], prefetch.with_bytes(18)).await, [2, 1]);
    }
}
