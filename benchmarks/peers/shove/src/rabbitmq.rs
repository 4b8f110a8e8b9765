//! shove on RabbitMQ. It declares only classic queues, so quorum queues are declared here, with the
//! names and arguments that it would give them.

use anyhow::Result;
use harness::{Broker, Flow, KEY_COUNT, Plan, REDELIVERY_DELAY};
use lapin::{
    Channel, Connection, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use shove::{Backend, ConsumerOptions, RabbitMq, Topic, rabbitmq::RabbitMqConfig};

use crate::{
    target::{Consumers, Server, Tuning},
    topics::{Broadcast, First, Keyed, Second, Third},
};

impl Server for RabbitMq {
    type FanOut = Broadcast;

    async fn open(plan: &Plan) -> Result<Self::Client> {
        Self::delete_all().await?;
        let connection = connect().await?;
        declare(&connection.create_channel().await?, plan).await?;
        connection.close(200, "declared".into()).await?;
        Ok(<Self as Backend>::connect(RabbitMqConfig::new(Broker::RabbitMq.url()?)).await?)
    }

    fn tuning(plan: &Plan, batch: bool) -> Tuning {
        match plan.flow {
            _ if batch => Tuning { consumers: 2, prefetch: 1000 },
            // It opens a channel for each shard.
            Flow::Keyed => Tuning { consumers: 1, prefetch: 256 },
            _ => Tuning { consumers: 8, prefetch: 256 },
        }
    }

    async fn start_fan_out(consumers: &mut Consumers<Self>) -> Result<()> {
        consumers.start::<First>(0, ConsumerOptions::new())?;
        consumers.start::<Second>(1, ConsumerOptions::new())?;
        consumers.start::<Third>(2, ConsumerOptions::new())
    }

    async fn delete_all() -> Result<()> {
        let connection = connect().await?;
        let channel = connection.create_channel().await?;
        for queue in plain_queues().into_iter().chain([hold_queue()]) {
            channel.queue_delete(queue.into(), Default::default()).await?;
        }
        for shard in shards() {
            channel.queue_delete(shard.into(), Default::default()).await?;
        }
        for exchange in [keyed_exchange(), broadcast_exchange()] {
            channel.exchange_delete(exchange.into(), Default::default()).await?;
        }
        Ok(connection.close(200, "deleted".into()).await?)
    }
}

/// No plan parks a message, so no dead-letter queues are declared.
async fn declare(channel: &Channel, plan: &Plan) -> Result<()> {
    let queues = plain_queues();
    match plan.flow {
        Flow::Plain => declare_queue(channel, queues[0], FieldTable::default()).await?,
        Flow::Forward => {
            for name in &queues[..2] {
                declare_queue(channel, name, FieldTable::default()).await?;
            }
        }
        // shove's own subscribers to a broadcast have transient queues, so durable ones are bound.
        Flow::FanOut => {
            declare_exchange(channel, &broadcast_exchange(), ExchangeKind::Fanout).await?;
            for name in queues {
                declare_queue(channel, name, FieldTable::default()).await?;
                bind_queue(channel, name, &broadcast_exchange(), "").await?;
            }
        }
        // A direct exchange replaces the consistent-hash exchange, which needs a plugin.
        Flow::Keyed => {
            declare_exchange(channel, &keyed_exchange(), ExchangeKind::Direct).await?;
            let shards = shards();
            for shard in &shards {
                let mut arguments = FieldTable::default();
                arguments.insert("x-single-active-consumer".into(), true.into());
                declare_queue(channel, shard, arguments).await?;
            }
            for (number, shard) in (0..KEY_COUNT).zip(shards.iter().cycle()) {
                bind_queue(channel, shard, &keyed_exchange(), &plan.load.order(number).key())
                    .await?;
            }
        }
    }
    if plan.failing {
        let mut arguments = FieldTable::default();
        arguments
            .insert("x-message-ttl".into(), i64::try_from(REDELIVERY_DELAY.as_millis())?.into());
        arguments.insert("x-dead-letter-exchange".into(), long_string(""));
        arguments.insert("x-dead-letter-routing-key".into(), long_string(queues[0]));
        declare_queue(channel, hold_queue(), arguments).await?;
    }
    Ok(())
}

fn plain_queues() -> [&'static str; 3] {
    [First::topology().queue(), Second::topology().queue(), Third::topology().queue()]
}

fn hold_queue() -> &'static str {
    First::topology().hold_queues()[0].name()
}

fn shards() -> Vec<String> {
    let topology = Keyed::topology();
    let count = topology.sequencing().map_or(0, |sequencing| sequencing.routing_shards());
    (0..count).map(|shard| format!("{}-seq-{shard}", topology.queue())).collect()
}

fn keyed_exchange() -> String {
    format!("{}-seq-hash", Keyed::topology().queue())
}

fn broadcast_exchange() -> String {
    format!("{}-fanout", Broadcast::topology().queue())
}

async fn connect() -> Result<Connection> {
    Ok(Connection::connect(&Broker::RabbitMq.url()?, Default::default()).await?)
}

async fn declare_queue(channel: &Channel, name: &str, mut arguments: FieldTable) -> Result<()> {
    arguments.insert("x-queue-type".into(), long_string("quorum"));
    channel.queue_declare(name.into(), QueueDeclareOptions::durable(), arguments).await?;
    Ok(())
}

async fn declare_exchange(channel: &Channel, name: &str, kind: ExchangeKind) -> Result<()> {
    let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
    Ok(channel.exchange_declare(name.into(), kind, options, Default::default()).await?)
}

async fn bind_queue(channel: &Channel, queue: &str, exchange: &str, key: &str) -> Result<()> {
    let (options, arguments) = Default::default();
    Ok(channel.queue_bind(queue.into(), exchange.into(), key.into(), options, arguments).await?)
}

fn long_string(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}
