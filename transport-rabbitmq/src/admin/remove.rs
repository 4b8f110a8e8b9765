//! Deletes an empty endpoint without losing a confirmed send.
//!
//! A quorum queue has no conditional delete, and RabbitMQ confirms the publishes that are in flight
//! to a queue when it is deleted. So there are two safeguards:
//!
//! - Every send to an endpoint also names its fence queue in `BCC`. That queue exists only during a
//!   removal, and is full, so the broker rejects the send.
//! - A consumer is attached to each queue while it is deleted. If that receives a message, such as a
//!   publish or another client's send, the endpoint is created again with the message in it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt};
use lapin::{BasicProperties, Channel, message::Delivery, options::BasicPublishOptions};
use surebus_core::transport::{
    Capabilities, EndpointSpec, ErrorKind, Provisioning, QueueKind, TransportError,
    build_delay_queue_name,
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    count::{QueueCounter, build_count_error},
    delete::delete_queue,
};
use crate::{
    client::{
        queue_stats::{fetch_ready_count, require_queue},
        to_short_string,
    },
    config::QueueType,
    connection::{AdminConnection, Connector, start_background_runtime},
    error::map_error,
    mapping,
    names::{build_fence_arguments, build_fence_name, list_subscriptions},
    provision::{
        queues::{declare_queue, detect_layout, provision_queues},
        subscriptions::bind_queue,
    },
    receive::start_subscription,
};

/// The time for sends that were routed before the fence existed to reach their queues.
const FENCE_PROPAGATION_DELAY: Duration = Duration::from_millis(500);

/// A full quorum queue may accept a few more publishes before their channel learns that it is full.
const MAX_FENCE_PUBLISHES: usize = 20;

/// How long each step of restoring an endpoint is retried. The captured messages exist only in
/// memory.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(8);

/// Returns whether `endpoint` was deleted. The removal runs in a task with its own connections, so
/// it is finished or rolled back even if this call is cancelled.
pub(crate) async fn remove_if_empty(
    connector: Arc<Connector>,
    endpoint: EndpointSpec,
) -> Result<bool, TransportError> {
    let task = start_background_runtime()?.spawn(async move {
        let admin = AdminConnection::new(Arc::clone(&connector), "removal");
        let counter = QueueCounter::new(connector);
        let result =
            EndpointRemoval { admin: &admin, counter: &counter, endpoint: &endpoint }.run().await;
        tokio::join!(admin.close(), counter.close());
        result
    });
    task.await.map_err(|error| TransportError::unknown(format!("the removal failed: {error}")))?
}

struct EndpointRemoval<'a> {
    admin: &'a AdminConnection,
    counter: &'a QueueCounter,
    endpoint: &'a EndpointSpec,
}

impl EndpointRemoval<'_> {
    async fn run(&self) -> Result<bool, TransportError> {
        // Check before fencing, so that the senders of an endpoint in use are not blocked.
        if !self.is_unused().await? {
            return Ok(false);
        }
        let layout = detect_layout(self.admin, self.endpoint).await?;
        let fence = build_fence_name(&self.endpoint.name);
        let removed = async {
            self.create_fence(&fence).await?;
            sleep(FENCE_PROPAGATION_DELAY).await;
            Ok(self.is_unused().await? && self.delete_or_restore(&layout).await?)
        };
        let removed: Result<bool, TransportError> = removed.await;
        let fence_deleted = delete_queue(self.admin, &fence).await;
        removed.and_then(|is_removed| fence_deleted.map(|()| is_removed))
    }

    /// The input queue is last, because its bindings are deleted with it.
    fn list_queues(&self) -> Vec<String> {
        let name = &self.endpoint.name;
        let delays = Capabilities::DELAY_TIERS.map(|tier| build_delay_queue_name(name, tier));
        let kinds = [QueueKind::Quarantine, QueueKind::Skipped, QueueKind::Error, QueueKind::Input];
        delays.into_iter().chain(kinds.map(|kind| kind.name(name))).collect()
    }

    async fn is_unused(&self) -> Result<bool, TransportError> {
        for queue in self.list_queues() {
            if !self.counter.count(&queue).await?.is_zero() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A channel rejects a publish to a full quorum queue by itself, so none is in flight to the
    /// fence when that is deleted. With a classic queue, those would be confirmed.
    async fn create_fence(&self, fence: &str) -> Result<(), TransportError> {
        let mut channel = self.open_confirm_channel().await?;
        let declared = declare_queue(&channel, fence, build_fence_arguments()).await?;
        declared.map_err(|error| map_error(format!("declare queue `{fence}`"), &error))?;
        for _ in 0..MAX_FENCE_PUBLISHES {
            if publish_confirmed(&channel, fence, &[], BasicProperties::default()).await? {
                continue;
            }
            if fetch_ready_count(&channel, fence).await? > 0 {
                return Ok(());
            }
            // It was rejected because the new queue had no leader yet.
            channel = self.open_confirm_channel().await?;
        }
        Err(TransportError::refused(format!(
            "cannot block the senders of `{}`: queue `{fence}` accepts messages beyond its \
             `x-max-length`; exclude it from the policy that sets `overflow=drop-head`",
            self.endpoint.name
        )))
    }

    async fn delete_or_restore(
        &self,
        (endpoint, queue_type): &(EndpointSpec, QueueType),
    ) -> Result<bool, TransportError> {
        for queue in self.list_queues() {
            let mut captured = Vec::new();
            let deleted = self.delete_if_unused(&queue, &mut captured).await;
            if matches!(deleted, Ok(true)) && captured.is_empty() {
                continue;
            }
            let restored = async {
                let provision =
                    || provision_queues(self.admin, endpoint, *queue_type, Provisioning::Create);
                retry_until(Instant::now() + RESTORE_TIMEOUT, provision).await?;
                self.restore_messages(&queue, &captured).await
            };
            restored.await.map_err(|error| {
                let ids: Vec<_> =
                    captured.iter().map(|delivery| delivery.properties.message_id()).collect();
                TransportError::unknown(format!(
                    "endpoint `{}` is partly deleted: {error}; provision it again, and resend the \
                     {} messages that arrived meanwhile, with the ids {:?}",
                    endpoint.name,
                    ids.len(),
                    ids.into_iter().flatten().map(|id| id.as_str()).collect::<Vec<_>>()
                ))
            })?;
            if queue == endpoint.name.as_str() && !captured.is_empty() {
                self.restore_bindings(&captured).await?;
            }
            return deleted.map(|_| false);
        }
        delete_queue(self.admin, &QueueKind::Fault.name(&endpoint.name)).await.map(|()| true)
    }

    /// Returns whether `queue` was deleted. What it received during the deletion is in `captured`.
    async fn delete_if_unused(
        &self,
        queue: &str,
        captured: &mut Vec<Delivery>,
    ) -> Result<bool, TransportError> {
        let (channel, delete_channel) =
            (self.admin.open_channel().await?, self.admin.open_channel().await?);
        let mut consumer = start_subscription(&channel, queue, u16::MAX.into()).await?;
        let (started_at, response_timeout) =
            (Instant::now(), self.admin.config().connection_timeout);
        // A response that counts this consumer came from the queue, and is not a false zero.
        let found = loop {
            let found = require_queue(&channel, queue).await?;
            if found.consumer_count() > 0 {
                break found;
            }
            if started_at.elapsed() > response_timeout {
                return Err(build_count_error(queue, "the queue does not report its consumers"));
            }
            sleep(Duration::from_millis(50)).await;
        };
        let is_used = found.consumer_count() > 1
            || found.message_count() > 0
            || consumer.next().now_or_never().is_some();
        if is_used {
            // Closing requeues the deliveries in order. Dropping the consumer first would not.
            let _ = channel.close(200, "the queue is in use".into()).await;
            return Ok(false);
        }
        let deleted =
            delete_channel.queue_delete(to_short_string(queue)?, Default::default()).await;
        // The broker cancels the consumer after its last delivery.
        while let Ok(Some(Ok(delivery))) = timeout(response_timeout, consumer.next()).await {
            captured.push(delivery);
        }
        deleted.map(|_| true).map_err(|error| map_error(format!("delete queue `{queue}`"), &error))
    }

    async fn restore_messages(
        &self,
        queue: &str,
        captured: &[Delivery],
    ) -> Result<(), TransportError> {
        let deadline = Instant::now() + RESTORE_TIMEOUT;
        for delivery in captured {
            let (mut envelope, _) = mapping::to_envelope(&delivery.properties, Vec::new());
            let (exchange, key) = (delivery.exchange.as_str(), delivery.routing_key.as_str());
            mapping::add_routing_headers(&mut envelope, exchange, key);
            let properties = mapping::to_properties(&envelope, None)?;
            // A new quorum queue rejects messages until it has a leader.
            retry_until(deadline, || async {
                let channel = self.open_confirm_channel().await?;
                let is_stored =
                    publish_confirmed(&channel, queue, &delivery.data, properties.clone()).await?;
                let cause =
                    || TransportError::unknown(format!("queue `{queue}` rejected a message"));
                is_stored.then_some(()).ok_or_else(cause)
            })
            .await?;
        }
        Ok(())
    }

    /// AMQP cannot list bindings, so only those that the caller or a captured message names are
    /// known.
    async fn restore_bindings(&self, captured: &[Delivery]) -> Result<(), TransportError> {
        let name = self.endpoint.name.as_str();
        tracing::warn!(
            endpoint = name,
            "a message arrived during the deletion, so the endpoint was created again; provision it \
             to restore all its subscriptions"
        );
        let subscriptions = list_subscriptions(self.endpoint);
        let mut bindings: BTreeSet<_> = subscriptions
            .iter()
            .map(|subscription| (subscription.exchange, subscription.key))
            .collect();
        let routes = captured
            .iter()
            .map(|delivery| (delivery.exchange.as_str(), delivery.routing_key.as_str()));
        bindings.extend(routes.filter(|(exchange, key)| !exchange.is_empty() && key.is_empty()));
        for (exchange, key) in bindings {
            match bind_queue(&self.admin.open_channel().await?, name, exchange, key).await {
                Err(error) if error.kind() != ErrorKind::Missing => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    async fn open_confirm_channel(&self) -> Result<Channel, TransportError> {
        let channel = self.admin.open_channel().await?;
        let selected = channel.confirm_select(Default::default()).await;
        selected.map(|()| channel).map_err(|error| map_error("enable publisher confirms", &error))
    }
}

async fn retry_until<F: Future<Output = Result<(), TransportError>>>(
    deadline: Instant,
    call: impl Fn() -> F,
) -> Result<(), TransportError> {
    loop {
        match call().await {
            Err(error) if error.is_outage() && Instant::now() < deadline => {
                sleep(Duration::from_millis(100)).await;
            }
            result => return result,
        }
    }
}

/// Returns `true` if `queue` stored the message, and `false` if it rejected it.
async fn publish_confirmed(
    channel: &Channel,
    queue: &str,
    body: &[u8],
    properties: BasicProperties,
) -> Result<bool, TransportError> {
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    let sent =
        channel.basic_publish("".into(), to_short_string(queue)?, mandatory, body, properties);
    match async { sent.await?.await }.await {
        Ok(lapin::Confirmation::Ack(None)) => Ok(true),
        Ok(lapin::Confirmation::Nack(None)) => Ok(false),
        Ok(_) => Err(TransportError::missing(format!("queue `{queue}` does not exist"))),
        Err(error) => Err(map_error(format!("publish to queue `{queue}`"), &error)),
    }
}
