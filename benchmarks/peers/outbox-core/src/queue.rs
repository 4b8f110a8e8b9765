//! The quorum queue that the relay publishes to.

use anyhow::{Result, ensure};
use harness::Broker;
use lapin::{
    BasicProperties, Channel, Confirmation, Connection,
    options::{BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use outbox_core::{Event, OutboxError, Transport};
use sqlx::types::JsonRawValue;

/// The relay forwards the body without decoding it.
pub type Body = Box<JsonRawValue>;

const NAME: &str = "bench-outbox-core";

pub struct Queue {
    connection: Connection,
    channel: Channel,
}

impl Queue {
    /// Connects, and recreates the queue.
    pub async fn open() -> Result<Self> {
        let connection = Connection::connect(&Broker::RabbitMq.url()?, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        channel.queue_delete(NAME.into(), Default::default()).await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        channel.queue_declare(NAME.into(), QueueDeclareOptions::durable(), arguments).await?;
        Ok(Self { connection, channel })
    }

    /// Deletes the queue. Returns the number of messages that it had.
    pub async fn close(&self) -> Result<usize> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = self.channel.queue_declare(NAME.into(), passive, Default::default()).await?;
        self.channel.queue_delete(NAME.into(), Default::default()).await?;
        self.connection.close(200, "done".into()).await?;
        Ok(queue.message_count().try_into()?)
    }

    async fn send(&self, event: Event<Body>) -> Result<()> {
        let properties = BasicProperties::default()
            .with_delivery_mode(2)
            .with_message_id(event.id.as_uuid().to_string().into())
            .with_type(event.event_type.as_str().into())
            .with_content_type("application/json".into());
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let body = event.payload.as_value().get().as_bytes();
        let confirm =
            self.channel.basic_publish("".into(), NAME.into(), options, body, properties).await?;
        ensure!(confirm.await? == Confirmation::Ack(None), "a message was not confirmed");
        Ok(())
    }
}

#[async_trait::async_trait]
impl Transport<Body> for Queue {
    async fn publish(&self, event: Event<Body>) -> Result<(), OutboxError> {
        self.send(event).await.map_err(|error| OutboxError::BrokerError(error.to_string()))
    }
}
