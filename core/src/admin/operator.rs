//! Inspects, provisions and verifies endpoints.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;

use crate::{
    broker::{call_broker_for_topology, require_endpoint_capabilities, validate_names},
    error::Error,
    message::Name,
    runtime::call_broker,
    send::Producer,
    transport::{EndpointUsage, Provisioning, QueueKind, Topology, TransportAdmin},
};

/// The operations on endpoints that need none of their handlers, from [`Bus::operator`](crate::Bus::operator).
///
/// Those on parked messages are in [`Parked`](crate::Parked).
#[derive(Clone, Copy)]
pub struct Operator<'a> {
    pub(super) producer: &'a Producer,
}

/// The message counts, consumers and subscriptions of an endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// Its name.
    pub endpoint: String,
    /// Messages that wait for a handler. Those that an instance has received and not settled may be
    /// excluded.
    pub waiting: u64,
    /// Messages whose delay or redelivery is not yet due.
    pub delayed: u64,
    /// Messages in `_error`.
    pub errors: u64,
    /// Messages in `_skipped`.
    pub skipped: u64,
    /// Reports in `_fault`.
    pub faults: u64,
    /// The number of instances that consume it, if the broker reports that.
    pub consumers: Option<u32>,
    /// Whether a running browse, replay or purge holds parked messages that are not counted here.
    pub hidden: bool,
    /// The topics that it subscribes to, if the broker reports them, each with the number of
    /// messages that would be lost with the subscription.
    pub subscriptions: Option<BTreeMap<String, u64>>,
    /// Conditions on the broker that block or can lose its messages, each with its cause and its fix.
    pub problems: Vec<String>,
    /// Conditions on the broker that weaken a guarantee, or that could not be checked.
    pub warnings: Vec<String>,
}

impl<'a> Operator<'a> {
    pub(crate) fn new(producer: &'a Producer) -> Self {
        Self { producer }
    }

    /// The names of all endpoints, or `None` if the broker cannot list them for this account.
    pub async fn endpoints(&self) -> Result<Option<Vec<String>>, Error> {
        let names = call_broker(self.admin().list_endpoints()).await?;
        Ok(names.map(|names| names.iter().map(Name::to_string).collect()))
    }

    /// Returns the status of `endpoint`. The counts are not an atomic snapshot.
    ///
    /// If the broker cannot count a queue, this fails as [`Unknown`](crate::transport::ErrorKind::Unknown).
    pub async fn status(&self, endpoint: &str) -> Result<EndpointStatus, Error> {
        let (name, broker) = (Name::new(endpoint)?, &self.producer.broker);
        // This runs first, so that the error for a missing endpoint names the endpoint and not one
        // of its queues.
        let EndpointUsage {
            consumers,
            scan_in_progress: hidden,
            subscriptions,
            problems,
            warnings,
        } = self.describe_endpoint(&name).await?;
        let (waiting, delayed, errors, skipped, faults) = tokio::try_join!(
            broker.count_waiting(&name),
            broker.count_delayed(&name),
            broker.count_messages(&name, QueueKind::Error),
            broker.count_messages(&name, QueueKind::Skipped),
            broker.count_messages(&name, QueueKind::Fault),
        )?;
        Ok(EndpointStatus {
            endpoint: endpoint.to_owned(),
            waiting,
            delayed,
            errors,
            skipped,
            faults,
            consumers,
            hidden,
            subscriptions,
            problems,
            warnings,
        })
    }

    /// Creates the missing parts of `topology`, as its application would at start-up. It deletes
    /// nothing.
    pub async fn provision(&self, topology: &Topology) -> Result<(), Error> {
        self.validate_topology(topology)?;
        let provisioned = self.admin().provision(topology, Provisioning::Create);
        Ok(call_broker_for_topology(topology, provisioned).await?)
    }

    /// Fails if a part of `topology` is missing or wrong. It changes nothing.
    pub async fn check(&self, topology: &Topology) -> Result<(), Error> {
        self.validate_topology(topology)?;
        Ok(call_broker_for_topology(topology, self.admin().verify_topology(topology)).await?)
    }

    /// Refuses a topology that an application could not start with on this transport.
    pub(super) fn validate_topology(&self, topology: &Topology) -> Result<(), Error> {
        let capabilities = self.producer.capabilities();
        for spec in &topology.endpoints {
            require_endpoint_capabilities(spec, capabilities)?;
        }
        validate_names(topology, capabilities)
    }

    pub(super) async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, Error> {
        Ok(call_broker(self.admin().describe_endpoint(endpoint)).await?)
    }

    pub(super) fn admin(&self) -> &dyn TransportAdmin {
        self.producer.broker.admin()
    }
}

impl fmt::Debug for Operator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operator").field(&self.producer.capabilities().transport).finish()
    }
}
