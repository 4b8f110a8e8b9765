//! Raw lapin, tuned for speed. Publishes are persistent, mandatory and confirmed. Consumers have a
//! prefetch of 2,048, and send one acknowledgement per 256 messages.

use std::{pin::pin, sync::Arc};

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use harness::{BenchTarget, Broker, Flow, Job, Order, Plan};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, Consumer, ExchangeKind,
    options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use surebus::MessageId;
use tokio::task::JoinSet;

use super::{
    consumers::run_until_done,
    names::build_names,
    processor::{Processor, RawSender},
};

/// With `MOVE_ONLY`, a forwarded message is done once it is confirmed, and its body is not decoded.
pub struct Lapin<const MOVE_ONLY: bool = false> {
    publish_channel: Channel,
    /// Empty, unless it is a fan-out.
    exchange: String,
    queues: Vec<String>,
}

impl<const MOVE_ONLY: bool> BenchTarget for Lapin<MOVE_ONLY> {
    async fn open(plan: &Plan) -> Result<Self> {
        let (publish_channel, queues) = (open_confirm_channel().await?, build_names(plan));
        let exchange = if plan.flow == Flow::FanOut { queues[0].clone() } else { String::new() };
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        for queue in queues.iter().map(String::as_str) {
            let durable = QueueDeclareOptions::durable();
            publish_channel.queue_declare(queue.into(), durable, arguments.clone()).await?;
            if !exchange.is_empty() {
                let (name, no_arguments) = (|| exchange.as_str().into(), FieldTable::default);
                publish_channel
                    .exchange_declare(
                        name(),
                        ExchangeKind::Fanout,
                        Default::default(),
                        no_arguments(),
                    )
                    .await?;
                publish_channel
                    .queue_bind(queue.into(), name(), "".into(), Default::default(), no_arguments())
                    .await?;
            }
        }
        Ok(Self { publish_channel, exchange, queues })
    }

    async fn send(&self, order: Order) -> Result<()> {
        publish(
            &self.publish_channel,
            &self.exchange,
            &self.queues[0],
            &serde_json::to_vec(&order)?,
        )
        .await
    }

    async fn serve(&self, job: Arc<Job>) -> Result<()> {
        let mut consumers = JoinSet::new();
        for (processor, queue) in
            Processor::for_consumers(&job, &self.queues, MOVE_ONLY).into_iter().zip(&self.queues)
        {
            let (channel, publish_channel) = (open_channel().await?, self.publish_channel.clone());
            let consumer = subscribe(&channel, queue, 2048).await?;
            consumers.spawn(async move {
                let (processor, publish_channel) = (&processor, &publish_channel);
                let handled = consumer.map(|delivery| async move {
                    let delivery = delivery?;
                    processor.handle(&delivery.data, publish_channel).await?;
                    anyhow::Ok(delivery.delivery_tag)
                });
                let mut handled = pin!(processor.run(handled));
                while let Some(tag) = handled.next().await.transpose()? {
                    if tag % 256 == 0 {
                        channel.basic_ack(tag, BasicAckOptions { multiple: true }).await?;
                    }
                }
                Ok(())
            });
        }
        run_until_done(&job, consumers).await
    }

    async fn close(self) -> Result<()> {
        for queue in &self.queues {
            self.publish_channel.queue_delete(queue.as_str().into(), Default::default()).await?;
        }
        if !self.exchange.is_empty() {
            self.publish_channel.exchange_delete(self.exchange.into(), Default::default()).await?;
        }
        Ok(())
    }
}

/// Opens a channel on a new connection.
pub async fn open_channel() -> Result<Channel> {
    let connection = Connection::connect(&Broker::RabbitMq.url()?, Default::default()).await?;
    Ok(connection.create_channel().await?)
}

pub async fn open_confirm_channel() -> Result<Channel> {
    let channel = open_channel().await?;
    channel.confirm_select(Default::default()).await?;
    Ok(channel)
}

pub async fn subscribe(channel: &Channel, queue: &str, prefetch: u16) -> Result<Consumer> {
    channel.basic_qos(prefetch, Default::default()).await?;
    Ok(channel
        .basic_consume(queue.into(), "".into(), Default::default(), Default::default())
        .await?)
}

pub async fn publish(channel: &Channel, exchange: &str, queue: &str, body: &[u8]) -> Result<()> {
    let properties = BasicProperties::default()
        .with_delivery_mode(2)
        .with_message_id(MessageId::fresh().as_str().into())
        .with_type("bench.order".into())
        .with_content_type("application/json".into());
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let confirm = channel.basic_publish(exchange.into(), queue.into(), options, body, properties);
    ensure!(confirm.await?.await? == Confirmation::Ack(None), "a message was not confirmed");
    Ok(())
}

impl RawSender for Channel {
    async fn send_to(&self, queue: &str, body: &[u8]) -> Result<()> {
        publish(self, "", queue, body).await
    }
}
