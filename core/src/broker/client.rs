use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use super::{holds::PublishHolds, problems::DestinationProblems};
use crate::{
    capability::Capabilities,
    error::TransportError,
    message::Name,
    runtime::{BROKER_CALL_TIMEOUT, call_broker, call_broker_with_timeout},
    transport::{EndpointSpec, Provisioning, QueueKind, Topology, Transport, TransportAdmin},
};

/// A bus's view of its broker: the transport, what the bus can do on it, and the state of its topology
/// and destinations.
pub(crate) struct Broker {
    pub(crate) transport: Arc<dyn Transport>,
    /// The transport's capabilities, plus those that the outbox and the claim check add.
    pub(crate) capabilities: Capabilities,
    pub(crate) provisioning: Provisioning,
    pub(crate) publish_holds: PublishHolds,
    pub(crate) destination_problems: DestinationProblems,
    is_provisioned: AtomicBool,
    is_closed: AtomicBool,
}

impl Broker {
    pub(crate) fn new(
        transport: Arc<dyn Transport>,
        capabilities: Capabilities,
        provisioning: Provisioning,
    ) -> Self {
        Self {
            transport,
            capabilities,
            provisioning,
            publish_holds: PublishHolds::default(),
            destination_problems: DestinationProblems::default(),
            is_provisioned: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        }
    }

    pub(crate) fn admin(&self) -> &dyn TransportAdmin {
        self.transport.admin()
    }

    /// Whether the bus's topology has been provisioned. Before that, a publish would miss subscribers.
    pub(crate) fn is_provisioned(&self) -> bool {
        self.is_provisioned.load(Ordering::Acquire)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// Connects and provisions. Both are repeated after every outage, because the broker that comes
    /// back may be empty.
    pub(crate) async fn connect(&self, topology: &Topology) -> Result<(), TransportError> {
        call_broker(self.transport.connect()).await?;
        self.provision(topology).await?;
        self.is_provisioned.store(true, Ordering::Release);
        Ok(())
    }

    /// Fails all further sends, waits for those in flight, and disconnects.
    pub(crate) async fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.transport.close().await;
    }

    /// Creates or verifies `topology`, according to [`provisioning`](Self::provisioning).
    pub(crate) async fn provision(&self, topology: &Topology) -> Result<(), TransportError> {
        call_broker_for_topology(topology, self.admin().provision(topology, self.provisioning))
            .await?;
        self.publish_holds.record_topology(topology);
        Ok(())
    }

    /// Provisions one endpoint again, after a part of it was deleted.
    pub(crate) async fn restore_endpoint(&self, spec: &EndpointSpec) -> Result<(), TransportError> {
        self.provision(&Topology::from_endpoints(vec![spec.clone()])).await
    }

    pub(crate) async fn count_messages(
        &self,
        endpoint: &Name,
        queue: QueueKind,
    ) -> Result<u64, TransportError> {
        call_broker(self.admin().count_messages(endpoint, queue)).await
    }

    /// Counts the messages in the input and quarantine queues.
    pub(crate) async fn count_waiting(&self, endpoint: &Name) -> Result<u64, TransportError> {
        let input_count = self.count_messages(endpoint, QueueKind::Input).await?;
        Ok(input_count + self.count_messages(endpoint, QueueKind::Quarantine).await?)
    }

    pub(crate) async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        call_broker(self.admin().count_delayed(endpoint)).await
    }
}

/// Like [`call_broker`], with one timeout for each endpoint of `topology`.
pub(crate) async fn call_broker_for_topology(
    topology: &Topology,
    call: impl Future<Output = Result<(), TransportError>>,
) -> Result<(), TransportError> {
    let endpoint_count = u32::try_from(topology.endpoints.len()).unwrap_or(u32::MAX);
    call_broker_with_timeout(BROKER_CALL_TIMEOUT.saturating_mul(endpoint_count.max(1)), call).await
}
