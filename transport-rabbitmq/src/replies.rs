//! Receives one bus's replies from an exclusive queue, which the broker deletes with its
//! connection.

use std::sync::Arc;

use futures_util::StreamExt;
use lapin::{
    options::{BasicConsumeOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use surebus_core::{
    MessageId,
    transport::{Envelope, REPLY_SUFFIX, ReplyReceiver, TransportError, async_trait},
};

use crate::{
    client::to_short_string,
    connection::{Connection, Connector},
    error::map_error,
    mapping,
};

pub(crate) struct ReplyQueue {
    connection: Connection,
    name: String,
    consumer: lapin::Consumer,
}

impl ReplyQueue {
    pub(crate) async fn open(connector: &Connector) -> Result<Self, TransportError> {
        let connection = connector.connect("replies").await?;
        let (channel, name) =
            (connection.open_channel().await?, format!("{}{REPLY_SUFFIX}", MessageId::fresh()));
        let queue = to_short_string(&name)?;
        // A vhost may default to quorum queues, which cannot be exclusive.
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
        let consuming = async {
            channel
                .queue_declare(queue.clone(), QueueDeclareOptions::exclusive(), arguments)
                .await?;
            let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
            channel.basic_consume(queue, "".into(), options, FieldTable::default()).await
        };
        let consumer = consuming
            .await
            .map_err(|error| map_error(format!("open the reply queue `{name}`"), &error))?;
        Ok(Self { connection, name, consumer })
    }
}

#[async_trait]
impl ReplyReceiver for ReplyQueue {
    fn address(&self) -> &str {
        &self.name
    }

    async fn next(&mut self) -> Result<Arc<Envelope>, TransportError> {
        let deleted =
            || TransportError::unavailable(format!("the reply queue `{}` was deleted", self.name));
        let reply = self.consumer.next().await.ok_or_else(deleted)?;
        let reply = reply.map_err(|error| map_error("receive replies", &error))?;
        Ok(Arc::new(mapping::to_envelope(&reply.properties, reply.data).0))
    }

    async fn close(self: Box<Self>) {
        self.connection.close().await;
    }
}
