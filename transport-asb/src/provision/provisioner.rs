//! Selects how a topology is provisioned or verified, by the mode and the rights of the bus.

use std::sync::Arc;

use surebus_core::transport::{EndpointSpec, Provisioning, Topology, TransportError};

use super::{
    discovery::EntityDiscovery,
    ensure::ensure_topology,
    restore::{Inspections, Restorer},
    subscribers::SubscriberCache,
    verify::verify_links,
};
use crate::{
    client::{Entity, LockedReceiver, management::ManagementClient},
    connection::ConnectionManager,
    names,
};

pub(crate) struct Provisioner {
    connections: Arc<ConnectionManager>,
    management: Arc<ManagementClient>,
    discovery: Arc<EntityDiscovery>,
    subscribers: Arc<SubscriberCache>,
    inspections: Inspections,
}

impl Provisioner {
    pub(crate) fn new(
        connections: &Arc<ConnectionManager>,
        management: &Arc<ManagementClient>,
        discovery: &Arc<EntityDiscovery>,
        subscribers: &Arc<SubscriberCache>,
    ) -> Self {
        Self {
            connections: Arc::clone(connections),
            management: Arc::clone(management),
            discovery: Arc::clone(discovery),
            subscribers: Arc::clone(subscribers),
            inspections: Inspections::default(),
        }
    }

    pub(crate) async fn provision(
        &self,
        topology: &Topology,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        names::validate_names(topology)?;
        self.management.set_restricted(mode == Provisioning::Verify);
        self.discovery.record_declared(topology);
        for queue in topology.endpoints.iter().flat_map(|spec| &spec.attached_queues) {
            self.verify_attached_queue(queue).await?;
        }
        match mode {
            Provisioning::Create => {
                ensure_topology(&self.management, self.connections.config(), topology, mode)
                    .await?;
                self.subscribers.clear();
                Ok(())
            }
            Provisioning::Verify => {
                verify_links(&self.connections.get_connection().await?, topology).await
            }
        }
    }

    /// Validates the settings of each entity if this bus has the Manage right. Otherwise it only
    /// attaches links.
    pub(crate) async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        names::validate_names(topology)?;
        let (management, config) = (&self.management, self.connections.config());
        let topics = management.call_if_authorized(management.list("topics")).await;
        match topics.map_err(|error| error.to_transport_error("list the topics"))? {
            Some(_) => ensure_topology(management, config, topology, Provisioning::Verify).await,
            None => verify_links(&self.connections.get_connection().await?, topology).await,
        }
    }

    pub(crate) async fn restore_subscriptions(
        &self,
        spec: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        let (inspections, management) = (&self.inspections, &*self.management);
        let connection = self.connections.get_connection().await?;
        Restorer { inspections, management, connection, spec, mode }.restore_subscriptions().await
    }

    /// Attaches and closes a receiving link that has no credit.
    async fn verify_attached_queue(&self, path: &str) -> Result<(), TransportError> {
        let queue = Entity::new(&self.connections.get_connection().await?, path);
        let mut receiver = LockedReceiver::new(queue, false);
        let started = receiver.start_fetching(0).await;
        started.map_err(|error| error.to_transport_error(format_args!("receive from `{path}`")))?;
        receiver.close().await;
        Ok(())
    }
}
