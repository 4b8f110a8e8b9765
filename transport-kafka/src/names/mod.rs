//! The names and the settings of topics.

mod kind;
mod source;

use surebus_core::transport::{Capabilities, Name, QueueKind, build_delay_queue_name};

pub(crate) use kind::{
    DEFAULT_REPLICATION_FACTOR, MAX_MESSAGE_BYTES, MIN_IN_SYNC_REPLICAS, TopicKind,
};
pub(crate) use source::{Partition, Role, Source, list_declared_sources};

pub(crate) const SUBSCRIPTIONS_SUFFIX: &str = "_subscriptions";

/// The topic whose existence shows that `endpoint` is an endpoint.
pub(crate) fn build_marker_name(endpoint: &Name) -> String {
    build_delay_queue_name(endpoint, Capabilities::DELAY_TIERS[0])
}

pub(crate) fn build_subscriptions_name(endpoint: &Name) -> String {
    format!("{endpoint}{SUBSCRIPTIONS_SUFFIX}")
}

/// Every topic that belongs to `endpoint`. The input topic is first.
pub(crate) fn list_endpoint_topics(endpoint: &Name) -> Vec<(String, TopicKind)> {
    let queues = [
        (QueueKind::Input, TopicKind::Endpoint),
        (QueueKind::Quarantine, TopicKind::Quarantine),
        (QueueKind::Error, TopicKind::Parked),
        (QueueKind::Skipped, TopicKind::Parked),
        (QueueKind::Fault, TopicKind::Faults),
    ];
    let queues = queues.map(|(queue, kind)| (queue.name(endpoint), kind));
    let delays = Source::delays(endpoint).map(|source| (source.topic, TopicKind::Delay));
    let subscriptions = (build_subscriptions_name(endpoint), TopicKind::Subscriptions);
    queues.into_iter().chain(delays).chain([subscriptions]).collect()
}
