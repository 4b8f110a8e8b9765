//! Checks a topology against a broker's capabilities and naming rules.

use std::collections::BTreeSet;

use crate::{
    capability::{Capabilities, Capability},
    error::Error,
    message::FAULT_SUFFIX,
    transport::{EndpointSpec, Topology},
};

/// Fails if `spec` needs a capability that is not in `capabilities`.
pub(crate) fn require_endpoint_capabilities(
    spec: &EndpointSpec,
    capabilities: &Capabilities,
) -> Result<(), Error> {
    let requirements = [
        (!spec.attached.is_empty(), Capability::Attaching),
        (!spec.attached_queues.is_empty(), Capability::AttachingQueues),
        (!spec.bindings.is_empty(), Capability::Exchanges),
        (spec.ordered, Capability::OrderingByKey),
    ];
    let needed_by = format!("endpoint `{}`", spec.name);
    requirements
        .into_iter()
        .filter(|(is_required, _)| *is_required)
        .try_for_each(|(_, capability)| capabilities.require(capability, &needed_by))
}

/// Fails if a name in `topology` is duplicated, ambiguous or too long.
pub(crate) fn validate_names(
    topology: &Topology,
    capabilities: &Capabilities,
) -> Result<(), Error> {
    let mut endpoint_names = BTreeSet::new();
    for EndpointSpec { name, .. } in &topology.endpoints {
        if !endpoint_names.insert(name) {
            return Err(Error::Config(format!(
                "endpoint `{name}` is declared twice; merge the two"
            )));
        }
        if topology.topics.contains(name)
            || topology.topics.contains(&name.with_suffix(FAULT_SUFFIX))
        {
            return Err(Error::Config(format!(
                "`{name}` names both an endpoint and a topic, which some brokers cannot tell apart; \
                 rename one"
            )));
        }
    }
    let (transport, max_bytes) = (&capabilities.transport, capabilities.limits.name_bytes);
    let mut names = endpoint_names.into_iter().chain(&topology.topics);
    match names.find(|name| name.base_name().len() > max_bytes) {
        Some(name) => Err(Error::Config(format!(
            "the name `{name}` is longer than the {max_bytes} bytes that {transport} allows; shorten it"
        ))),
        None => Ok(()),
    }
}
