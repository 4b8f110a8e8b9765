//! Sending within the application's own transaction.

use std::fmt;

use super::{
    definition::Outbox,
    row::{build_row, generate_cancellation_token},
};
use crate::{
    error::TransportError,
    message::{Message, MessageId, type_name_of},
    runtime::call_store,
    send::{
        Draft, InitialStorage, MessagePreparer, Origin, Schedule, SendError, SendOptions, Target,
    },
    store::OutboxWriter,
    transport::Outgoing,
};

/// Messages that are sent if a transaction commits, and never if it does not. See
/// [`Bus::within`](crate::Bus::within).
///
/// After an error, roll the transaction back: a write that the store refused may have aborted it.
#[must_use]
pub struct Staging<'a, T: OutboxWriter> {
    pub(crate) preparer: &'a MessagePreparer,
    pub(crate) outbox: Option<&'a Outbox>,
    pub(crate) store: &'a T,
    pub(crate) connection: &'a mut T::Connection,
}

impl<T: OutboxWriter> Staging<'_, T> {
    /// Like [`Bus::send`](crate::Bus::send). If the endpoint does not exist, the row becomes dead.
    pub async fn send<M: Message>(
        &mut self,
        endpoint: &str,
        message: &M,
    ) -> Result<MessageId, SendError> {
        self.send_with(endpoint, message, SendOptions::new()).await
    }

    /// Like [`Bus::send_with`](crate::Bus::send_with). A delay starts at this call, and the
    /// message waits in the outbox.
    pub async fn send_with<M: Message>(
        &mut self,
        endpoint: &str,
        message: &M,
        options: SendOptions,
    ) -> Result<MessageId, SendError> {
        Ok(self.stage(Target::Endpoint(endpoint), message, options, None).await?.id())
    }

    /// Like [`Bus::publish`](crate::Bus::publish).
    pub async fn publish<M: Message>(&mut self, message: &M) -> Result<MessageId, SendError> {
        self.publish_with(message, SendOptions::new()).await
    }

    /// Like [`Bus::publish_with`](crate::Bus::publish_with). A delay starts at this call, and the
    /// message waits in the outbox.
    pub async fn publish_with<M: Message>(
        &mut self,
        message: &M,
        options: SendOptions,
    ) -> Result<MessageId, SendError> {
        Ok(self.stage(Target::Subscribers, message, options, None).await?.id())
    }

    /// Like [`Bus::schedule_send`](crate::Bus::schedule_send), on any transport.
    pub async fn schedule_send<M: Message>(
        &mut self,
        endpoint: &str,
        message: &M,
        options: SendOptions,
    ) -> Result<Schedule, SendError> {
        self.schedule(Target::Endpoint(endpoint), message, options).await
    }

    /// Like [`Bus::schedule_publish`](crate::Bus::schedule_publish), on any transport.
    pub async fn schedule_publish<M: Message>(
        &mut self,
        message: &M,
        options: SendOptions,
    ) -> Result<Schedule, SendError> {
        self.schedule(Target::Subscribers, message, options).await
    }

    async fn schedule<M: Message>(
        &mut self,
        target: Target<'_>,
        message: &M,
        options: SendOptions,
    ) -> Result<Schedule, SendError> {
        let token = generate_cancellation_token();
        let message = self.stage(target, message, options, Some(token)).await?;
        Ok(Schedule::new(&message, Some(token), true))
    }

    async fn stage<M: Message>(
        &mut self,
        target: Target<'_>,
        message: &M,
        options: SendOptions,
        token: Option<u64>,
    ) -> Result<Outgoing, SendError> {
        let refuse = |cause: &str| SendError::refused(&type_name_of::<M>(), cause);
        let outbox =
            self.outbox.filter(|outbox| outbox.is_in_store(self.store)).ok_or_else(|| {
                refuse(
                    "the bus has no outbox in this store; give `BusBuilder::outbox` a clone of it",
                )
            })?;
        if let Some(refusal) = outbox.broker_refusal() {
            return Err(refuse(refusal));
        }
        let draft = Draft::encode(target, message, options)?;
        let message = self.preparer.prepare(draft, Origin::Application, InitialStorage::Outbox)?;
        if token.is_some() {
            Schedule::require_delay(&message)?;
        }
        let rows = [build_row(&message, token)];
        let written = call_store(self.store.write_rows(self.connection, &outbox.name, &rows)).await;
        match written {
            Ok(()) => Ok(message),
            Err(error) if error.is_outage() => {
                Err(SendError::new(&message, &TransportError::unavailable(error.to_string())))
            }
            Err(error) => {
                Err(SendError::new(&message, &TransportError::refused(error.to_string())))
            }
        }
    }
}

impl<T: OutboxWriter> fmt::Debug for Staging<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Staging")
    }
}
