//! The health and the counters that a bus reports.

use serde::Serialize;

/// A snapshot of the state of a bus. It is serializable, so that a health check can return it directly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// The lifecycle phase of the bus.
    pub phase: Phase,
    /// Why the bus cannot send, or `None` if it can.
    pub problem: Option<String>,
    /// Why outbox rows are not being sent, if any are stuck: dead or failing rows, no relay, or a
    /// store's error. Readiness is not affected.
    pub outbox_problem: Option<String>,
    /// The endpoints and topics to which sends currently fail, each with the cause. Readiness is not
    /// affected.
    pub destination_problems: Vec<String>,
    /// Its endpoints, in the order of their declaration.
    pub endpoints: Vec<EndpointHealth>,
}

/// The lifecycle phase of a bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Processing messages, or waiting for the broker.
    Running,
    /// Shutting down, and finishing the work in progress.
    Draining,
    /// Shut down.
    Stopped,
}

/// The state of one endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EndpointHealth {
    /// The endpoint's name.
    pub name: String,
    /// Its connection state.
    pub state: EndpointState,
    /// Whether it is paused. That affects neither liveness nor readiness.
    pub flow: Flow,
    /// Why it is cooling down or probing.
    pub tripped_by: Option<String>,
    /// The keys whose first message has exhausted its retries, and is still being retried.
    pub held_keys: Vec<String>,
    /// Why it is not connected, or cannot settle a delivery.
    pub problem: Option<String>,
    /// The last message loss: what the broker deleted before the endpoint had read it. It stays set
    /// while the bus runs, and does not affect readiness.
    pub alarm: Option<String>,
}

/// The connection state of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EndpointState {
    /// Connecting to its queue.
    Connecting,
    /// Connected to its queue.
    Consuming,
    /// No longer consuming, because the bus was shut down.
    Stopped,
}

/// The flow state of an endpoint: whether it starts new deliveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Flow {
    /// Deliveries start normally.
    Open,
    /// Paused until the application resumes it.
    Paused,
    /// Paused temporarily, because a circuit breaker or the kill switch has tripped, or a store is
    /// down.
    CoolingDown,
    /// Deliveries start one at a time, until one succeeds.
    Probing,
}

impl Health {
    /// The result for a liveness probe. An outage never makes this false, because restarting the
    /// process would not restore the broker.
    pub fn is_live(&self) -> bool {
        self.phase != Phase::Stopped
    }

    /// Whether the bus can send and all its endpoints consume.
    pub fn is_ready(&self) -> bool {
        let consuming = |endpoint: &EndpointHealth| endpoint.state == EndpointState::Consuming;
        self.phase == Phase::Running
            && self.problem.is_none()
            && self.endpoints.iter().all(consuming)
    }
}

/// Counts of notable events that return no error, since the bus started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Publishes that had no subscriber, where the broker reports that.
    pub unrouted: u64,
    /// Messages completed without a handler, because the endpoint ignores their type.
    pub ignored: u64,
    /// Faults that could not be stored or published.
    pub lost_faults: u64,
    /// Replies that could not be sent to their requester.
    pub lost_replies: u64,
    /// Replies that arrived after their requester had stopped waiting.
    pub late_replies: u64,
    /// Deliveries that the broker requeued before they were settled. They are delivered again.
    pub stale_deliveries: u64,
    /// Deliveries that were completed without running a handler, because the inbox had all their
    /// handlers as done, or their blob had been deleted as consumed.
    pub duplicates: u64,
    /// Bodies that were stored in the claim check.
    pub offloaded: u64,
    /// Bodies that were deleted from the claim check because their retention had expired.
    pub blobs_swept: u64,
    /// Completed messages whose blob or pin should have been deleted, and was not.
    pub blobs_left: u64,
}
