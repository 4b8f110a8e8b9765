//! Reads an endpoint's topics and offsets without joining its group. Every call blocks.

use std::{
    ops::{ControlFlow, Range},
    time::{Duration, Instant},
};

use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::BorrowedMessage,
};
use surebus_core::transport::{Name, TransportError};

use super::{
    consumer::{KafkaConsumer, create_consumer},
    offsets::fetch_offset_range,
    propagation::require_topic,
};
use crate::{
    config::Purpose,
    connection::{Clients, DropOnThread, REQUEST_TIMEOUT},
    error::{convert_error, extract_error_code},
};

pub(crate) struct Reader {
    pub(crate) client: DropOnThread<KafkaConsumer>,
}

impl Reader {
    pub(crate) fn open(clients: &Clients, endpoint: &Name) -> Result<Self, TransportError> {
        let client = create_consumer(clients, Purpose::Inspect(endpoint))?;
        Ok(Self { client: DropOnThread::new(client, &clients.threads)? })
    }

    /// The start and end offsets of partition 0 of `topic`.
    pub(crate) fn fetch_offset_range(
        &self,
        clients: &Clients,
        topic: &str,
    ) -> Result<Range<i64>, TransportError> {
        require_topic(clients, topic)?;
        fetch_offset_range(self.client.client(), topic, 0)
    }

    /// Calls `visit` for each record of partition 0 of `topic` whose offset is in `range`.
    pub(crate) fn read(
        &self,
        topic: &str,
        range: Range<i64>,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> ControlFlow<()>,
    ) -> Result<(), TransportError> {
        if range.is_empty() {
            return Ok(());
        }
        let read_error = |error| convert_error(format!("read topic `{topic}`"), &error);
        let seek_to = |offset| {
            let mut list = TopicPartitionList::new();
            list.add_partition_offset(topic, 0, offset)?;
            self.client.incremental_unassign(&self.client.assignment()?)?;
            self.client.incremental_assign(&list)
        };
        seek_to(Offset::Offset(range.start)).map_err(read_error)?;
        let mut last_record_at = Instant::now();
        while last_record_at.elapsed() < REQUEST_TIMEOUT {
            match self.client.poll(Duration::from_millis(100)) {
                Some(Ok(record)) => {
                    let offset = record.offset();
                    if offset >= range.end || visit(&record).is_break() || offset + 1 == range.end {
                        return Ok(());
                    }
                    last_record_at = Instant::now();
                }
                Some(Err(KafkaError::PartitionEOF(_))) => return Ok(()),
                // Retention has deleted the next record.
                Some(Err(error)) if extract_error_code(&error) == Code::AutoOffsetReset => {
                    seek_to(Offset::Beginning).map_err(read_error)?;
                }
                Some(Err(error)) if extract_error_code(&error) != Code::BrokerTransportFailure => {
                    return Err(read_error(error));
                }
                Some(Err(_)) | None => {}
            }
        }
        Err(TransportError::unavailable(format!("cannot read topic `{topic}`: no broker responds")))
    }
}
