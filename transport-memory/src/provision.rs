//! Creates and verifies endpoints, topics and subscriptions.

use std::sync::Arc;

use surebus_core::transport::{Provisioning, Topology, TransportError};

use crate::{
    client::{Broker, EndpointQueues, Entities},
    error::build_missing_error,
};

pub(crate) fn provision_topology(
    broker: &Broker,
    topology: &Topology,
    mode: Provisioning,
) -> Result<(), TransportError> {
    verify_ordering(broker, topology)?;
    match mode {
        Provisioning::Create => create_entities(broker, topology),
        Provisioning::Verify => verify_entities(broker, topology)?,
    }
    Ok(())
}

/// Fails if an endpoint that this bus consumes exists with the other value of `ordered`.
fn verify_ordering(broker: &Broker, topology: &Topology) -> Result<(), TransportError> {
    for spec in topology.endpoints.iter().filter(|spec| spec.consumed) {
        if broker.find_endpoint(&spec.name).is_ok_and(|queues| queues.is_ordered != spec.ordered) {
            let (name, existing_mode) =
                (&spec.name, if spec.ordered { "unordered" } else { "ordered" });
            return Err(TransportError::refused(format!(
                "endpoint `{name}` was created as {existing_mode}, which cannot change; use \
                 another name"
            )));
        }
    }
    Ok(())
}

fn create_entities(broker: &Broker, topology: &Topology) {
    let Entities { endpoints, topics } = &mut *broker.entities.write();
    for topic in &topology.topics {
        topics.entry(topic.clone()).or_default();
    }
    for spec in &topology.endpoints {
        let create_queues = || {
            Arc::new(EndpointQueues::new(spec.name.clone(), spec.ordered, broker.config.capacity))
        };
        let queues = endpoints.entry(spec.name.clone()).or_insert_with(create_queues);
        for topic in &spec.topics {
            let subscribers = Arc::make_mut(topics.entry(topic.clone()).or_default());
            subscribers.insert(spec.name.clone(), Arc::clone(queues));
        }
    }
}

fn verify_entities(broker: &Broker, topology: &Topology) -> Result<(), TransportError> {
    for spec in &topology.endpoints {
        broker.find_endpoint(&spec.name)?;
        for topic in &spec.topics {
            if !broker.find_subscribers(topic)?.contains_key(&spec.name) {
                let entity = format!("the subscription of `{}` to topic", spec.name);
                return Err(build_missing_error(&entity, topic));
            }
        }
    }
    topology.topics.iter().try_for_each(|topic| broker.find_subscribers(topic).map(drop))
}
