//! The targets that run in this executable: surebus and the raw clients. Other buses are in
//! `peers/`.

mod channel;
mod consumers;
pub mod kafka;
mod names;
mod processor;
pub mod rabbitmq;
pub mod surebus;

pub use self::{channel::Channel, kafka::Rdkafka, rabbitmq::Lapin, surebus::Surebus};
