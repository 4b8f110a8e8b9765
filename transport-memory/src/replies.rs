//! Receives the replies to one bus's requests.

use std::sync::Arc;

use surebus_core::{
    MessageId,
    transport::{Envelope, REPLY_SUFFIX, ReplyReceiver, TransportError, async_trait},
};
use tokio::sync::mpsc;

use crate::client::ReplyRegistry;

/// A unique reply address, which exists until this is dropped.
pub(crate) struct ReplyQueue {
    registry: ReplyRegistry,
    address: String,
    receiver: mpsc::Receiver<Arc<Envelope>>,
}

impl ReplyQueue {
    pub(crate) fn open(registry: ReplyRegistry) -> Self {
        let address = format!("{}{REPLY_SUFFIX}", MessageId::fresh());
        let receiver = registry.register(address.clone());
        Self { registry, address, receiver }
    }
}

#[async_trait]
impl ReplyReceiver for ReplyQueue {
    fn address(&self) -> &str {
        &self.address
    }

    async fn next(&mut self) -> Result<Arc<Envelope>, TransportError> {
        let reply = self.receiver.recv().await;
        reply.ok_or_else(|| TransportError::unavailable("the reply queue has closed"))
    }

    async fn close(self: Box<Self>) {}
}

impl Drop for ReplyQueue {
    fn drop(&mut self) {
        self.registry.unregister(&self.address);
    }
}
