//! Creates or verifies a whole topology.

use surebus_core::transport::{Provisioning, Topology, TransportError};

use super::{
    exchanges::{check_attached_types, declare_topic},
    queues::provision_queues,
    subscriptions::provision_subscriptions,
};
use crate::{client::queue_stats::require_queue, connection::AdminConnection};

pub(crate) async fn provision_topology(
    admin: &AdminConnection,
    topology: &Topology,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let channel = admin.open_channel().await?;
    for topic in &topology.topics {
        declare_topic(&channel, topic.as_str(), mode).await?;
    }
    for endpoint in &topology.endpoints {
        provision_queues(admin, endpoint, admin.config().queue_type, mode).await?;
        for queue in &endpoint.attached_queues {
            require_queue(&channel, queue).await?;
        }
        check_attached_types(admin, endpoint).await?;
        provision_subscriptions(admin, endpoint, mode).await?;
    }
    Ok(())
}
