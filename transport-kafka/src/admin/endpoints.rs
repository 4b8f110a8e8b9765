//! Lists and describes endpoints, and deletes subscriptions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rdkafka::producer::Producer as _;
use surebus_core::transport::{EndpointUsage, Name, TransportError};

use super::diagnosis::diagnose_topics;
use crate::{
    client::{
        checkpoints::Checkpoints,
        metadata::fetch_countable_partitions,
        positions::{fetch_commits, fetch_positions},
        propagation::require_topic,
        reader::Reader,
    },
    connection::{Clients, REQUEST_TIMEOUT, retry_blocking},
    error::convert_error,
    names::{SUBSCRIPTIONS_SUFFIX, Source, build_marker_name},
};

/// Blocks.
pub(crate) fn list_endpoints(clients: &Clients) -> Result<BTreeSet<Name>, TransportError> {
    let metadata = clients.producer()?.client().fetch_metadata(None, REQUEST_TIMEOUT);
    let metadata = metadata.map_err(|error| convert_error("list the topics", &error))?;
    let topics: BTreeSet<_> = metadata.topics().iter().map(|topic| topic.name()).collect();
    let prefixes = topics.iter().filter_map(|topic| topic.strip_suffix(SUBSCRIPTIONS_SUFFIX));
    let names = prefixes.filter_map(|prefix| Name::new(prefix).ok());
    Ok(names.filter(|name| topics.contains(build_marker_name(name).as_str())).collect())
}

pub(crate) async fn describe_endpoint(
    clients: &Arc<Clients>,
    endpoint: &Name,
) -> Result<EndpointUsage, TransportError> {
    let name = endpoint.clone();
    let mut usage = clients.run_blocking(move |clients| fetch_usage(clients, &name)).await?;
    diagnose_topics(clients, endpoint, &mut usage).await?;
    Ok(usage)
}

/// Blocks.
fn fetch_usage(clients: &Clients, endpoint: &Name) -> Result<EndpointUsage, TransportError> {
    require_topic(clients, endpoint.as_str())?;
    let reader = Reader::open(clients, endpoint)?;
    let checkpoints = Checkpoints::read(clients, &reader, endpoint)?;
    let (mut subscriptions, mut partitions) = (BTreeMap::new(), Vec::new());
    for source in checkpoints.sources() {
        partitions.extend(fetch_countable_partitions(clients, &source)?.unwrap_or_default());
        subscriptions.insert(source.topic, 0);
    }
    let positions =
        fetch_positions(clients, &reader.client, endpoint, &partitions, Some(checkpoints))?;
    let mut problems = Vec::new();
    for (partition, position) in partitions.into_iter().zip(positions) {
        problems.extend(position.gap);
        *subscriptions.entry(partition.topic).or_default() +=
            position.commit_state.count_unfinished_before(position.end);
    }
    let mut usage = EndpointUsage::default();
    usage.consumers = Some(count_members(clients, &reader, endpoint)?);
    usage.subscriptions = Some(subscriptions);
    usage.problems = problems;
    Ok(usage)
}

pub(crate) async fn unsubscribe(
    clients: &Arc<Clients>,
    endpoint: &Name,
    topic: &str,
) -> Result<(), TransportError> {
    let (endpoint, topic) = (endpoint.clone(), topic.to_owned());
    let confirmations = clients.run_blocking(move |clients| {
        let reader = Reader::open(clients, &endpoint)?;
        // A member would continue to read the topic, and its next checkpoint would restore the
        // subscription.
        if count_members(clients, &reader, &endpoint)? > 0 {
            return Err(TransportError::refused(format!(
                "endpoint `{endpoint}` cannot be unsubscribed while it runs; stop its instances first"
            )));
        }
        Checkpoints::read(clients, &reader, &endpoint)?.write_tombstones(clients, &endpoint, &topic)
    });
    for confirmation in confirmations.await? {
        confirmation.await?;
    }
    Ok(())
}

/// Blocks.
pub(crate) fn count_members(
    clients: &Clients,
    reader: &Reader,
    endpoint: &Name,
) -> Result<u32, TransportError> {
    // The listing omits a group whose coordinator is down, or that this account may not describe. A
    // fetch of its offsets fails in both cases.
    let first_partition: Vec<_> = Source::input(endpoint).partitions(1).collect();
    retry_blocking(|| fetch_commits(&reader.client, endpoint, first_partition.iter()))?;
    let producer = clients.producer()?;
    let groups = retry_blocking(|| {
        let groups = producer.client().fetch_group_list(Some(endpoint.as_str()), REQUEST_TIMEOUT);
        groups.map_err(|error| convert_error(format!("describe group `{endpoint}`"), &error))
    })?;
    let members: usize = groups.groups().iter().map(|group| group.members().len()).sum();
    Ok(members.try_into().unwrap_or(u32::MAX))
}
