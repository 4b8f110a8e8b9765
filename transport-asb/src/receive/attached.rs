//! Receives from a queue or a subscription of another system. This needs only the Listen right.

use std::sync::Arc;

use surebus_core::transport::{
    Delivery, Prefetch, ReceiveEvent, Receiver, TransportError, async_trait,
};

use super::entity_receiver::EntityReceiver;
use crate::client::{Connection, Entity};

pub(crate) struct AttachedReceiver(EntityReceiver);

impl AttachedReceiver {
    /// Attaches the link immediately, so that this fails if `path` cannot be received from.
    pub(crate) async fn open(
        connection: &Arc<Connection>,
        path: &str,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        let mut receiver = EntityReceiver::new(Entity::new(connection, path));
        receiver.resume(0).await?;
        Ok(Box::new(Self(receiver)))
    }
}

#[async_trait]
impl Receiver for AttachedReceiver {
    async fn resume(&mut self, prefetch: Prefetch) -> Result<(), TransportError> {
        self.0.resume(prefetch.messages).await
    }

    async fn pause(&mut self, fetched: &mut Vec<Delivery>) -> Result<(), TransportError> {
        self.0.pause(fetched);
        Ok(())
    }

    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError> {
        self.0.next(batch).await
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError> {
        Ok(None)
    }

    async fn close(self: Box<Self>) {
        self.0.receiver.close().await;
    }
}
