//! The topics and partitions that an endpoint reads.

use std::time::Duration;

use surebus_core::transport::{
    Capabilities, EndpointSpec, Name, QueueKind, build_delay_queue_name,
};

/// A topic that an endpoint's group reads.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Source {
    pub(crate) topic: String,
    pub(crate) role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Input,
    Subscribed,
    Attached,
    Quarantine,
    Delay(Duration),
}

impl Role {
    /// Whether other consumers read the topic too, so that the endpoint must not trim it.
    pub(crate) fn is_shared(self) -> bool {
        matches!(self, Self::Subscribed | Self::Attached)
    }

    /// Whether the topic's records are delivered to the endpoint's handlers as they arrive.
    pub(crate) fn is_handler_input(self) -> bool {
        self == Self::Input || self.is_shared()
    }
}

impl Source {
    pub(crate) fn input(endpoint: &Name) -> Self {
        Self { topic: endpoint.to_string(), role: Role::Input }
    }

    pub(crate) fn quarantine(endpoint: &Name) -> Self {
        Self { topic: QueueKind::Quarantine.name(endpoint), role: Role::Quarantine }
    }

    pub(crate) fn delays(endpoint: &Name) -> [Self; Capabilities::DELAY_TIERS.len()] {
        Capabilities::DELAY_TIERS.map(|tier| Self {
            topic: build_delay_queue_name(endpoint, tier),
            role: Role::Delay(tier),
        })
    }

    pub(crate) fn partitions(&self, count: i32) -> impl Iterator<Item = Partition> {
        (0..count).map(|index| Partition { topic: self.topic.clone(), index, role: self.role })
    }
}

/// One partition of a [`Source`].
#[derive(Clone)]
pub(crate) struct Partition {
    pub(crate) topic: String,
    pub(crate) index: i32,
    pub(crate) role: Role,
}

impl std::fmt::Display for Partition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "partition {} of topic `{}`", self.index, self.topic)
    }
}

/// The topics that `endpoint` declares as subscribed or attached.
pub(crate) fn list_declared_sources(endpoint: &EndpointSpec) -> Vec<Source> {
    let subscribed = endpoint.topics.iter().map(|topic| (topic.to_string(), Role::Subscribed));
    let attached = endpoint.attached.iter().map(|topic| (topic.clone(), Role::Attached));
    subscribed.chain(attached).map(|(topic, role)| Source { topic, role }).collect()
}
