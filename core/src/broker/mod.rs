//! The connection to the broker, and the state of its topology and destinations.

mod client;
mod connection;
mod holds;
mod problems;
mod subscriptions;
mod validate;

pub(crate) use client::{Broker, call_broker_for_topology};
pub(crate) use connection::ConnectionMonitor;
pub(crate) use subscriptions::{run_endpoint_restore_loop, run_peer_restore_loop};
pub(crate) use validate::{require_endpoint_capabilities, validate_names};
