//! An operator's deletion of [`ALERT_TOPIC`], or of its only subscription.
//!
//! No broker tells a publisher that one subscriber of several is missing, so the topic has just one.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use asb_standin::StandIn;
use lapin::{Channel, Connection};

use super::{broker::Broker, native::NativeServer};
use crate::{
    Error,
    workload::{ALERT_TOPIC, AUDIT},
};

/// The time within which a running subscriber must restore its subscription.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(10);

impl Broker {
    /// Service Bus accepts a publish to a topic with no subscription, and does not report it. So
    /// its subscription is deleted between rounds, and the load starts once the subscriber has
    /// restored it.
    pub(crate) fn delete_subscription_before_load(&self) -> Result<(), Error> {
        let Self::ServiceBus(server, _) = self else { return Ok(()) };
        let path = format!("{ALERT_TOPIC}/subscriptions/{AUDIT}");
        delete_entity(server, &path)?;
        let deadline = Instant::now() + RESTORE_TIMEOUT;
        while !server.entities().contains(&path) && Instant::now() < deadline {
            sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    /// RabbitMQ returns a publish that reaches no queue, so its binding is deleted under load.
    pub(crate) fn delete_binding(&self) -> Result<(), Error> {
        let Self::RabbitMq(nodes) = self else { return Ok(()) };
        call_rabbitmq(&nodes[0], async |channel| {
            let (queue, exchange) = (AUDIT.into(), ALERT_TOPIC.into());
            channel.queue_unbind(queue, exchange, "".into(), Default::default()).await
        })
    }

    pub(crate) fn delete_topic(&self) -> Result<(), Error> {
        match self {
            Self::RabbitMq(nodes) => call_rabbitmq(&nodes[0], async |channel| {
                channel.exchange_delete(ALERT_TOPIC.into(), Default::default()).await
            }),
            Self::ServiceBus(server, _) => delete_entity(server, ALERT_TOPIC),
            Self::Kafka(_) | Self::External(_) => {
                Err("only the drill's own RabbitMQ and Service Bus can have a topic deleted".into())
            }
        }
    }
}

fn delete_entity(server: &StandIn, path: &str) -> Result<(), Error> {
    server
        .delete(path)
        .then_some(())
        .ok_or_else(|| format!("the stand-in has no entity {path:?} to delete").into())
}

fn call_rabbitmq(
    node: &NativeServer,
    operation: impl AsyncFnOnce(&Channel) -> lapin::Result<()>,
) -> Result<(), Error> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let url = format!("amqp://127.0.0.1:{}", node.port);
        let connection = Connection::connect(&url, Default::default()).await?;
        operation(&connection.create_channel().await?).await?;
        Ok(connection.close(200, "".into()).await?)
    })
}
