//! Reads the cluster's metadata: brokers, and the leaders and replicas of partitions. Every call
//! blocks.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use rdkafka::{error::RDKafkaErrorCode as Code, metadata::Metadata, producer::Producer as _};
use surebus_core::transport::{ErrorKind, TransportError};

use crate::{
    connection::{Clients, KafkaProducer, PROBE_TOPIC, REQUEST_TIMEOUT, retry_blocking},
    error::{convert_error, convert_error_code},
    names::{Partition, Source},
};

/// How long a count waits for the election of a leader.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(2);
const ELECTION_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct PartitionState {
    pub(crate) index: i32,
    pub(crate) has_leader: bool,
    pub(crate) replica_count: usize,
    pub(crate) in_sync_count: usize,
}

pub(crate) enum TopicState {
    Missing,
    /// This account may not describe the topic, whether it exists or not.
    Unauthorized,
    Present(Vec<PartitionState>),
}

impl TopicState {
    /// `None` if `topic` does not exist. Fails if the account may not describe it.
    fn into_partitions(self, topic: &str) -> Result<Option<Vec<PartitionState>>, TransportError> {
        match self {
            Self::Missing => Ok(None),
            Self::Unauthorized => {
                Err(convert_error_code(describe_lookup(topic), Code::TopicAuthorizationFailed))
            }
            Self::Present(states) => Ok(Some(states)),
        }
    }
}

fn fetch_metadata(clients: &Clients, topic: Option<&str>) -> Result<Metadata, TransportError> {
    let metadata = clients.producer()?.client().fetch_metadata(topic, REQUEST_TIMEOUT);
    metadata.map_err(|error| convert_error("read the cluster's metadata", &error))
}

/// Makes one metadata request for `topic`, to an arbitrary broker.
fn request_topic_state(
    producer: &KafkaProducer,
    topic: &str,
) -> Result<TopicState, TransportError> {
    let metadata = producer.client().fetch_metadata(Some(topic), REQUEST_TIMEOUT);
    let metadata = match metadata.map_err(|error| convert_error(describe_lookup(topic), &error)) {
        Err(error) if error.kind() == ErrorKind::Missing => return Ok(TopicState::Missing),
        result => result?,
    };
    let Some(entry) = metadata.topics().first() else { return Ok(TopicState::Missing) };
    let states = entry.partitions().iter().map(|partition| PartitionState {
        index: partition.id(),
        has_leader: partition.leader() >= 0,
        replica_count: partition.replicas().len(),
        in_sync_count: partition.isr().len(),
    });
    match entry.error().map(|code| convert_error_code(describe_lookup(topic), code.into())) {
        None => Ok(TopicState::Present(states.collect())),
        Some(error) if error.kind() == ErrorKind::Missing => Ok(TopicState::Missing),
        Some(error) if error.is_access_denied() => Ok(TopicState::Unauthorized),
        Some(error) => Err(error),
    }
}

fn describe_lookup(topic: &str) -> String {
    format!("find topic `{topic}`")
}

pub(crate) fn fetch_topic_state(
    clients: &Clients,
    topic: &str,
) -> Result<TopicState, TransportError> {
    // Fails immediately if the status is `Down`.
    clients.producer()?;
    retry_blocking(|| request_topic_state(&*clients.producer()?, topic))
}

/// The partition count of `topic`, or `None` if the broker that responds does not know it. In that
/// case the next send to `topic` looks it up again.
pub(crate) fn fetch_partition_count(
    clients: &Clients,
    topic: &str,
) -> Result<Option<i32>, TransportError> {
    let producer = clients.producer()?;
    let state = retry_blocking(|| request_topic_state(&producer, topic))?;
    let Some(states) = state.into_partitions(topic)? else {
        producer.context().listener.known_topics.write().remove(topic);
        return Ok(None);
    };
    Ok(Some(states.len().try_into().unwrap_or(i32::MAX)))
}

/// `None` if `topic` does not exist.
pub(crate) fn fetch_partition_states(
    clients: &Clients,
    topic: &str,
) -> Result<Option<Vec<PartitionState>>, TransportError> {
    fetch_topic_state(clients, topic)?.into_partitions(topic)
}

/// The description of the first partition in `states` that has no leader.
pub(crate) fn describe_leaderless(topic: &str, states: &[PartitionState]) -> Option<String> {
    let index = states.iter().find(|state| !state.has_leader)?.index;
    Some(format!(
        "partition {index} of topic `{topic}` has no leader, so its records cannot be read or \
         counted; start a broker that holds a replica"
    ))
}

/// The partitions of `source`, or `None` if it does not exist. Fails as `Unknown` if one has no leader.
pub(crate) fn fetch_countable_partitions(
    clients: &Clients,
    source: &Source,
) -> Result<Option<Vec<Partition>>, TransportError> {
    let partition_count = count_readable_partitions(clients, &source.topic)?;
    Ok(partition_count.map(|count| source.partitions(count).collect()))
}

/// `None` if `topic` does not exist. Fails as `Unknown` if a partition has no leader.
pub(crate) fn count_readable_partitions(
    clients: &Clients,
    topic: &str,
) -> Result<Option<i32>, TransportError> {
    let started_at = Instant::now();
    loop {
        let Some(states) = fetch_partition_states(clients, topic)? else { return Ok(None) };
        match describe_leaderless(topic, &states) {
            None => return Ok(Some(states.len().try_into().unwrap_or(i32::MAX))),
            Some(cause) if started_at.elapsed() >= ELECTION_TIMEOUT => {
                return Err(TransportError::unknown(cause));
            }
            Some(_) => thread::sleep(ELECTION_POLL_INTERVAL),
        }
    }
}

/// `None` if the cluster reports no id.
pub(crate) fn fetch_cluster_id(clients: &Clients) -> Result<Option<String>, TransportError> {
    // The client's `fetch_cluster_id` also returns `None` during an outage.
    fetch_metadata(clients, Some(PROBE_TOPIC))?;
    Ok(clients.producer()?.client().fetch_cluster_id(REQUEST_TIMEOUT))
}

/// The ids of the brokers that are up.
pub(crate) fn fetch_broker_ids(clients: &Clients) -> Result<Vec<i32>, TransportError> {
    Ok(fetch_metadata(clients, Some(PROBE_TOPIC))?
        .brokers()
        .iter()
        .map(|broker| broker.id())
        .collect())
}

/// Counts the brokers that are up, and those that are down and hold a replica.
pub(crate) fn count_brokers(clients: &Clients) -> Result<usize, TransportError> {
    let mut metadata = fetch_metadata(clients, Some(PROBE_TOPIC))?;
    if metadata.topics().iter().all(|topic| topic.partitions().is_empty()) {
        // No group has committed yet, or this account may not describe the topic of offsets.
        metadata = fetch_metadata(clients, None)?;
    }
    let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
    let replica_ids = partitions.flat_map(|partition| partition.replicas()).copied();
    let live_ids = metadata.brokers().iter().map(|broker| broker.id());
    Ok(live_ids.chain(replica_ids).collect::<BTreeSet<_>>().len())
}
