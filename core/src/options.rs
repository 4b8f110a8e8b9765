//! Options that can be read from a configuration file. Each value overrides what the code has set, and
//! an omitted key changes nothing.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;

use crate::policy::{CircuitBreaker, KillSwitch, Ordered, RateLimit, Redelivery, Retry};

/// The policy of a handler, for [`Handler::policy`](crate::Handler::policy). Each field corresponds to
/// the `Handler` method of the same name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HandlerPolicy {
    /// The retries within this process.
    pub retry: Option<Retry>,
    /// The redeliveries through the broker, after the retries are exhausted.
    pub redelivery: Option<Redelivery>,
    /// The timeout of one attempt.
    #[serde(with = "humantime_serde")]
    pub timeout: Option<Duration>,
    /// The maximum number of concurrent attempts.
    pub concurrency_limit: Option<usize>,
    /// The maximum rate at which attempts start.
    pub rate_limit: Option<RateLimit>,
    /// When the handler's failures pause the endpoint.
    pub circuit_breaker: Option<CircuitBreaker>,
}

/// The options of an endpoint and its handlers, for [`Endpoint::options`](crate::Endpoint::options).
/// Each field except `handlers` corresponds to the `Endpoint` method of the same name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EndpointOptions {
    /// The maximum number of messages that are handled concurrently.
    pub concurrency: Option<usize>,
    /// Makes the endpoint ordered, and selects what happens when a message keeps failing.
    pub ordered: Option<Ordered>,
    /// When failed deliveries pause the endpoint.
    pub kill_switch: Option<KillSwitch>,
    /// The redeliveries of a message with an unknown type or handler, before it goes to `_skipped`.
    pub grace: Option<Redelivery>,
    /// Handlers that count as done, besides those that the code retires.
    pub retired: Vec<String>,
    /// Types to complete without a handler, besides those that the code ignores.
    pub ignore: Vec<String>,
    /// Whether to ignore every type that has no handler.
    pub ignore_unknown: Option<bool>,
    /// Policies by handler name. An unknown name fails start-up.
    pub handlers: BTreeMap<String, HandlerPolicy>,
}

/// The options of a bus and its endpoints, for [`BusBuilder::options`](crate::BusBuilder::options).
/// Each field except `endpoints` corresponds to the `BusBuilder` method of the same name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BusOptions {
    /// The timeout of one send.
    #[serde(with = "humantime_serde")]
    pub send_timeout: Option<Duration>,
    /// How long a shutdown waits for handlers.
    #[serde(with = "humantime_serde")]
    pub drain_timeout: Option<Duration>,
    /// Whether start-up only verifies the topology, and creates nothing on the broker.
    pub verify_only: Option<bool>,
    /// Whether to start while the broker is unreachable.
    pub start_offline: Option<bool>,
    /// Options by endpoint name. An unknown name fails start-up.
    pub endpoints: BTreeMap<String, EndpointOptions>,
}
