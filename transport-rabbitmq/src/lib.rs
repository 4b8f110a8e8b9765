//! The RabbitMQ transport of surebus, on lapin.
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod admin;
mod client;
mod config;
mod connection;
mod error;
#[cfg(test)]
mod fuzz;
mod mapping;
mod names;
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
        Outgoing, Provisioning, QueueKind, Receiver, ReplyReceiver, Route, Scan, ScanOptions,
        Status, Topology, Transport, TransportAdmin, TransportError, async_trait,
    },
};
use tokio::sync::watch;

use crate::{
    admin::QueueCounter,
    config::{Config, format_address},
    connection::{AdminConnection, Connector},
    receive::Consumer,
    replies::ReplyQueue,
    scan::ParkedScan,
    send::Publisher,
};

/// One bus's connection to RabbitMQ.
///
/// Sending, administration and each endpoint use separate AMQP connections, so that consumers can
/// drain the queues while the broker blocks publishers.
pub struct RabbitMq {
    connector: Arc<Connector>,
    publisher: Publisher,
    admin: AdminConnection,
    counter: QueueCounter,
}

impl RabbitMq {
    /// Parses a URL such as `amqps://user:password@one,two:5671/vhost?cacertfile=ca.pem`. Does not
    /// connect.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        let connector = Arc::new(Connector::new(Config::parse(url)?));
        Ok(Self {
            publisher: Publisher::new(Arc::clone(&connector)),
            admin: AdminConnection::new(Arc::clone(&connector), "administration"),
            counter: QueueCounter::new(Arc::clone(&connector)),
            connector,
        })
    }
}

impl fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.connector.config.hosts.iter().map(format_address)).finish()
    }
}

#[async_trait]
impl Transport for RabbitMq {
    fn capabilities(&self) -> Capabilities {
        self.connector.config.capabilities()
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.publisher.status()
    }

    async fn connect(&self) -> Result<(), TransportError> {
        self.publisher.connect().await
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        self.publisher.send(message).await
    }

    async fn cancel_scheduled(&self, _: &Route, _: u64) -> Result<(), TransportError> {
        Err(TransportError::unsupported(Capability::CancelSchedule))
    }

    async fn open_receiver(
        &self,
        endpoint: &EndpointSpec,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        Ok(Box::new(Consumer::open(&self.connector, endpoint).await?))
    }

    async fn open_attached_receiver(
        &self,
        queue: &str,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        Ok(Box::new(Consumer::open_on_queue(&self.connector, queue, false).await?))
    }

    async fn open_reply_receiver(
        &self,
        _: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError> {
        Ok(Box::new(ReplyQueue::open(&self.connector).await?))
    }

    fn is_reply_address(&self, address: &str) -> bool {
        names::is_reply_address(address)
    }

    async fn close(&self) {
        tokio::join!(self.publisher.close(), self.admin.close(), self.counter.close());
    }
}

#[async_trait]
impl TransportAdmin for RabbitMq {
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>, TransportError> {
        Ok(Some(self.connector.identify_broker()))
    }

    async fn provision(
        &self,
        topology: &Topology,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        provision::provision_topology(&self.admin, topology, mode).await
    }

    async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.provision(topology, Provisioning::Verify).await
    }

    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        provision::restore_subscriptions(&self.admin, endpoint, mode).await
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        None
    }

    async fn count_messages(
        &self,
        endpoint: &Name,
        kind: QueueKind,
    ) -> Result<u64, TransportError> {
        self.counter.count_ready(&kind.name(endpoint)).await
    }

    async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        self.counter.count_delayed(endpoint).await
    }

    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Box<dyn Scan>, TransportError> {
        let queue = options.queue.name(endpoint);
        let verified_count = self.counter.count_ready(&queue);
        Ok(Box::new(ParkedScan::open(&self.connector, &queue, verified_count).await?))
    }

    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>, TransportError> {
        Ok(None)
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, TransportError> {
        admin::describe_endpoint(&self.admin, &self.counter, endpoint).await
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<(), TransportError> {
        admin::unsubscribe(&self.admin, endpoint, topic).await
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool, TransportError> {
        admin::remove_if_empty(Arc::clone(&self.connector), endpoint.clone()).await
    }

    async fn remove_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        admin::remove_topology(&self.admin, topology).await
    }
}

#[cfg(test)]
fn seeded_proptest_config() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
