//! A plain AMQP client, which bypasses the bus.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use lapin::{
    BasicProperties, Channel, Connection, ExchangeKind, Queue,
    message::Delivery,
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use surebus_integration_tests::wait_for_value;

pub struct RawClient {
    pub channel: Channel,
    pub connection: Connection,
}

/// The properties of a persistent note.
pub fn note_properties(number: u32) -> BasicProperties {
    BasicProperties::default()
        .with_type("test.note".into())
        .with_message_id(number.to_string().into())
        .with_delivery_mode(2)
}

pub fn long_string(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub fn field_table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into(), value);
    }
    table
}

impl RawClient {
    pub async fn connect(url: &str) -> Self {
        let connection = Connection::connect(url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        Self { channel, connection }
    }

    pub async fn publish(&self, queue: &str, number: u32, properties: BasicProperties) {
        self.publish_all(queue, [(number, properties)]).await;
    }

    pub async fn publish_all(
        &self,
        queue: &str,
        notes: impl IntoIterator<Item = (u32, BasicProperties)>,
    ) {
        let mut confirms = Vec::new();
        for (number, properties) in notes {
            let (body, options) = (number.to_string(), Default::default());
            let sent = self.channel.basic_publish(
                "".into(),
                queue.into(),
                options,
                body.as_bytes(),
                properties,
            );
            confirms.push(sent.await.unwrap());
        }
        assert!(try_join_all(confirms).await.unwrap().iter().all(|confirm| confirm.is_ack()));
    }

    /// Waits for a message, and leaves it unsettled.
    pub async fn get_message(&self, queue: &str) -> Delivery {
        let mut message = None;
        wait_for_value("a message", true, async || {
            message = self.channel.basic_get(queue.into(), Default::default()).await.unwrap();
            message.is_some()
        })
        .await;
        message.unwrap().delivery
    }

    pub async fn declare_queue(&self, queue: &str, arguments: FieldTable) {
        let durable = QueueDeclareOptions::durable();
        self.channel.queue_declare(queue.into(), durable, arguments).await.unwrap();
    }

    pub async fn delete_queue(&self, queue: &str) {
        self.channel.queue_delete(queue.into(), Default::default()).await.unwrap();
    }

    pub async fn declare_exchange(&self, exchange: &str, kind: ExchangeKind) {
        let (options, arguments) = Default::default();
        self.channel.exchange_declare(exchange.into(), kind, options, arguments).await.unwrap();
    }

    pub async fn delete_exchange(&self, exchange: &str) {
        self.channel.exchange_delete(exchange.into(), Default::default()).await.unwrap();
    }

    pub async fn unbind_queue(&self, queue: &str, exchange: &str, key: &str) {
        let unbound =
            self.channel.queue_unbind(queue.into(), exchange.into(), key.into(), field_table([]));
        unbound.await.unwrap();
    }

    pub async fn find_queue(&self, queue: &str) -> Option<Queue> {
        let channel = self.connection.create_channel().await.unwrap();
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        channel.queue_declare(queue.into(), passive, FieldTable::default()).await.ok()
    }

    /// Waits until `queue` has no consumer, so that unsettled deliveries are requeued, and returns
    /// its message count.
    pub async fn wait_for_settled_count(&self, queue: &str) -> u32 {
        let mut ready_count = 0;
        wait_for_value("the consumers", Some(0), async || {
            let started_at = Instant::now();
            let found = self.find_queue(queue).await.unwrap();
            ready_count = found.message_count();
            // After 250 ms, the broker reports a busy queue as empty.
            (ready_count > 0 || started_at.elapsed() < Duration::from_millis(250))
                .then(|| found.consumer_count())
        })
        .await;
        ready_count
    }
}
