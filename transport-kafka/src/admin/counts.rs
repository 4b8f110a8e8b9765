//! Counts an endpoint's messages. Every function that is not `async` blocks.

use std::sync::Arc;

use surebus_core::transport::{Name, QueueKind, TransportError};

use crate::{
    client::{
        checkpoints::Checkpoints, metadata::fetch_countable_partitions, positions::fetch_positions,
        reader::Reader,
    },
    connection::Clients,
    error::build_missing_topic_error,
    names::{Partition, Source},
    scan::count_parked,
};

pub(crate) async fn count_messages(
    clients: &Arc<Clients>,
    endpoint: &Name,
    queue: QueueKind,
) -> Result<u64, TransportError> {
    let endpoint = endpoint.clone();
    let count = move |clients: &Clients| match queue {
        QueueKind::Input => count_waiting(clients, &endpoint),
        QueueKind::Quarantine => count_sources(clients, &endpoint, [Source::quarantine(&endpoint)]),
        QueueKind::Error | QueueKind::Skipped | QueueKind::Fault => {
            count_parked(clients, &endpoint, queue)
        }
    };
    clients.run_blocking(count).await
}

pub(crate) async fn count_delayed(
    clients: &Arc<Clients>,
    endpoint: &Name,
) -> Result<u64, TransportError> {
    let endpoint = endpoint.clone();
    let count =
        move |clients: &Clients| count_sources(clients, &endpoint, Source::delays(&endpoint));
    clients.run_blocking(count).await
}

/// Counts the unfinished records of `sources`.
fn count_sources(
    clients: &Clients,
    endpoint: &Name,
    sources: impl IntoIterator<Item = Source>,
) -> Result<u64, TransportError> {
    let partitions = fetch_own_partitions(clients, sources)?;
    count_in_partitions(clients, &Reader::open(clients, endpoint)?, endpoint, &partitions, None)
}

/// Counts the unfinished records in the input topic and in every subscribed topic.
fn count_waiting(clients: &Clients, endpoint: &Name) -> Result<u64, TransportError> {
    let partitions = fetch_own_partitions(clients, [Source::input(endpoint)])?;
    count_with_subscriptions(clients, &Reader::open(clients, endpoint)?, endpoint, partitions)
}

/// Counts the records of `endpoint` that are waiting, delayed or quarantined.
pub(crate) fn count_unfinished(
    clients: &Clients,
    reader: &Reader,
    endpoint: &Name,
) -> Result<u64, TransportError> {
    let sources = [Source::input(endpoint), Source::quarantine(endpoint)];
    let partitions =
        fetch_own_partitions(clients, sources.into_iter().chain(Source::delays(endpoint)))?;
    count_with_subscriptions(clients, reader, endpoint, partitions)
}

fn fetch_own_partitions(
    clients: &Clients,
    sources: impl IntoIterator<Item = Source>,
) -> Result<Vec<Partition>, TransportError> {
    let mut partitions = Vec::new();
    for source in sources {
        let source_partitions = fetch_countable_partitions(clients, &source)?;
        partitions
            .extend(source_partitions.ok_or_else(|| build_missing_topic_error(&source.topic))?);
    }
    Ok(partitions)
}

fn count_with_subscriptions(
    clients: &Clients,
    reader: &Reader,
    endpoint: &Name,
    mut partitions: Vec<Partition>,
) -> Result<u64, TransportError> {
    let checkpoints = Checkpoints::read(clients, reader, endpoint)?;
    for source in checkpoints.sources() {
        partitions.extend(fetch_countable_partitions(clients, &source)?.unwrap_or_default());
    }
    count_in_partitions(clients, reader, endpoint, &partitions, Some(checkpoints))
}

fn count_in_partitions(
    clients: &Clients,
    reader: &Reader,
    endpoint: &Name,
    partitions: &[Partition],
    checkpoints: Option<Checkpoints>,
) -> Result<u64, TransportError> {
    let positions = fetch_positions(clients, &reader.client, endpoint, partitions, checkpoints)?;
    Ok(positions
        .iter()
        .map(|position| position.commit_state.count_unfinished_before(position.end))
        .sum())
}
