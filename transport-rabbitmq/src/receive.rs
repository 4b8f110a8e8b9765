//! The consumer of one queue, on a dedicated connection.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use lapin::{Channel, types::FieldTable};
use surebus_core::transport::{
    Delivery, EndpointSpec, Prefetch, QueueKind, ReceiveEvent, Receiver, TransportError,
    async_trait,
};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    client::{queue_stats::require_queue, to_short_string},
    connection::{Connection, Connector, start_background_runtime},
    error::map_error,
    settle::AckBatcher,
};

/// How often to check the quarantine queue for suspects that another instance left there.
const SUSPECT_POLL_INTERVAL: Duration = Duration::from_secs(15);

const MAX_BATCH_SIZE: usize = 256;

/// The broker's channel process buffers settlements only when this many commands to a quorum queue
/// are pending. A channel with fewer deliveries cannot reach that.
const BACKPRESSURE_THRESHOLD: u64 = 32;

pub(crate) struct Consumer {
    queue: String,
    /// Declared before `subscription`, so that a drop aborts the connection first. Dropping a
    /// subscription sends `basic.cancel`, upon which the broker would requeue the deliveries in
    /// transit ahead of older ones.
    connection: Connection,
    batcher: Arc<AckBatcher>,
    _flush_task: AbortOnDropHandle<()>,
    subscription: Option<lapin::Consumer>,
    /// The unread deliveries of a cancelled subscription.
    fetched: Vec<Delivery>,
    /// Resolves when the quarantine queue is not empty. Stored here so that `next` is safe to
    /// cancel.
    suspect_poll: BoxFuture<'static, Result<(), TransportError>>,
    quarantine_queue: String,
}

impl Consumer {
    pub(crate) async fn open(
        connector: &Connector,
        spec: &EndpointSpec,
    ) -> Result<Self, TransportError> {
        let mut consumer = Self::open_on_queue(connector, spec.name.as_str(), spec.ordered).await?;
        if !spec.ordered {
            let (channel, queue) =
                (&consumer.batcher.channel, QueueKind::Quarantine.name(&spec.name));
            consumer.suspect_poll = if has_suspects(channel, &queue).await? {
                std::future::ready(Ok(())).boxed()
            } else {
                poll_suspects(channel, queue.clone())
            };
            consumer.quarantine_queue = queue;
        }
        Ok(consumer)
    }

    /// Opens a consumer of any `queue`. It never reports suspects.
    pub(crate) async fn open_on_queue(
        connector: &Connector,
        queue: &str,
        is_ordered: bool,
    ) -> Result<Self, TransportError> {
        let connection = connector.connect(queue).await?;
        let batcher = AckBatcher::new(connection.open_channel().await?, is_ordered);
        let flush_task = start_background_runtime()?.spawn(Arc::clone(&batcher).run_flush_loop());
        Ok(Self {
            queue: queue.to_owned(),
            connection,
            _flush_task: AbortOnDropHandle::new(flush_task),
            batcher,
            subscription: None,
            fetched: Vec::new(),
            suspect_poll: std::future::pending().boxed(),
            quarantine_queue: String::new(),
        })
    }

    async fn stop_subscription(&mut self) -> Result<(), TransportError> {
        match self.subscription.take() {
            Some(subscription) => {
                cancel_subscription(&self.batcher, subscription, &mut self.fetched).await
            }
            None => Ok(()),
        }
    }

    async fn flush_before_close(&mut self) -> Result<(), TransportError> {
        if self.batcher.is_ordered {
            return self.flush_ordered_before_close().await;
        }
        self.stop_subscription().await?;
        self.fetched.clear();
        self.batcher.flush().await?;
        // Waiting raises the delivery count of up to two more messages, so it is skipped if
        // possible.
        if self.batcher.last_tag() >= BACKPRESSURE_THRESHOLD {
            wait_for_settlements(&self.batcher, &self.queue).await?;
        }
        Ok(())
    }

    /// Cancelling would activate a standby consumer while this one still has older messages, and a
    /// queue with a single active consumer rejects `basic.get`. So this starts and cancels a second
    /// consumer, which receives nothing and also waits for the queue's log.
    async fn flush_ordered_before_close(&mut self) -> Result<(), TransportError> {
        self.batcher.flush().await?;
        if self.batcher.last_tag() >= BACKPRESSURE_THRESHOLD {
            let standby = start_subscription(&self.batcher.channel, &self.queue, 1).await?;
            cancel_subscription(&self.batcher, standby, &mut self.fetched).await?;
        }
        Ok(())
    }

    fn build_consume_error(&self, error: Option<&lapin::Error>) -> TransportError {
        let operation = format!("consume `{}`", self.queue);
        let Some(error) = error else {
            return TransportError::unavailable(format!(
                "cannot {operation}: RabbitMQ has cancelled the consumer"
            ));
        };
        map_error(operation, error)
    }
}

#[async_trait]
impl Receiver for Consumer {
    /// A quorum queue applies a prefetch count only to a new consumer, so this replaces the
    /// subscription. `prefetch.bytes` is ignored, because the broker pushes messages by count
    /// alone.
    async fn resume(&mut self, prefetch: Prefetch) -> Result<(), TransportError> {
        self.stop_subscription().await?;
        self.batcher.set_prefetch(prefetch.messages);
        self.subscription =
            Some(start_subscription(&self.batcher.channel, &self.queue, prefetch.messages).await?);
        Ok(())
    }

    async fn pause(&mut self, fetched: &mut Vec<Delivery>) -> Result<(), TransportError> {
        self.stop_subscription().await?;
        fetched.append(&mut self.fetched);
        Ok(())
    }

    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError> {
        let Some(subscription) = &mut self.subscription else {
            return std::future::pending().await;
        };
        let mut next = tokio::select! {
            biased;
            found = &mut self.suspect_poll => {
                self.suspect_poll = poll_suspects(&self.batcher.channel, self.quarantine_queue.clone());
                return found.map(|()| ReceiveEvent::Suspects);
            }
            () = std::future::ready(()), if !self.fetched.is_empty() => {
                batch.append(&mut self.fetched);
                return Ok(ReceiveEvent::Deliveries);
            }
            next = subscription.next() => next,
        };
        loop {
            match next {
                Some(Ok(delivery)) => batch.push(self.batcher.register_delivery(delivery)),
                Some(Err(error)) => return Err(self.build_consume_error(Some(&error))),
                None => return Err(self.build_consume_error(None)),
            }
            match (batch.len() < MAX_BATCH_SIZE).then(|| subscription.next().now_or_never()) {
                Some(Some(more)) => next = more,
                _ => return Ok(ReceiveEvent::Deliveries),
            }
        }
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError> {
        self.batcher.flush().await?;
        get_message(&self.batcher, &self.quarantine_queue).await
    }

    async fn close(mut self: Box<Self>) {
        if self.flush_before_close().await.is_ok() {
            self.connection.close().await;
        }
    }
}

/// A busy queue may report a false zero. That only delays the suspects, whereas waiting for a
/// verified count would delay every message.
async fn has_suspects(channel: &Channel, queue: &str) -> Result<bool, TransportError> {
    Ok(require_queue(channel, queue).await?.message_count() > 0)
}

fn poll_suspects(
    channel: &Channel,
    queue: String,
) -> BoxFuture<'static, Result<(), TransportError>> {
    let channel = channel.clone();
    Box::pin(async move {
        loop {
            sleep(SUSPECT_POLL_INTERVAL).await;
            if has_suspects(&channel, &queue).await? {
                return Ok(());
            }
        }
    })
}

pub(crate) async fn start_subscription(
    channel: &Channel,
    queue: &str,
    prefetch: usize,
) -> Result<lapin::Consumer, TransportError> {
    let (name, prefetch) = (to_short_string(queue)?, prefetch.try_into().unwrap_or(u16::MAX));
    let subscribed = async {
        channel.basic_qos(prefetch, Default::default()).await?;
        channel.basic_consume(name, "".into(), Default::default(), FieldTable::default()).await
    };
    subscribed.await.map_err(|error| map_error(format!("consume `{queue}`"), &error))
}

/// Cancels `subscription`, and appends its unread deliveries to `unread`. Its deliveries stay
/// unsettled.
pub(crate) async fn cancel_subscription(
    batcher: &Arc<AckBatcher>,
    mut subscription: lapin::Consumer,
    unread: &mut impl Extend<Delivery>,
) -> Result<(), TransportError> {
    let operation = format!("stop consuming `{}`", subscription.queue());
    batcher
        .channel
        .basic_cancel(subscription.tag(), Default::default())
        .await
        .map_err(|error| map_error(&operation, &error))?;
    while let Some(delivery) = subscription.next().await {
        unread.extend([
            batcher.register_delivery(delivery.map_err(|error| map_error(&operation, &error))?)
        ]);
    }
    Ok(())
}

/// Fetches one message with `basic.get`, unless `queue` is empty.
pub(crate) async fn get_message(
    batcher: &Arc<AckBatcher>,
    queue: &str,
) -> Result<Option<Delivery>, TransportError> {
    let taken = batcher.channel.basic_get(to_short_string(queue)?, Default::default()).await;
    let taken = taken.map_err(|error| map_error(format!("read `{queue}`"), &error))?;
    Ok(taken.map(|message| batcher.register_delivery(message.delivery)))
}

/// Waits until `queue` has applied the settlements that were sent.
///
/// The broker's channel process buffers them while a quorum queue is busy, and discards them if it
/// closes. Only `basic.get` waits for the queue's log: after one call they are forwarded, and after
/// two they are applied. The messages that these two calls fetch are released.
pub(crate) async fn wait_for_settlements(
    batcher: &Arc<AckBatcher>,
    queue: &str,
) -> Result<(), TransportError> {
    for _ in 0..2 {
        get_message(batcher, queue).await?;
    }
    Ok(())
}
