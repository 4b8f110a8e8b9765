//! RabbitMQ, through ruststream-lapin. It declares a queue only when it subscribes, and deletes none,
//! so lapin does both.

use std::{num::NonZeroU16, sync::Arc};

use anyhow::Result;
use harness::{BenchTarget, Flow, Job, Order, Plan, SUBSCRIBERS};
use lapin::{
    Channel, Connection, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
};
use ruststream::ConnectedBroker;
use ruststream_lapin::{ConfirmsPublisher, ConnectedLapinBroker, PARTITION_KEY_HEADER, prelude::*};

use crate::{
    sender::Sender,
    service::{Forward, PREFIX, Work, run, start},
};

/// A larger prefetch is no faster.
const PREFETCH: NonZeroU16 = NonZeroU16::new(2048).unwrap();

pub struct RabbitMq {
    broker: LapinBroker,
    connected_broker: ConnectedLapinBroker,
    sender: Sender<ConfirmsPublisher>,
    admin: Connection,
}

impl BenchTarget for RabbitMq {
    async fn open(plan: &Plan) -> Result<Self> {
        let url = plan.broker.url()?;
        let admin = Connection::connect(&url, Default::default()).await?;
        let channel = admin.create_channel().await?;
        delete_all(&channel).await?;
        declare(&channel, plan).await?;
        let broker = LapinBroker::new(url).prefetch(PREFETCH);
        let connected_broker = broker.clone().connect().await?;
        let exchange = if plan.flow == Flow::FanOut { PREFIX } else { "" };
        let sender = Sender {
            publisher: connected_broker.publisher(ConfirmsPublish::default().exchange(exchange)),
            destination: if plan.flow == Flow::Forward {
                queue_name("first")
            } else {
                queue_name(0)
            },
            key_header: (plan.flow == Flow::Keyed).then_some(PARTITION_KEY_HEADER),
        };
        Ok(Self { broker, connected_broker, sender, admin })
    }

    async fn send(&self, order: Order) -> Result<()> {
        self.sender.send(&order).await
    }

    async fn serve(&self, job: Arc<Job>) -> Result<()> {
        let mut services = Vec::new();
        for number in 0..job.plan.subscribers() {
            let mut source = RabbitQuorumQueue::new(queue_name(number));
            if job.plan.failing {
                source = source.delay(Delay::dlx_ttl_named(queue_name("waiting")));
            }
            services.push(start!(
                &job.plan,
                self.broker.clone(),
                source,
                Work(job.clone(), number)
            ));
        }
        if job.plan.flow == Flow::Forward {
            let publisher = self.connected_broker.publisher(ConfirmsPublish::default());
            let sender = Sender { publisher, destination: queue_name(0), key_header: None };
            let source = RabbitQuorumQueue::new(queue_name("first"));
            services.push(start!(
                &job.plan,
                self.broker.clone(),
                source,
                Forward(job.clone(), sender)
            ));
        }
        run(&job, services).await
    }

    async fn close(self) -> Result<()> {
        self.connected_broker.shutdown().await?;
        delete_all(&self.admin.create_channel().await?).await?;
        Ok(self.admin.close(200, "OK".into()).await?)
    }
}

fn queue_name(name: impl std::fmt::Display) -> String {
    format!("{PREFIX}-{name}")
}

async fn declare(channel: &Channel, plan: &Plan) -> Result<()> {
    for number in 0..plan.subscribers() {
        declare_queue(channel, queue_name(number), &[]).await?;
    }
    if plan.flow == Flow::Forward {
        declare_queue(channel, queue_name("first"), &[]).await?;
    }
    if plan.flow == Flow::FanOut {
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        channel
            .exchange_declare(PREFIX.into(), ExchangeKind::Fanout, durable, Default::default())
            .await?;
        for name in (0..SUBSCRIBERS).map(queue_name) {
            channel
                .queue_bind(
                    name.into(),
                    PREFIX.into(),
                    "".into(),
                    Default::default(),
                    Default::default(),
                )
                .await?;
        }
    }
    if plan.failing {
        // ruststream would declare a classic delay queue, whose dead-lettering is at most once.
        let arguments = [
            ("x-dead-letter-exchange", ""),
            ("x-dead-letter-routing-key", &queue_name(0)),
            ("x-dead-letter-strategy", "at-least-once"),
            ("x-overflow", "reject-publish"),
        ];
        declare_queue(channel, queue_name("waiting"), &arguments).await?;
    }
    Ok(())
}

async fn declare_queue(channel: &Channel, name: String, arguments: &[(&str, &str)]) -> Result<()> {
    let mut table = FieldTable::default();
    for &(key, value) in [("x-queue-type", "quorum")].iter().chain(arguments) {
        table.insert(key.into(), AMQPValue::LongString(value.into()));
    }
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel.queue_declare(name.into(), durable, table).await?;
    Ok(())
}

/// Deletes what any plan declares.
async fn delete_all(channel: &Channel) -> Result<()> {
    for name in [queue_name("first"), queue_name("waiting")]
        .into_iter()
        .chain((0..SUBSCRIBERS).map(queue_name))
    {
        channel.queue_delete(name.into(), Default::default()).await?;
    }
    Ok(channel.exchange_delete(PREFIX.into(), Default::default()).await?)
}
