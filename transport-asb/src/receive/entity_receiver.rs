//! The part that the receivers of unordered endpoints and of attached queues share.

use std::{sync::Arc, time::Duration};

use surebus_core::transport::{Delivery, ReceiveEvent, TransportError};
use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    client::{Entity, LINK_IDLE_TIMEOUT, LockedReceiver},
    error::ClientError,
    settle::LockSettler,
};

/// A peeked suspect that is not delivered within this time is locked by another process.
const SUSPECT_RECEIVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Receives the messages of one entity as deliveries, in peek-lock mode.
pub(crate) struct EntityReceiver {
    pub(super) receiver: LockedReceiver,
    settler: Arc<LockSettler>,
    window: usize,
    /// When the link was last resumed or delivered a message.
    last_activity: Instant,
}

impl EntityReceiver {
    pub(super) fn new(entity: Entity) -> Self {
        let receiver = LockedReceiver::new(entity, false);
        let settler = Arc::new(LockSettler(Arc::clone(&receiver.locks)));
        Self { receiver, settler, window: 0, last_activity: Instant::now() }
    }

    pub(super) async fn resume(&mut self, window: usize) -> Result<(), TransportError> {
        if window < std::mem::replace(&mut self.window, window) {
            self.receiver.stop_fetching();
        }
        self.receiver
            .start_fetching(window)
            .await
            .map_err(|error| self.to_receive_error(&error))?;
        self.last_activity = Instant::now();
        Ok(())
    }

    pub(super) fn pause(&mut self, fetched: &mut Vec<Delivery>) {
        self.window = 0;
        self.receiver.stop_fetching();
        self.append_fetched(fetched);
    }

    /// Appends at least one delivery to `batch`. Cancel-safe.
    pub(super) async fn next(
        &mut self,
        batch: &mut Vec<Delivery>,
    ) -> Result<ReceiveEvent, TransportError> {
        loop {
            tokio::select! {
                biased;
                message = self.receiver.next() => {
                    let message = message.map_err(|error| self.to_receive_error(&error))?;
                    batch.push(self.settler.deliver(message));
                    self.append_fetched(batch);
                    self.last_activity = Instant::now();
                    return Ok(ReceiveEvent::Deliveries);
                }
                // A link that the service has silently dropped is indistinguishable from an empty
                // queue.
                () = sleep_until(self.last_activity + LINK_IDLE_TIMEOUT), if self.window > 0 => {
                    self.receiver.stop_fetching();
                    self.resume(self.window).await?;
                }
            }
        }
    }

    pub(super) fn to_receive_error(&self, error: &ClientError) -> TransportError {
        error.to_transport_error(format_args!("receive from `{}`", self.receiver.locks.entity.path))
    }

    fn append_fetched(&mut self, batch: &mut Vec<Delivery>) {
        while let Some(message) = self.receiver.try_next() {
            batch.push(self.settler.deliver(message));
        }
    }

    pub(super) async fn take_one(&mut self) -> Result<Option<Delivery>, ClientError> {
        if !self.receiver.locks.entity.has_message().await? {
            return Ok(None);
        }
        self.receiver.extend_window(1).await?;
        let fetched = timeout(SUSPECT_RECEIVE_TIMEOUT, self.receiver.next()).await.ok().transpose();
        self.receiver.stop_fetching();
        Ok(fetched?
            .or_else(|| self.receiver.try_next())
            .map(|message| self.settler.deliver(message)))
    }
}
