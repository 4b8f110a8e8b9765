//! The in-memory transport of surebus, for tests and for a first run.
//!
//! It behaves like a broker: messages are serialized, queues are bounded, deliveries are counted
//! and consumers compete. Its timers are tokio's, so they follow a paused clock. Nothing outlives
//! the process.
//!
//! # Writing a transport
//!
//! This is the shortest implementation of [`surebus_core::transport`], and every transport uses the
//! same file names. Each module imports only from those above it:
//!
//! | module | job |
//! |---|---|
//! | `error` | builds [`TransportError`]s |
//! | `config` | parses the URL, and declares the [`Capabilities`] |
//! | `client` | what is specific to the broker, which here is the broker itself |
//! | `provision` | creates and verifies a [`Topology`] |
//! | `send` | sends and cancels messages |
//! | `settle` | implements [`Settler`](surebus_core::transport::Settler) |
//! | `receive` | implements [`Receiver`] |
//! | `replies` | implements [`ReplyReceiver`] |
//! | `scan` | implements [`Scan`] |
//! | `admin` | counts, lists and removes |
//!
//! A transport for a real broker adds `names`, `mapping` and `connection` after `config`. It does
//! not need this one's two throughput optimizations, `client::deferred_drop` and
//! `send::yield_to_run_queue`.
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod admin;
mod client;
mod config;
mod error;
mod provision;
mod receive;
mod replies;
mod scan;
mod send;
mod settle;

use std::{collections::BTreeSet, fmt, sync::Arc};

use surebus_core::{
    Error,
    transport::{
        BrokerIdentity, Capabilities, Capability, Confirmation, EndpointSpec, EndpointUsage, Name,
        Outgoing, Provisioning, QueueKind, REPLY_SUFFIX, Receiver, ReplyReceiver, Route, Scan,
        ScanOptions, Status, Topology, Transport, TransportAdmin, TransportError, async_trait,
    },
};
use tokio::sync::watch;

use crate::{
    client::Broker, config::Config, receive::Consumer, replies::ReplyQueue, scan::ParkedScan,
};

/// A broker in this process. Clones refer to the same broker, so several buses can share it.
#[derive(Clone)]
pub struct Memory {
    broker: Arc<Broker>,
    status: watch::Sender<Status>,
}

impl Memory {
    /// A new, empty broker.
    pub fn new() -> Self {
        Self::from_config(Config::default())
    }

    /// A new, empty broker with the settings of a URL such as `memory://?capacity=1000`.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Config::parse(url).map(Self::from_config)
    }

    fn from_config(config: Config) -> Self {
        Self { broker: Arc::new(Broker::new(config)), status: watch::Sender::new(Status::Up) }
    }
}

impl Default for Memory {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory").field(&self.broker.config).finish()
    }
}

#[async_trait]
impl Transport for Memory {
    fn capabilities(&self) -> Capabilities {
        self.broker.config.capabilities()
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    async fn connect(&self) -> Result<(), TransportError> {
        Ok(())
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        send::send_message(&self.broker, message).await.map(Confirmation::ready)
    }

    async fn cancel_scheduled(&self, route: &Route, ticket: u64) -> Result<(), TransportError> {
        send::cancel_scheduled(&self.broker, route, ticket)
    }

    async fn open_receiver(
        &self,
        endpoint: &EndpointSpec,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        Ok(Box::new(Consumer::new(self.broker.find_endpoint(&endpoint.name)?)))
    }

    async fn open_attached_receiver(&self, _: &str) -> Result<Box<dyn Receiver>, TransportError> {
        Err(TransportError::unsupported(Capability::AttachingQueues))
    }

    async fn open_reply_receiver(
        &self,
        _: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError> {
        Ok(Box::new(ReplyQueue::open(self.broker.replies.clone())))
    }

    fn is_reply_address(&self, address: &str) -> bool {
        address.ends_with(REPLY_SUFFIX)
    }

    async fn close(&self) {}
}

#[async_trait]
impl TransportAdmin for Memory {
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>, TransportError> {
        Ok(None)
    }

    async fn provision(
        &self,
        topology: &Topology,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        provision::provision_topology(&self.broker, topology, mode)
    }

    async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.provision(topology, Provisioning::Verify).await
    }

    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        let topology = Topology::from_endpoints(vec![endpoint.clone()]);
        provision::provision_topology(&self.broker, &topology, mode)
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        Some(self.broker.deletions.subscribe())
    }

    async fn count_messages(
        &self,
        endpoint: &Name,
        kind: QueueKind,
    ) -> Result<u64, TransportError> {
        admin::count_messages(&self.broker, endpoint, kind)
    }

    async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        admin::count_delayed(&self.broker, endpoint)
    }

    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Box<dyn Scan>, TransportError> {
        Ok(Box::new(ParkedScan::new(self.broker.find_endpoint(endpoint)?, options.queue)))
    }

    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>, TransportError> {
        Ok(Some(admin::list_endpoints(&self.broker)))
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, TransportError> {
        admin::describe_endpoint(&self.broker, endpoint)
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<(), TransportError> {
        admin::unsubscribe(&self.broker, endpoint, topic);
        Ok(())
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool, TransportError> {
        admin::remove_if_empty(&self.broker, endpoint)
    }

    async fn remove_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        admin::remove_topology(&self.broker, topology);
        Ok(())
    }
}
