//! Counts, lists, describes and removes endpoints.

use std::{collections::BTreeSet, sync::Arc};

use surebus_core::transport::{
    EndpointSpec, EndpointUsage, Name, QueueKind, Topology, TransportError,
};

use crate::client::{Broker, Entities};

pub(crate) fn count_messages(
    broker: &Broker,
    endpoint: &Name,
    kind: QueueKind,
) -> Result<u64, TransportError> {
    Ok(broker.find_endpoint(endpoint)?.lock().len(kind) as u64)
}

pub(crate) fn count_delayed(broker: &Broker, endpoint: &Name) -> Result<u64, TransportError> {
    Ok(broker.find_endpoint(endpoint)?.lock().delayed_count() as u64)
}

pub(crate) fn list_endpoints(broker: &Broker) -> BTreeSet<Name> {
    broker.entities.read().endpoints.keys().cloned().collect()
}

pub(crate) fn describe_endpoint(
    broker: &Broker,
    endpoint: &Name,
) -> Result<EndpointUsage, TransportError> {
    let mut usage = EndpointUsage::default();
    usage.consumers = broker.find_endpoint(endpoint)?.consumer_count().try_into().ok();
    let topics = &broker.entities.read().topics;
    let subscribed = topics.iter().filter(|(_, subscribers)| subscribers.contains_key(endpoint));
    // A subscription stores no messages, so deleting one loses 0.
    usage.subscriptions = Some(subscribed.map(|(topic, _)| (topic.to_string(), 0)).collect());
    Ok(usage)
}

pub(crate) fn unsubscribe(broker: &Broker, endpoint: &Name, topic: &str) {
    let topics = &mut broker.entities.write().topics;
    if let Some((_, subscribers)) = topics.iter_mut().find(|(name, _)| name.as_str() == topic) {
        Arc::make_mut(subscribers).remove(endpoint);
        broker.deletions.send_replace(());
    }
}

pub(crate) fn remove_if_empty(
    broker: &Broker,
    spec: &EndpointSpec,
) -> Result<bool, TransportError> {
    let is_deleted = broker.find_endpoint(&spec.name)?.delete_if_empty();
    if is_deleted {
        remove_topology(broker, &Topology::new(vec![spec.clone()], BTreeSet::new()));
    }
    Ok(is_deleted)
}

pub(crate) fn remove_topology(broker: &Broker, topology: &Topology) {
    let Entities { endpoints, topics } = &mut *broker.entities.write();
    if !topology.topics.is_empty() {
        topics.retain(|name, _| !topology.topics.contains(name));
        broker.deletions.send_replace(());
    }
    for spec in &topology.endpoints {
        for subscribers in topics.values_mut() {
            Arc::make_mut(subscribers).remove(&spec.name);
        }
        if let Some(queues) = endpoints.remove(&spec.name) {
            queues.delete();
        }
    }
}
