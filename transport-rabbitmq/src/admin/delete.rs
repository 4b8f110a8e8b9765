//! Deletes bindings, exchanges and queues unconditionally.

use lapin::{ExchangeKind, options::ExchangeDeclareOptions, types::FieldTable};
use surebus_core::transport::{Name, Topology, TransportError};

use crate::{
    client::{queue_stats::require_queue, to_short_string},
    connection::AdminConnection,
    error::map_error,
    names::{MATCH_ALL_KEY, build_queue_declarations},
};

pub(crate) async fn unsubscribe(
    admin: &AdminConnection,
    endpoint: &Name,
    topic: &str,
) -> Result<(), TransportError> {
    // `queue.unbind` succeeds even if the queue or exchange is missing, which would hide a misspelt
    // name.
    let channel = admin.open_channel().await?;
    require_queue(&channel, endpoint.as_str()).await?;
    let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let (queue, exchange, no_arguments) =
        (to_short_string(endpoint.as_str())?, to_short_string(topic)?, FieldTable::default);
    let unbound = async {
        let kind = ExchangeKind::Fanout;
        channel.exchange_declare(exchange.clone(), kind, passive, no_arguments()).await?;
        for key in ["", MATCH_ALL_KEY] {
            channel
                .queue_unbind(queue.clone(), exchange.clone(), key.into(), no_arguments())
                .await?;
        }
        Ok(())
    };
    let operation = format!("unsubscribe `{endpoint}` from topic `{topic}`");
    unbound.await.map_err(|error| map_error(operation, &error))
}

pub(crate) async fn remove_topology(
    admin: &AdminConnection,
    topology: &Topology,
) -> Result<(), TransportError> {
    let channel = admin.open_channel().await?;
    for topic in &topology.topics {
        let deleted =
            channel.exchange_delete(to_short_string(topic.as_str())?, Default::default()).await;
        deleted.map_err(|error| map_error(format!("delete topic `{topic}`"), &error))?;
    }
    for endpoint in &topology.endpoints {
        for (queue, _) in
            build_queue_declarations(endpoint, admin.config().queue_type).into_iter().rev()
        {
            delete_queue(admin, &queue).await?;
        }
    }
    Ok(())
}

pub(crate) async fn delete_queue(
    admin: &AdminConnection,
    queue: &str,
) -> Result<(), TransportError> {
    let deleted =
        admin.open_channel().await?.queue_delete(to_short_string(queue)?, Default::default()).await;
    deleted.map(drop).map_err(|error| map_error(format!("delete queue `{queue}`"), &error))
}
