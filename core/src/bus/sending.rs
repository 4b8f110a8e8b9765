//! The methods that send.

use super::handle::Bus;
use crate::{
    message::{Message, MessageId},
    outbox::Staging,
    send::{BatchError, Draft, InitialStorage, Origin, SendBatch, SendError, SendOptions, Target},
    store::OutboxWriter,
    transport::Outgoing,
};

impl Bus {
    /// Sends `message` to `endpoint`. `Ok` means that the broker has stored it durably, with the
    /// returned id.
    ///
    /// It is refused if the endpoint does not exist. Dropping the future leaves the outcome unknown.
    pub async fn send<M: Message>(
        &self,
        endpoint: &str,
        message: &M,
    ) -> Result<MessageId, SendError> {
        self.send_with(endpoint, message, SendOptions::new()).await
    }

    /// Like [`send`](Self::send), with an id, a key, headers or a delay.
    pub async fn send_with<M: Message>(
        &self,
        endpoint: &str,
        message: &M,
        options: SendOptions,
    ) -> Result<MessageId, SendError> {
        self.send_one(self.prepare(Target::Endpoint(endpoint), message, options)?).await
    }

    /// Publishes `message` to every endpoint that subscribes to its topic.
    ///
    /// With no subscriber it succeeds, the message is discarded, and [`Counters::unrouted`] is
    /// incremented. A [`Peer`] guarantees a subscriber: the publish then waits or fails until there
    /// is one.
    ///
    /// [`Counters::unrouted`]: crate::Counters::unrouted
    /// [`Peer`]: crate::Peer
    pub async fn publish<M: Message>(&self, message: &M) -> Result<MessageId, SendError> {
        self.publish_with(message, SendOptions::new()).await
    }

    /// Like [`publish`](Self::publish), with an id, a key, headers or a delay.
    pub async fn publish_with<M: Message>(
        &self,
        message: &M,
        options: SendOptions,
    ) -> Result<MessageId, SendError> {
        self.send_one(self.prepare(Target::Subscribers, message, options)?).await
    }

    /// Sends `messages` to `endpoint` in order, with many in flight, and returns their ids.
    ///
    /// A batch is not atomic. Its error has the outcome of each message.
    pub async fn send_batch<'a, M: Message>(
        &self,
        endpoint: &str,
        messages: impl IntoIterator<Item = &'a M>,
    ) -> Result<Vec<MessageId>, BatchError> {
        self.send_many(
            Target::Endpoint(endpoint),
            messages.into_iter().zip(repeat_default_options()),
        )
        .await
    }

    /// Like [`send_batch`](Self::send_batch), with options for each message.
    pub async fn send_batch_with<'a, M: Message>(
        &self,
        endpoint: &str,
        messages: impl IntoIterator<Item = (&'a M, SendOptions)>,
    ) -> Result<Vec<MessageId>, BatchError> {
        self.send_many(Target::Endpoint(endpoint), messages.into_iter()).await
    }

    /// Publishes `messages` in order, with many in flight, and returns their ids.
    ///
    /// A batch is not atomic. Its error has the outcome of each message.
    pub async fn publish_batch<'a, M: Message>(
        &self,
        messages: impl IntoIterator<Item = &'a M>,
    ) -> Result<Vec<MessageId>, BatchError> {
        self.send_many(Target::Subscribers, messages.into_iter().zip(repeat_default_options()))
            .await
    }

    /// Like [`publish_batch`](Self::publish_batch), with options for each message.
    pub async fn publish_batch_with<'a, M: Message>(
        &self,
        messages: impl IntoIterator<Item = (&'a M, SendOptions)>,
    ) -> Result<Vec<MessageId>, BatchError> {
        self.send_many(Target::Subscribers, messages.into_iter()).await
    }

    /// Sends through the [outbox](crate::BusBuilder::outbox), which is in `store`, as part of the
    /// transaction that `connection` is in.
    pub fn within<'a, T: OutboxWriter>(
        &'a self,
        store: &'a T,
        connection: &'a mut T::Connection,
    ) -> Staging<'a, T> {
        Staging { preparer: &self.producer().preparer, outbox: self.outbox(), store, connection }
    }

    pub(super) fn prepare<M: Message>(
        &self,
        target: Target<'_>,
        message: &M,
        options: SendOptions,
    ) -> Result<Outgoing, SendError> {
        let draft = Draft::encode(target, message, options)?;
        self.producer().preparer.prepare(draft, Origin::Application, InitialStorage::Broker)
    }

    async fn send_one(&self, message: Outgoing) -> Result<MessageId, SendError> {
        let id = message.id();
        self.producer().send(&message).await.map_err(|error| SendError::new(&message, &error))?;
        Ok(id)
    }

    async fn send_many<'a, M: Message>(
        &self,
        target: Target<'_>,
        messages: impl Iterator<Item = (&'a M, SendOptions)>,
    ) -> Result<Vec<MessageId>, BatchError> {
        let mut batch = SendBatch::new(self.producer());
        for (message, options) in messages {
            batch.push(self.prepare(target, message, options)).await;
        }
        batch.finish().await
    }
}

fn repeat_default_options() -> std::iter::Repeat<SendOptions> {
    std::iter::repeat(SendOptions::new())
}
