//! Deletes endpoints and topics.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rdkafka::{
    Offset,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use surebus_core::transport::{Name, QueueKind, Topology, TransportError};
use tokio::time::timeout;

use super::{counts::count_unfinished, endpoints::count_members};
use crate::{
    client::{
        admin_requests::{await_admin_result, build_admin_options, require_admin_client},
        offsets::{build_partition_list, fetch_bounds},
        propagation::{find_missing_topics, require_topic, wait_until_deleted},
        reader::Reader,
        topic_settings::fetch_settings,
    },
    connection::{Clients, REQUEST_TIMEOUT},
    error::{build_missing_topic_error, convert_error, convert_error_code, extract_error_code},
    names::{Partition, Role, TopicKind, list_endpoint_topics},
    provision::{
        fence::{DELETION_TIMEOUT, Fence},
        ownership::{Owner, find_owner, has_marker, is_external},
    },
    scan::count_parked,
};

/// Leaves time to lift the fence before the bus cancels the call, which it does after 30 s.
const FENCED_COUNT_TIMEOUT: Duration = Duration::from_secs(20);

/// Deletes all of `topology` except the topics that only share a name with a part of it.
pub(crate) async fn remove_topology(
    clients: &Arc<Clients>,
    topology: &Topology,
) -> Result<(), TransportError> {
    require_admin_client(clients)?;
    let (mut names, mut groups) = (Vec::new(), Vec::new());
    for endpoint in &topology.endpoints {
        let owned_topics = find_owned_topics(clients, &endpoint.name).await?;
        groups.extend((!owned_topics.is_empty()).then_some(&endpoint.name));
        names.extend(owned_topics.into_iter().map(|(topic, _)| topic));
    }
    for topic in &topology.topics {
        if !matches!(find_owner(clients, topic.as_str()).await?, Owner::Endpoint) {
            names.push(topic.to_string());
        }
    }
    names.sort_unstable();
    names.dedup();
    delete_topics(clients, &names, 2 * REQUEST_TIMEOUT).await?;
    wait_until_deleted(clients, names).await;
    for group in groups {
        delete_group(clients, group).await?;
    }
    Ok(())
}

pub(crate) async fn remove_if_empty(
    clients: &Arc<Clients>,
    endpoint: &Name,
) -> Result<bool, TransportError> {
    require_admin_client(clients)?;
    let mut owned_topics = find_owned_topics(clients, endpoint).await?;
    if owned_topics.is_empty() {
        return Err(build_missing_topic_error(endpoint.as_str()));
    }
    // A running instance must not be fenced.
    let name = endpoint.clone();
    if clients
        .run_blocking(move |clients| count_members(clients, &Reader::open(clients, &name)?, &name))
        .await?
        > 0
    {
        return Ok(false);
    }
    let names: Vec<_> = owned_topics.iter().map(|(topic, _)| topic.clone()).collect();
    owned_topics.retain(|(_, kind)| kind.holds_messages());
    let mut fence =
        Fence::acquire(clients, endpoint, owned_topics.clone(), Some(fastrand::u64(..))).await?;

    let fence_and_count = async {
        fence.enable().await?;
        let name = endpoint.clone();
        if !clients.run_blocking(move |clients| is_unused(clients, &name, &owned_topics)).await? {
            return Ok(false);
        }
        fence.authorize_deletion().await.map(|()| true)
    };
    let result = match timeout(FENCED_COUNT_TIMEOUT, fence_and_count).await {
        Ok(Ok(true)) => delete_topics(clients, &names, DELETION_TIMEOUT).await.map(|()| true),
        Ok(result) => result,
        Err(_) => Err(TransportError::unknown(format!(
            "endpoint `{endpoint}` is not removed, because its topics were not fenced and counted \
             within {FENCED_COUNT_TIMEOUT:?}; try again"
        ))),
    };
    if !matches!(result, Ok(true)) {
        fence.lift().await.map_err(|error| {
            let advice = format!("provision endpoint `{endpoint}`, which may still be fenced");
            TransportError::new(error.kind(), format!("{error}; then {advice}"))
        })?;
        return result;
    }
    let ((), result) =
        tokio::join!(wait_until_deleted(clients, names), delete_group(clients, endpoint));
    result.map(|()| true)
}

/// The topics that exist and were created for `endpoint`.
async fn find_owned_topics(
    clients: &Arc<Clients>,
    endpoint: &Name,
) -> Result<Vec<(String, TopicKind)>, TransportError> {
    let missing_topics = find_missing_topics(clients, list_endpoint_topics(endpoint)).await?;
    if !has_marker(endpoint, &missing_topics) {
        return Ok(Vec::new());
    }
    let settings = fetch_settings(clients, &[(endpoint.to_string(), TopicKind::Endpoint)]).await?;
    let is_input_external = settings.iter().any(is_external);
    if is_input_external {
        tracing::warn!(topic = %endpoint, "this topic was not created for its endpoint, and is not deleted");
    }
    let mut owned_topics = list_endpoint_topics(endpoint);
    owned_topics.retain(|topic| !missing_topics.contains(topic));
    owned_topics.retain(|(_, kind)| !(is_input_external && *kind == TopicKind::Endpoint));
    Ok(owned_topics)
}

/// Whether `endpoint` has no message and no consumer. Blocks.
fn is_unused(
    clients: &Clients,
    endpoint: &Name,
    fenced_topics: &[(String, TopicKind)],
) -> Result<bool, TransportError> {
    let reader = Reader::open(clients, endpoint)?;
    Ok(is_fully_replicated(clients, endpoint, fenced_topics)?
        && count_unfinished(clients, &reader, endpoint)? == 0
        && count_parked(clients, endpoint, QueueKind::Error)? == 0
        && count_parked(clients, endpoint, QueueKind::Skipped)? == 0
        && count_members(clients, &reader, endpoint)? == 0)
}

/// Whether every record of `topics` is visible to a count. Blocks.
///
/// A record that a leader took before the fence is counted only once it is replicated, and its send is
/// confirmed then. A fetch of the offset after the visible end is out of range only if there is none.
fn is_fully_replicated(
    clients: &Clients,
    endpoint: &Name,
    topics: &[(String, TopicKind)],
) -> Result<bool, TransportError> {
    let mut partitions = Vec::new();
    for (topic, _) in topics {
        let build_partition = |index| Partition { topic: topic.clone(), index, role: Role::Input };
        partitions.extend((0..require_topic(clients, topic)?).map(build_partition));
    }
    let client = Reader::open(clients, endpoint)?.client;
    let ends = fetch_bounds(&client, &partitions, Offset::End)?;
    let read_error =
        |error| convert_error(format!("read the topics of endpoint `{endpoint}`"), &error);
    let beyond_ends = ends.into_iter().map(|end| Offset::Offset(end.saturating_add(1)));
    let assignment =
        build_partition_list(partitions.iter().zip(beyond_ends)).map_err(read_error)?;
    client.incremental_assign(&assignment).map_err(read_error)?;

    let (started_at, mut out_of_range_count) = (Instant::now(), 0);
    while out_of_range_count < partitions.len() {
        match client.poll(Duration::from_millis(100)) {
            Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => return Ok(false),
            Some(Err(error)) if extract_error_code(&error) == Code::AutoOffsetReset => {
                out_of_range_count += 1
            }
            Some(Err(error)) => return Err(read_error(error)),
            None if started_at.elapsed() >= REQUEST_TIMEOUT => return Ok(false),
            None => {}
        }
    }
    Ok(true)
}

async fn delete_topics(
    clients: &Arc<Clients>,
    names: &[String],
    request_timeout: Duration,
) -> Result<(), TransportError> {
    if names.is_empty() {
        return Ok(());
    }
    let (admin, names) =
        (require_admin_client(clients)?, Vec::from_iter(names.iter().map(String::as_str)));
    let options = build_admin_options()
        .request_timeout(Some(request_timeout))
        .operation_timeout(Some(request_timeout));
    let request = admin.delete_topics(&names, &options);
    for result in await_admin_result(clients, &admin, "delete topics", request).await? {
        match result {
            Ok(_) | Err((_, Code::UnknownTopicOrPartition)) => {}
            Err((topic, code)) => {
                return Err(convert_error_code(format!("delete topic `{topic}`"), code));
            }
        }
    }
    Ok(())
}

/// Otherwise the next endpoint of that name would inherit the group's offsets in shared topics.
/// They expire automatically and skip nothing, so a refusal is ignored.
async fn delete_group(clients: &Arc<Clients>, endpoint: &Name) -> Result<(), TransportError> {
    let admin = require_admin_client(clients)?;
    let request = admin.delete_groups(&[endpoint.as_str()], &build_admin_options());
    let _ = await_admin_result(clients, &admin, "delete a group", request).await;
    Ok(())
}
