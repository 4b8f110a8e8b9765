//! The in-process broker, which stands where another transport has its client library.

mod broker;
mod deferred_drop;
mod queues;
mod reply_registry;

pub(crate) use broker::{Broker, Entities};
pub(crate) use queues::{EndpointQueues, Entry};
pub(crate) use reply_registry::ReplyRegistry;
