//! The endpoints, topics and reply addresses that exist.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::RwLock;
use surebus_core::transport::{Name, TransportError};
use tokio::sync::watch;

use super::{queues::EndpointQueues, reply_registry::ReplyRegistry};
use crate::{config::Config, error::build_missing_error};

pub(crate) struct Broker {
    pub(crate) config: Config,
    pub(crate) replies: ReplyRegistry,
    /// Changes when a topic or a subscription is deleted.
    pub(crate) deletions: watch::Sender<()>,
    pub(crate) entities: RwLock<Entities>,
}

#[derive(Default)]
pub(crate) struct Entities {
    pub(crate) endpoints: BTreeMap<Name, Arc<EndpointQueues>>,
    pub(crate) topics: BTreeMap<Name, Subscribers>,
}

/// The endpoints that subscribe to a topic. They are sorted by name, so that all publishes lock
/// them in the same order and cannot deadlock.
pub(crate) type Subscribers = Arc<BTreeMap<Name, Arc<EndpointQueues>>>;

impl Broker {
    pub(crate) fn new(config: Config) -> Self {
        let (replies, deletions, entities) = Default::default();
        Self { config, replies, deletions, entities }
    }

    pub(crate) fn find_endpoint(&self, name: &Name) -> Result<Arc<EndpointQueues>, TransportError> {
        let queues = self.entities.read().endpoints.get(name).cloned();
        queues.ok_or_else(|| build_missing_error("endpoint", name))
    }

    pub(crate) fn find_subscribers(&self, topic: &Name) -> Result<Subscribers, TransportError> {
        let subscribers = self.entities.read().topics.get(topic).cloned();
        subscribers.ok_or_else(|| build_missing_error("topic", topic))
    }
}
