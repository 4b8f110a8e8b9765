//! What must exist on a broker, and the names that it has there.

use std::{collections::BTreeSet, time::Duration};

use crate::message::{FAULT_SUFFIX, Name};

/// The suffix of every reply address that the library creates.
pub const REPLY_SUFFIX: &str = "_reply";

/// What must exist on the broker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topology {
    /// The endpoints, each with all its [queues](QueueKind), delay queues and subscriptions.
    pub endpoints: Vec<EndpointSpec>,
    /// The topics, including all that the endpoints subscribe to.
    pub topics: BTreeSet<Name>,
}

impl Topology {
    /// Exactly these endpoints and topics.
    pub fn new(endpoints: Vec<EndpointSpec>, topics: BTreeSet<Name>) -> Self {
        Self { endpoints, topics }
    }

    /// These endpoints, and the topics that they subscribe to.
    pub fn from_endpoints(endpoints: Vec<EndpointSpec>) -> Self {
        let topics = endpoints.iter().flat_map(|endpoint| endpoint.topics.clone()).collect();
        Self { endpoints, topics }
    }

    /// These topics, and no endpoint.
    pub fn from_topics(topics: impl IntoIterator<Item = Name>) -> Self {
        Self { endpoints: Vec::new(), topics: topics.into_iter().collect() }
    }
}

/// The broker's view of an endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointSpec {
    /// The endpoint's name.
    pub name: Name,
    /// The subscribed topics. Other existing subscriptions are kept.
    pub topics: BTreeSet<Name>,
    /// The external topics that it consumes, as named on the broker. They are never created, changed or
    /// removed.
    pub attached: BTreeSet<String>,
    /// The bindings to external exchanges. Other existing bindings are kept.
    pub bindings: BTreeSet<ExchangeRoute>,
    /// The external queues that are forwarded to it. Provisioning only checks that they exist.
    pub attached_queues: BTreeSet<String>,
    /// Whether this bus consumes it. If not, its existing resources are accepted with any settings.
    pub consumed: bool,
    /// Whether the messages of each key keep their order. See [`Receiver`](super::Receiver). This is
    /// fixed when the endpoint is created, and provisioning rejects a mismatch that would matter.
    pub ordered: bool,
    /// The number of handlers that this process runs at once, for a transport that locks each key.
    pub concurrency: usize,
}

impl EndpointSpec {
    /// An unordered endpoint that subscribes to `topics`, and has no external source.
    pub fn new(name: Name, topics: BTreeSet<Name>, consumed: bool) -> Self {
        let (attached, bindings, attached_queues) = Default::default();
        Self {
            name,
            topics,
            attached,
            bindings,
            attached_queues,
            consumed,
            ordered: false,
            concurrency: 1,
        }
    }
}

/// An external exchange, and a routing key for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExchangeRoute {
    /// The exchange's name on the broker.
    pub exchange: String,
    /// The routing key of a publish, or the pattern of a binding.
    pub key: String,
}

impl ExchangeRoute {
    /// The frozen form in outbox rows and derived ids. Either part can contain any character, so it is
    /// a JSON array.
    pub(crate) fn to_text(&self) -> String {
        serde_json::json!([self.exchange, self.key]).to_string()
    }

    pub(crate) fn from_text(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().map(|(exchange, key)| Self { exchange, key })
    }
}

/// What start-up does about the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provisioning {
    /// Create what is missing.
    Create,
    /// Change nothing, and fail as `Missing` if anything is missing.
    Verify,
}

/// One of the queues that every endpoint has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QueueKind {
    /// Messages that wait for a handler.
    Input,
    /// Suspects: messages that were unsettled when processes crashed, and wait to run in isolation.
    Quarantine,
    /// Messages that failed. They never expire.
    Error,
    /// Messages that no handler accepts. They never expire.
    Skipped,
    /// Fault reports, within [`FAULT_BOUNDS`].
    Fault,
}

impl QueueKind {
    /// Every kind, each after the queues that a broker might dead-letter its messages to.
    pub const ALL: [Self; 5] =
        [Self::Error, Self::Skipped, Self::Fault, Self::Input, Self::Quarantine];

    /// The name of this queue of `endpoint` on the broker.
    pub fn name(self, endpoint: &Name) -> String {
        let suffix = match self {
            Self::Input => "",
            Self::Quarantine => "_suspect",
            Self::Error => "_error",
            Self::Skipped => "_skipped",
            Self::Fault => FAULT_SUFFIX,
        };
        format!("{endpoint}{suffix}")
    }
}

/// Returns the name of the queue in which messages for `endpoint` wait for the delay `tier`.
pub fn build_delay_queue_name(endpoint: &Name, tier: Duration) -> String {
    format!("{endpoint}_delay_{}s", tier.as_secs())
}

/// The retention limits of [`QueueKind::Fault`]. The oldest reports are dropped first.
#[derive(Clone, Copy, Debug)]
pub struct FaultBounds {
    /// The maximum number of reports.
    pub messages: u32,
    /// The maximum total of body bytes.
    pub bytes: u32,
    /// The maximum age.
    pub age: Duration,
}

/// The retention limits of every endpoint's [`QueueKind::Fault`].
pub const FAULT_BOUNDS: FaultBounds =
    FaultBounds { messages: 10_000, bytes: 64 << 20, age: Duration::from_hours(7 * 24) };
