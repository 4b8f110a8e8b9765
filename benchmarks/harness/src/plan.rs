//! The parameters of one sample. Peers receive them as JSON.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::Load;

/// The partition count of each Kafka topic.
pub const PARTITIONS: i32 = 6;
/// The subscriber count of [`Flow::FanOut`].
pub const SUBSCRIBERS: usize = 3;
/// The delay before a failed message is redelivered.
pub const REDELIVERY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    pub broker: Broker,
    pub load: Load,
    pub timed: Measurement,
    pub flow: Flow,
    /// How many sends are awaited at once.
    pub in_flight: usize,
    /// The maximum number of concurrent handlers for each subscriber.
    pub concurrency: usize,
    /// How long the handler waits.
    pub work_ms: u64,
    /// Whether the first attempt of every tenth message fails. The message must be redelivered
    /// after [`REDELIVERY_DELAY`], and must survive a crash during that delay.
    pub failing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Broker {
    Memory,
    RabbitMq,
    Kafka,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Measurement {
    /// From the first send to the last confirmation. The messages are consumed afterwards.
    Send,
    /// From the first handler to the end of the last, of a backlog that was sent before.
    Drain,
    /// From the first send to the end of the last handler, with both running at once.
    EndToEnd,
    /// From each send's due time to its handler, at this many messages per second.
    Latency(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Flow {
    /// One queue, and one handler.
    Plain,
    /// The first queue's handler forwards the order, and its message is settled once that send is
    /// confirmed. The second queue's handler calls [`Job::handle`](crate::Job::handle).
    Forward,
    /// The orders of one [`key`](crate::Order::key) are handled one at a time, and in order.
    Keyed,
    /// Each order is published once, and every subscriber has a queue or a group of its own.
    FanOut,
}

impl Plan {
    pub fn new(broker: Broker, timed: Measurement, load: Load) -> Self {
        let in_flight = if broker == Broker::Memory { 1 } else { 256 };
        let flow = Flow::Plain;
        Self { broker, load, timed, flow, in_flight, concurrency: 32, work_ms: 0, failing: false }
    }

    /// How many times each order is handled.
    pub fn subscribers(&self) -> usize {
        if self.flow == Flow::FanOut { SUBSCRIBERS } else { 1 }
    }
}

impl Broker {
    /// `memory://`, `amqp://…` or `kafka://…`.
    pub fn url(self) -> Result<String> {
        let variable = match self {
            Self::Memory => return Ok("memory://".into()),
            Self::RabbitMq => "SUREBUS_TEST_RABBITMQ",
            Self::Kafka => "SUREBUS_TEST_KAFKA",
        };
        std::env::var(variable).with_context(|| format!("set {variable}, or use scripts/bench"))
    }

    /// Kafka's `bootstrap.servers`.
    pub fn bootstrap_servers() -> Result<String> {
        let url = Self::Kafka.url()?;
        Ok(url.trim_start_matches("kafka://").split('?').next().unwrap_or_default().into())
    }
}
