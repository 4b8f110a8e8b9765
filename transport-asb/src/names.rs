//! The paths of an endpoint's entities, and the names of links.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use surebus_core::transport::{
    EndpointSpec, Name, QueueKind, REPLY_SUFFIX, Route, Topology, TransportError,
};
use uuid::Uuid;

use crate::config::{MAX_NAME_BYTES, is_valid_entity_name};

pub(crate) const DEAD_LETTER_SUFFIX: &str = "/$DeadLetterQueue";
pub(crate) const TRANSFER_DEAD_LETTER_SUFFIX: &str = "/$Transfer/$DeadLetterQueue";

/// The kinds that are separate queues. `Error` consists of dead-letter queues instead.
pub(crate) const ALL_QUEUES: [QueueKind; 4] =
    [QueueKind::Input, QueueKind::Quarantine, QueueKind::Skipped, QueueKind::Fault];

/// The queues that hold messages, as opposed to fault reports.
pub(crate) const MESSAGE_QUEUES: [QueueKind; 3] =
    [QueueKind::Input, QueueKind::Quarantine, QueueKind::Skipped];

const MAX_SUBSCRIPTION_NAME_BYTES: usize = 50;

pub(crate) fn build_route_path(route: &Route) -> Result<String, TransportError> {
    Ok(match route {
        Route::Endpoint(name, QueueKind::Error) => format!("{name}{DEAD_LETTER_SUFFIX}"),
        Route::Endpoint(name, queue_kind) => queue_kind.name(name),
        Route::Topic(name) => name.to_string(),
        Route::Reply(address) => address.clone(),
        Route::Exchange(_) => return Err(TransportError::refused("Service Bus has no exchanges")),
    })
}

/// The path of the subscription that forwards `topic` to `endpoint`. It has the name of `endpoint`.
///
/// A name over the service's limit is truncated, and ends in a digest so that two names never
/// collide. The `_` before the digest prevents a collision with the name of another endpoint.
pub(crate) fn build_subscription_path(topic: &str, endpoint: &Name) -> String {
    let name = endpoint.as_str();
    if name.len() <= MAX_SUBSCRIPTION_NAME_BYTES {
        return format!("{topic}/Subscriptions/{name}");
    }
    let digest = hex::encode(&Sha256::digest(name)[..8]);
    format!(
        "{topic}/Subscriptions/{}_{digest}",
        &name[..MAX_SUBSCRIPTION_NAME_BYTES - 1 - digest.len()]
    )
}

/// Every topic that `spec` consumes, with the path of its subscription.
pub(crate) fn list_subscriptions(spec: &EndpointSpec) -> impl Iterator<Item = (&str, String)> {
    let topics =
        spec.topics.iter().map(Name::as_str).chain(spec.attached.iter().map(String::as_str));
    topics.map(|topic| (topic, build_subscription_path(topic, &spec.name)))
}

pub(crate) fn generate_link_name(purpose: &str) -> String {
    format!("surebus-{purpose}-{}", Uuid::now_v7())
}

/// A bus generates this name once, so replies that were sent during an outage still reach it.
pub(crate) fn generate_reply_queue_name() -> String {
    format!("surebus-{}{REPLY_SUFFIX}", Uuid::now_v7().simple())
}

/// Validates the names of attached topics and queues. The names that the bus generates are always valid.
pub(crate) fn validate_names(topology: &Topology) -> Result<(), TransportError> {
    let queues = topology
        .endpoints
        .iter()
        .flat_map(|spec| ALL_QUEUES.map(|queue_kind| queue_kind.name(&spec.name)));
    let library_names = queues.chain(topology.topics.iter().map(Name::to_string));
    let mut spellings: BTreeMap<_, _> = library_names.map(|name| (name.clone(), name)).collect();
    let attached =
        topology.endpoints.iter().flat_map(|spec| spec.attached.union(&spec.attached_queues));
    for name in attached {
        if !is_valid_entity_name(name) {
            return Err(TransportError::refused(format!(
                "{name:?} cannot name a Service Bus entity; give up to {MAX_NAME_BYTES} letters, \
                 digits, `.`, `-`, `_` and `/`, with a letter or a digit at each end"
            )));
        }
        let known = spellings.entry(name.to_ascii_lowercase()).or_insert_with(|| name.clone());
        if known != name {
            return Err(TransportError::refused(format!(
                "`{name}` and `{known}` are one name to Service Bus, which ignores case; use one \
                 spelling, or rename one"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_with_a_common_prefix_get_distinct_subscriptions() {
        let build_path = |name: String| build_subscription_path("t", &Name::new(&name).unwrap());
        let prefix = "a".repeat(50);
        assert_eq!(build_path(prefix.clone()), format!("t/Subscriptions/{prefix}"));
        assert_eq!(
            build_path(format!("{prefix}1")),
            format!("t/Subscriptions/{}_72c7bf82fc25c4c8", &prefix[..33])
        );
        assert_ne!(build_path(format!("{prefix}1")), build_path(format!("{prefix}2")));
    }
}
