//! The Kafka transport of surebus, on rdkafka.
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

pub use config::Token;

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
    config::Config, connection::Clients, receive::KafkaReceiver, replies::ReplyConsumer,
    scan::ParkedScan,
};

/// One bus's connection to Kafka.
///
/// It has one producer, and one member of a consumer group for each endpoint.
pub struct Kafka {
    clients: Arc<Clients>,
}

impl Kafka {
    /// Parses a URL such as `kafkas://user:password@one:9093,two:9093?cacertfile=ca.pem`. This does
    /// not connect.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Config::parse(url).map(Self::new)
    }

    /// Authenticates by SASL OAUTHBEARER, with tokens from `fetch`. The clients call `fetch` on
    /// their own threads, so it may block.
    ///
    /// rdkafka's admin client does not support tokens. Either add
    /// [`administered_through`](Self::administered_through), or start the bus as `verify_only` and
    /// create and trim the topics with another tool.
    #[must_use]
    pub fn oauth_bearer<E: fmt::Display>(
        self,
        fetch: impl Fn() -> Result<Token, E> + Send + Sync + 'static,
    ) -> Self {
        let mut config = self.clients.config.clone();
        config
            .connection
            .set_token_provider(Arc::new(move || fetch().map_err(|error| error.to_string())));
        Self::new(config)
    }

    /// Uses the hosts and the credentials of `url` to create, verify and trim topics.
    pub fn administered_through(self, url: &str) -> Result<Self, Error> {
        let admin_connection = Some(Config::parse(url)?.connection);
        Ok(Self::new(Config { admin_connection, ..self.clients.config.clone() }))
    }

    fn new(config: Config) -> Self {
        Self { clients: Arc::new(Clients::new(config)) }
    }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kafka").field(&self.clients.config.connection.hosts).finish()
    }
}

#[async_trait]
impl Transport for Kafka {
    fn capabilities(&self) -> Capabilities {
        self.clients.config.capabilities()
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.clients.status()
    }

    async fn connect(&self) -> Result<(), TransportError> {
        self.clients.connect().await
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        send::send_message(&self.clients, message).await
    }

    async fn cancel_scheduled(&self, _: &Route, _: u64) -> Result<(), TransportError> {
        Err(TransportError::unsupported(Capability::CancelSchedule))
    }

    async fn open_receiver(
        &self,
        endpoint: &EndpointSpec,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        Ok(Box::new(KafkaReceiver::open(&self.clients, endpoint).await?))
    }

    async fn open_attached_receiver(&self, _: &str) -> Result<Box<dyn Receiver>, TransportError> {
        Err(TransportError::unsupported(Capability::AttachingQueues))
    }

    async fn open_reply_receiver(
        &self,
        mode: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError> {
        Ok(Box::new(ReplyConsumer::open(&self.clients, mode).await?))
    }

    fn is_reply_address(&self, address: &str) -> bool {
        config::is_reply_address(address)
    }

    async fn close(&self) {
        self.clients.close().await;
    }
}

#[async_trait]
impl TransportAdmin for Kafka {
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>, TransportError> {
        Ok(self
            .clients
            .run_blocking(client::metadata::fetch_cluster_id)
            .await?
            .map(BrokerIdentity::Id))
    }

    async fn provision(
        &self,
        topology: &Topology,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        provision::provision(&self.clients, topology, mode).await
    }

    async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        provision::verify_topology(&self.clients, topology).await
    }

    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        provision::restore_subscriptions(&self.clients, endpoint, mode).await
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        None
    }

    async fn count_messages(
        &self,
        endpoint: &Name,
        queue: QueueKind,
    ) -> Result<u64, TransportError> {
        admin::counts::count_messages(&self.clients, endpoint, queue).await
    }

    async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        admin::counts::count_delayed(&self.clients, endpoint).await
    }

    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Box<dyn Scan>, TransportError> {
        Ok(Box::new(ParkedScan::open(&self.clients, endpoint, options.queue).await?))
    }

    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>, TransportError> {
        self.clients.run_blocking(admin::endpoints::list_endpoints).await.map(Some)
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, TransportError> {
        admin::endpoints::describe_endpoint(&self.clients, endpoint).await
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<(), TransportError> {
        admin::endpoints::unsubscribe(&self.clients, endpoint, topic).await
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool, TransportError> {
        admin::removal::remove_if_empty(&self.clients, &endpoint.name).await
    }

    async fn remove_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        admin::removal::remove_topology(&self.clients, topology).await
    }
}
