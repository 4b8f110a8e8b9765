//! Counts the messages and consumers of a queue, and verifies a count of zero, which RabbitMQ also
//! reports for a quorum queue that has no leader.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use lapin::{Channel, Queue, options::BasicNackOptions, protocol::AMQPSoftError};
use surebus_core::transport::{Capabilities, Name, TransportError, build_delay_queue_name};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    client::{queue_stats::fetch_queue_stats, to_short_string},
    connection::{AdminConnection, Connector},
    error::{describe_error, has_code, map_error},
};

/// How long a count waits for a message that it requeued to be counted again.
const REQUEUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct QueueCount {
    /// The number of messages, without unacknowledged deliveries.
    pub(crate) ready: u32,
    pub(crate) consumers: u32,
    /// Whether the count is zero, and the user lacks the read permission to verify that.
    pub(crate) is_unverified: bool,
}

impl QueueCount {
    pub(crate) fn is_zero(self) -> bool {
        self.ready == 0 && self.consumers == 0
    }
}

impl From<Queue> for QueueCount {
    fn from(queue: Queue) -> Self {
        Self {
            ready: queue.message_count(),
            consumers: queue.consumer_count(),
            is_unverified: false,
        }
    }
}

/// Counts queues, and reports zero only if the queue has a leader. It has its own connection,
/// because the broker closes the connection that reads a queue without one.
pub(crate) struct QueueCounter {
    connector: Arc<Connector>,
    shared_connection: AdminConnection,
}

impl QueueCounter {
    pub(crate) fn new(connector: Arc<Connector>) -> Self {
        Self {
            shared_connection: AdminConnection::new(Arc::clone(&connector), "counting"),
            connector,
        }
    }

    pub(crate) async fn count_ready(&self, queue: &str) -> Result<u64, TransportError> {
        Ok(self.count(queue).await?.ready.into())
    }

    pub(crate) async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        let queues = Capabilities::DELAY_TIERS.map(|tier| build_delay_queue_name(endpoint, tier));
        let counts = try_join_all(queues.each_ref().map(|queue| self.count_ready(queue))).await?;
        Ok(counts.into_iter().sum())
    }

    pub(crate) async fn count(&self, queue: &str) -> Result<QueueCount, TransportError> {
        let count_timeout = self.connector.config.connection_timeout.saturating_mul(4);
        let channel = self.shared_connection.open_channel().await?;
        let attempts = async {
            match count_verified(&self.shared_connection, channel, queue).await {
                // The count of another queue may have closed the shared connection.
                Err(error) if error.is_outage() => self.count_on_new_connection(queue).await,
                counted => counted,
            }
        };
        timeout(count_timeout, attempts).await.unwrap_or_else(|_| {
            let count_timeout = humantime::format_duration(count_timeout);
            Err(build_count_error(queue, &format!("no response within {count_timeout}")))
        })
    }

    async fn count_on_new_connection(&self, queue: &str) -> Result<QueueCount, TransportError> {
        let dedicated_connection = AdminConnection::new(Arc::clone(&self.connector), "counting");
        let counted = count_verified(
            &dedicated_connection,
            dedicated_connection.open_channel().await?,
            queue,
        )
        .await;
        dedicated_connection.close().await;
        counted
    }

    pub(crate) async fn close(&self) {
        self.shared_connection.close().await;
    }
}

pub(crate) fn build_count_error(queue: &str, cause: &str) -> TransportError {
    TransportError::unknown(format!(
        "cannot count queue `{queue}`, which is busy or has no leader: {cause}; check it with \
         `rabbitmq-queues quorum_status`, and start its nodes"
    ))
}

async fn fetch_count(channel: &Channel, queue: &str) -> Result<QueueCount, TransportError> {
    match fetch_queue_stats(channel, queue).await {
        Err(error) if error.is_outage() => Err(build_count_error(queue, &error.to_string())),
        found => found.map(QueueCount::from),
    }
}

/// Verifies a count of zero with `basic.get`, which needs a leader. That fetches a message only if
/// one has arrived since the count.
async fn count_verified(
    admin: &AdminConnection,
    mut channel: Channel,
    queue: &str,
) -> Result<QueueCount, TransportError> {
    let reported = fetch_count(&channel, queue).await?;
    if !reported.is_zero() {
        return Ok(reported);
    }
    match channel.basic_get(to_short_string(queue)?, Default::default()).await {
        Ok(None) => {}
        Ok(Some(taken)) => {
            let requeue = BasicNackOptions { multiple: false, requeue: true };
            let requeued = channel.basic_nack(taken.delivery.delivery_tag, requeue).await;
            requeued.map_err(|error| build_count_error(queue, &describe_error(&error)))?;
            let deadline = Instant::now() + REQUEUE_TIMEOUT;
            while fetch_count(&channel, queue).await?.ready <= taken.message_count
                && Instant::now() < deadline
            {
                sleep(Duration::from_millis(1)).await;
            }
            // The requeue may still be in progress, but the queue is not empty.
            let count = fetch_count(&channel, queue).await?;
            return Ok(QueueCount { ready: count.ready.max(1), ..count });
        }
        // Only the leader of an ordered endpoint's queue returns this error.
        Err(error) if has_code(&error, AMQPSoftError::RESOURCELOCKED) => {
            channel = admin.open_channel().await?;
        }
        Err(error) if has_code(&error, AMQPSoftError::ACCESSREFUSED) => {
            return Ok(QueueCount { is_unverified: true, ..reported });
        }
        Err(error) => {
            let classified = map_error(format!("count queue `{queue}`"), &error);
            let is_outage = classified.is_outage();
            return Err(if is_outage {
                build_count_error(queue, &describe_error(&error))
            } else {
                classified
            });
        }
    }
    fetch_count(&channel, queue).await
}
