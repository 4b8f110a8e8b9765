//! Deletes the entities of a topology, with their messages.

use futures_util::future::try_join_all;
use surebus_core::transport::{Name, Topology, TransportError};

use crate::{
    client::management::ManagementClient,
    names::{self, ALL_QUEUES},
};

pub(crate) async fn delete_topology(
    management: &ManagementClient,
    topology: &Topology,
) -> Result<(), TransportError> {
    let subscriptions =
        topology.endpoints.iter().flat_map(names::list_subscriptions).map(|(_, path)| path);
    let topics = topology.topics.iter().map(Name::to_string);
    let queues = topology
        .endpoints
        .iter()
        .flat_map(|spec| ALL_QUEUES.map(|queue_kind| queue_kind.name(&spec.name)));
    let stages: [Vec<_>; 3] = [subscriptions.collect(), topics.collect(), queues.collect()];
    for paths in stages {
        try_join_all(paths.into_iter().map(|path| delete_entity(management, path))).await?;
    }
    Ok(())
}

async fn delete_entity(management: &ManagementClient, path: String) -> Result<(), TransportError> {
    management
        .delete(&path)
        .await
        .map_err(|error| error.to_transport_error(format_args!("delete `{path}`")))
}
