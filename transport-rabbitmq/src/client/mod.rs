//! AMQP machinery that is independent of the bus, and workarounds for lapin and RabbitMQ.

pub(crate) mod ack_state;
pub(crate) mod frame_sanitizer;
pub(crate) mod management;
pub(crate) mod publish_channel;
pub(crate) mod queue_stats;
mod short_string;
pub(crate) mod socket;

pub(crate) use short_string::to_short_string;
