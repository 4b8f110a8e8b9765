//! The benchmark target for shove. With `batch` as the second argument, it uses a batch handler.

mod handler;
mod kafka;
mod memory;
mod rabbitmq;
mod target;
mod topics;

use harness::{Broker, measure};
use shove::{InMemory, Kafka, RabbitMq};

use crate::target::Shove;

fn main() -> anyhow::Result<()> {
    harness::main(|plan| async move {
        match plan.broker {
            Broker::Memory => measure::<Shove<InMemory>>(plan).await,
            Broker::RabbitMq => measure::<Shove<RabbitMq>>(plan).await,
            Broker::Kafka => measure::<Shove<Kafka>>(plan).await,
        }
    })
}
