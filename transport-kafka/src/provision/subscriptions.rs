//! Starts an endpoint's subscriptions.

use std::{sync::Arc, time::SystemTime};

use rdkafka::Offset;
use surebus_core::transport::{EndpointSpec, TransportError};

use crate::{
    client::{
        checkpoints::{Checkpoints, write_checkpoint},
        offsets::fetch_offsets,
        propagation::require_topic,
        reader::Reader,
    },
    connection::Clients,
    names::{Partition, list_declared_sources},
};

/// Writes the initial checkpoints of each new subscription.
pub(crate) async fn start_subscriptions(
    clients: &Arc<Clients>,
    endpoint: &EndpointSpec,
) -> Result<(), TransportError> {
    let (name, sources) = (endpoint.name.clone(), list_declared_sources(endpoint));
    if sources.is_empty() {
        return Ok(());
    }
    let request = clients.run_blocking(move |clients| {
        let mut partitions = Vec::new();
        for source in &sources {
            partitions.extend(source.partitions(require_topic(clients, &source.topic)?));
        }
        let reader = Reader::open(clients, &name)?;
        // If two instances race, the later checkpoint wins. Each fetches its offsets before it
        // looks for the other's checkpoint, so even the later one precedes every record that was
        // published after either instance had started.
        let time = SystemTime::now();
        let start_offset =
            if clients.config.from_beginning { Offset::Beginning } else { Offset::End };
        let starts = fetch_offsets(
            &reader.client,
            partitions.iter().map(|partition| (partition, start_offset)),
        )?;
        let existing: Vec<_> = Checkpoints::read(clients, &reader, &name)?.sources().collect();
        let is_new =
            |partition: &Partition| existing.iter().all(|source| source.topic != partition.topic);
        // In reverse order, so that the checkpoint that denotes the subscription is written last.
        let new_partitions =
            partitions.iter().zip(starts).rev().filter(|(partition, _)| is_new(partition));
        new_partitions
            .map(|(partition, start)| {
                write_checkpoint(clients, &name, partition, start.unwrap_or(0), time)
            })
            .collect()
    });
    let confirmations: Vec<_> = request.await?;
    for confirmation in confirmations {
        confirmation.await?;
    }
    Ok(())
}
