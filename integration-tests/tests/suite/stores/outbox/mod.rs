//! The outbox of a running bus.

mod blocking;
mod broker_registration;
mod failover;
mod fixtures;
mod memory_transport;
mod problems;
mod restricted_broker;
