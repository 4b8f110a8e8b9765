//! The receivers of unordered endpoints, ordered endpoints and attached queues.

mod attached;
mod entity_receiver;
mod ordered;
mod session;
mod unordered;

use std::sync::Arc;

use surebus_core::transport::{EndpointSpec, Receiver, TransportError};

pub(crate) use self::attached::AttachedReceiver;
use self::{ordered::OrderedReceiver, unordered::UnorderedReceiver};
use crate::client::Connection;

pub(crate) async fn open_endpoint_receiver(
    connection: &Arc<Connection>,
    endpoint: &EndpointSpec,
) -> Result<Box<dyn Receiver>, TransportError> {
    if endpoint.ordered {
        return Ok(Box::new(OrderedReceiver::open(connection, endpoint).await?));
    }
    Ok(Box::new(UnorderedReceiver::open(connection, &endpoint.name).await?))
}
