//! Routes each reply to the bus that listens at its address.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use surebus_core::transport::{Envelope, TransportError};
use tokio::sync::mpsc;

/// The number of unread replies for one address at which senders wait.
const REPLY_QUEUE_CAPACITY: usize = 4096;

/// The open reply addresses of a broker. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct ReplyRegistry(Arc<Mutex<HashMap<String, mpsc::Sender<Arc<Envelope>>>>>);

impl ReplyRegistry {
    pub(crate) fn register(&self, address: String) -> mpsc::Receiver<Arc<Envelope>> {
        let (sender, receiver) = mpsc::channel(REPLY_QUEUE_CAPACITY);
        self.0.lock().insert(address, sender);
        receiver
    }

    pub(crate) fn unregister(&self, address: &str) {
        self.0.lock().remove(address);
    }

    pub(crate) async fn send(
        &self,
        address: &str,
        reply: &Arc<Envelope>,
    ) -> Result<(), TransportError> {
        let missing_error =
            || TransportError::missing(format!("reply address {address:?} has no receiver"));
        let sender = self.0.lock().get(address).cloned().ok_or_else(missing_error)?;
        sender.send(Arc::clone(reply)).await.map_err(|_| missing_error())
    }
}
