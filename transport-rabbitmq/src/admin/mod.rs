//! Counts, describes and deletes endpoints.

mod count;
mod delete;
mod describe;
mod policy;
mod remove;

pub(crate) use count::QueueCounter;
pub(crate) use delete::{remove_topology, unsubscribe};
pub(crate) use describe::describe_endpoint;
pub(crate) use remove::remove_if_empty;
