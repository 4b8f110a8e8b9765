//! Passes records to the shared producer.

use rdkafka::{
    error::RDKafkaErrorCode as Code,
    producer::{BaseRecord, Producer as _},
};
use surebus_core::transport::{Confirmation, ErrorKind, SendPermit, TransportError};
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    connection::{Clients, PendingSend},
    error::{build_write_error, extract_error_code},
    mapping::Record,
};

/// Which partition a record goes to.
#[derive(Clone, Copy)]
pub(crate) enum Partitioning {
    ByKey,
    /// Partition 0, so that the topic has a total order even if partitions are added.
    First,
}

/// Passes `record` to the producer, without waiting for a send permit.
pub(crate) fn enqueue_record(
    clients: &Clients,
    topic: &str,
    partitioning: Partitioning,
    record: Record<'_>,
) -> Result<Confirmation, TransportError> {
    produce_record(clients, topic, partitioning, record, None, None, false)
}

pub(crate) fn produce_record(
    clients: &Clients,
    topic: &str,
    partitioning: Partitioning,
    record: Record<'_>,
    permit: Option<SendPermit>,
    batch_permit: Option<OwnedSemaphorePermit>,
    fits_any_endpoint: bool,
) -> Result<Confirmation, TransportError> {
    let producer = clients.producer()?;
    let producer_state = &producer.context().listener;
    // `Clients::close` waits for every send that holds a permit.
    let permit = permit.or_else(|| clients.send_limiter.try_acquire(record.bytes));
    let (confirmer, confirmation) = Confirmation::channel();
    let pending = PendingSend {
        confirmer,
        bytes: record.bytes,
        fits_any_endpoint,
        _permit: permit,
        _batch_permit: batch_permit,
    };
    let result = producer.send(BaseRecord {
        topic,
        partition: matches!(partitioning, Partitioning::First).then_some(0),
        payload: record.value,
        key: record.key.as_deref(),
        timestamp: None,
        headers: record.headers,
        delivery_opaque: Box::new(pending),
    });
    let Err((error, _)) = result else { return Ok(confirmation) };
    if extract_error_code(&error) == Code::QueueFull {
        return Err(TransportError::unavailable("the producer's queue is full"));
    }
    producer_state.known_topics.write().remove(topic);
    Err(build_write_error(topic, extract_error_code(&error), ErrorKind::Unavailable))
}
