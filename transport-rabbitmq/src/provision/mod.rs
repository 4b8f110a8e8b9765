//! Creates, verifies and restores queues, exchanges and bindings.

pub(crate) mod exchanges;
pub(crate) mod queues;
pub(crate) mod subscriptions;
mod topology;

pub(crate) use subscriptions::restore_subscriptions;
pub(crate) use topology::provision_topology;
