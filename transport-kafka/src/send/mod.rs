//! Chooses the topic of a message, and starts a confirmed send.

mod lookup;

use std::sync::Arc;

use rdkafka::producer::Producer as _;
use surebus_core::transport::{
    Confirmation, Outgoing, QueueKind, Route, TransportError, build_delay_queue_name,
};

use lookup::verify_topic_exists;

use crate::{
    client::producer::{Partitioning, produce_record},
    config::{COPY_OVERHEAD_BYTES, is_reply_address},
    connection::Clients,
    mapping::{KeySource, encode_record},
};

/// The size of a batch of one record, excluding that record.
const BATCH_OVERHEAD_BYTES: usize = 1024;

pub(crate) async fn send_message(
    clients: &Arc<Clients>,
    message: &Outgoing,
) -> Result<Confirmation, TransportError> {
    let key_source = match message.route {
        Route::Endpoint(_, QueueKind::Error | QueueKind::Skipped | QueueKind::Fault) => {
            KeySource::ParkId
        }
        _ => KeySource::Message,
    };
    let record = encode_record(&message.envelope, key_source)?;
    let fits_input_topic = record.bytes + BATCH_OVERHEAD_BYTES <= clients.config.send_size_limit();
    let auxiliary_topic;
    let (topic, partitioning, endpoint) = match (&message.route, message.delay) {
        (Route::Reply(topic), _) if is_reply_address(topic) => {
            (topic.as_str(), Partitioning::First, None)
        }
        (Route::Reply(other), _) => {
            return Err(TransportError::refused(format!("{other:?} cannot name a reply topic")));
        }
        (Route::Exchange(_), _) => return Err(TransportError::refused("Kafka has no exchanges")),
        (Route::Topic(topic), _) => (topic.as_str(), Partitioning::ByKey, None),
        (Route::Endpoint(name, QueueKind::Input), None) if fits_input_topic => {
            (name.as_str(), Partitioning::ByKey, Some(name))
        }
        (Route::Endpoint(name, queue), delay) => {
            auxiliary_topic = match (delay, queue) {
                (Some(tier), _) => build_delay_queue_name(name, tier),
                // Only a copy of another producer's record is this large. The endpoint also reads
                // its quarantine topic, which has a higher size limit.
                (None, QueueKind::Input) => QueueKind::Quarantine.name(name),
                (None, queue) => queue.name(name),
            };
            (auxiliary_topic.as_str(), Partitioning::First, None)
        }
    };
    let (is_known, batch_limit) = {
        let producer = clients.producer()?;
        let producer_state = &producer.context().listener;
        (producer_state.known_topics.read().contains(topic), producer_state.batch_limits.get(topic))
    };
    if !is_known {
        let is_publish = matches!(message.route, Route::Topic(_));
        Box::pin(verify_topic_exists(clients, topic, endpoint, is_publish)).await?;
    }
    let batch_permit = match batch_limit {
        Some(limit) => Box::pin(limit.acquire(record.bytes)).await,
        None => None,
    };
    let permit = Some(clients.send_limiter.acquire(record.bytes).await);
    let fits_any_endpoint = matches!(message.route, Route::Endpoint(_, QueueKind::Input))
        && record.bytes + BATCH_OVERHEAD_BYTES <= 2 * COPY_OVERHEAD_BYTES;
    produce_record(clients, topic, partitioning, record, permit, batch_permit, fits_any_endpoint)
}
