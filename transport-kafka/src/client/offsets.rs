//! Looks up the offsets of a partition at its leader. Every call blocks.

use std::{ops::Range, time::Duration};

use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    client::Client,
    consumer::Consumer,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
};
use surebus_core::transport::{ErrorKind, TransportError};

use super::consumer::KafkaConsumer;
use crate::{
    connection::{REQUEST_TIMEOUT, retry_blocking},
    error::{convert_error, extract_error_code},
    names::Partition,
};

/// Short, so that there is time to try another broker if one does not respond.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

/// The start and end offsets of partition `index` of `topic`.
pub(crate) fn fetch_offset_range<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    index: i32,
) -> Result<Range<i64>, TransportError> {
    let (start, end) = retry_blocking(|| {
        let watermarks = client.fetch_watermarks(topic, index, REQUEST_TIMEOUT);
        watermarks.map_err(|error| handle_lookup_error(client, topic, &error))
    })?;
    Ok(start..end)
}

/// Prepares `client` for a retry of a lookup in `topic`, and converts `error`.
///
/// librdkafka takes leaders from its cache. If a lagging broker has reported the topic as unknown, or a
/// partition as leaderless, every lookup fails on that entry until the metadata is requested again.
pub(crate) fn handle_lookup_error<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    error: &KafkaError,
) -> TransportError {
    let converted = convert_error(format!("find the offsets of topic `{topic}`"), error);
    let is_missing = converted.kind() == ErrorKind::Missing;
    if is_missing || extract_error_code(error) == Code::LeaderNotAvailable {
        let _ = client.fetch_metadata(Some(topic), REFRESH_TIMEOUT);
    }
    // The topic is known to exist, so a broker that reports it as missing has stale metadata.
    if is_missing { TransportError::unavailable(converted.to_string()) } else { converted }
}

pub(crate) fn build_partition_list<'a>(
    offsets: impl IntoIterator<Item = (&'a Partition, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition(&partition.topic, partition.index).set_offset(offset)?;
    }
    Ok(list)
}

/// Resolves each query, which is `Beginning`, `End` or a timestamp, to an offset. The result is
/// `None` if the partition has no such offset.
pub(crate) fn fetch_offsets<'a>(
    client: &KafkaConsumer,
    queries: impl Iterator<Item = (&'a Partition, Offset)> + Clone,
) -> Result<Vec<Option<i64>>, TransportError> {
    let Some((first, _)) = queries.clone().next() else { return Ok(Vec::new()) };
    let handle_error = |topic: &str, error| handle_lookup_error(client.client(), topic, &error);
    retry_blocking(|| {
        let response = build_partition_list(queries.clone())
            .and_then(|list| client.offsets_for_times(list, REQUEST_TIMEOUT));
        let response = response.map_err(|error| handle_error(&first.topic, error))?;
        let mut offsets = Vec::new();
        for element in response.elements() {
            element.error().map_err(|error| handle_error(element.topic(), error))?;
            offsets.push(element.offset().to_raw().filter(|offset| *offset >= 0));
        }
        Ok(offsets)
    })
}

/// The `Offset::Beginning` or the `Offset::End` of each of `partitions`.
pub(crate) fn fetch_bounds(
    client: &KafkaConsumer,
    partitions: &[Partition],
    bound: Offset,
) -> Result<Vec<i64>, TransportError> {
    let results = fetch_offsets(client, partitions.iter().map(|partition| (partition, bound)))?;
    let require_offset = |(partition, offset): (&Partition, Option<i64>)| {
        offset.ok_or_else(|| {
            TransportError::unknown(format!("the broker reports no offsets for {partition}"))
        })
    };
    partitions.iter().zip(results).map(require_offset).collect()
}

#[cfg(test)]
mod tests {
    use rdkafka::{
        ClientConfig,
        consumer::{BaseConsumer, Consumer},
        mocking::MockCluster,
        types::RDKafkaRespErr::*,
    };

    use super::*;

    #[test]
    fn an_offset_lookup_recovers_from_a_cached_unknown_topic_error() {
        // This initializes OpenSSL without its exit handler. It does not connect.
        crate::Kafka::from_url("kafka://127.0.0.1").unwrap();
        let cluster = MockCluster::new(1).unwrap();
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers());
        let consumer: BaseConsumer = config.create().unwrap();
        // Entries expire in the order of their insertion, so this one keeps the next in the cache.
        cluster.create_topic("billing", 1, 1).unwrap();
        fetch_offset_range(consumer.client(), "billing", 0).unwrap();

        cluster.create_topic("orders", 1, 1).unwrap();
        cluster.topic_error("orders", RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART).unwrap();
        consumer.fetch_watermarks("orders", 0, REQUEST_TIMEOUT).unwrap_err();
        cluster.topic_error("orders", RD_KAFKA_RESP_ERR_NO_ERROR).unwrap();
        assert_eq!(fetch_offset_range(consumer.client(), "orders", 0).unwrap(), 0..0);
    }
}
