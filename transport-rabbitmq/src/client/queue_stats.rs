//! Reads the message and consumer counts of a queue with a passive declare.
//!
//! For a quorum queue that responds slowly or has no leader, RabbitMQ reports no messages and no
//! consumers, as it does for an empty queue.

use std::time::Duration;

use lapin::{
    Channel, Queue,
    options::{ChannelFlowOptions, QueueDeclareOptions},
    types::FieldTable,
};
use surebus_core::transport::TransportError;
use tokio::time::Instant;

use super::short_string::to_short_string;
use crate::error::map_error;

/// The broker reports zeros after waiting 250 ms for a queue. Zeros that take half of that are not
/// trusted.
const SLOW_RESPONSE_THRESHOLD: Duration = Duration::from_millis(125);

pub(crate) async fn declare_passive(
    channel: &Channel,
    queue: &str,
) -> Result<lapin::Result<Queue>, TransportError> {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    Ok(channel.queue_declare(to_short_string(queue)?, passive, FieldTable::default()).await)
}

/// Fails if `queue` does not exist. The returned counts may be false zeros.
pub(crate) async fn require_queue(channel: &Channel, queue: &str) -> Result<Queue, TransportError> {
    declare_passive(channel, queue)
        .await?
        .map_err(|error| map_error(format!("find queue `{queue}`"), &error))
}

/// Returns the counts of `queue`, and retries for as long as the queue is too busy to report them.
pub(crate) async fn fetch_queue_stats(
    channel: &Channel,
    queue: &str,
) -> Result<Queue, TransportError> {
    loop {
        let started_at = Instant::now();
        let found = require_queue(channel, queue).await?;
        let (elapsed, is_zero) =
            (started_at.elapsed(), found.message_count() == 0 && found.consumer_count() == 0);
        if !is_zero
            || elapsed < SLOW_RESPONSE_THRESHOLD
            || elapsed < SLOW_RESPONSE_THRESHOLD + measure_round_trip(channel, queue).await?
        {
            return Ok(found);
        }
    }
}

/// Returns the number of ready messages in `queue`, which excludes unacknowledged deliveries.
pub(crate) async fn fetch_ready_count(
    channel: &Channel,
    queue: &str,
) -> Result<u32, TransportError> {
    Ok(fetch_queue_stats(channel, queue).await?.message_count())
}

/// Measures the network round trip, as the fastest of three calls that involve no queue.
async fn measure_round_trip(channel: &Channel, queue: &str) -> Result<Duration, TransportError> {
    let mut min_round_trip = Duration::MAX;
    for _ in 0..3 {
        let (started_at, flow) = (Instant::now(), ChannelFlowOptions { active: true });
        let response = channel.channel_flow(flow).await;
        response.map_err(|error| map_error(format!("count queue `{queue}`"), &error))?;
        min_round_trip = min_round_trip.min(started_at.elapsed());
    }
    Ok(min_round_trip)
}
