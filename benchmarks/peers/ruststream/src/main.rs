//! The benchmark target for ruststream. Its batch handlers are no faster, so none is measured.

mod kafka;
mod memory;
mod rabbitmq;
mod sender;
mod service;

use harness::{Broker, measure};

fn main() -> anyhow::Result<()> {
    harness::main(async |plan| match plan.broker {
        Broker::Memory => measure::<memory::Memory>(plan).await,
        Broker::RabbitMq => measure::<rabbitmq::RabbitMq>(plan).await,
        Broker::Kafka => measure::<kafka::Kafka>(plan).await,
    })
}
