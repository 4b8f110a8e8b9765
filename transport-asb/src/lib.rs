//! The Azure Service Bus transport of surebus, on fe2o3-amqp.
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

pub use azure_core::credentials::TokenCredential;
use surebus_core::{
    Error,
    transport::{
        BrokerIdentity, Capabilities, Confirmation, EndpointSpec, EndpointUsage, Name, Outgoing,
        Provisioning, QueueKind, Receiver, ReplyReceiver, Route, Scan, ScanOptions, Status,
        Topology, Transport, TransportAdmin, TransportError, async_trait,
    },
};
use tokio::sync::watch;

use crate::{
    admin::MessageCounter,
    client::management::ManagementClient,
    config::{Config, Credential},
    connection::ConnectionManager,
    error::config_error,
    provision::{EntityDiscovery, Provisioner},
    receive::{AttachedReceiver, open_endpoint_receiver},
    replies::ReplyQueue,
    scan::ParkedScan,
    send::MessageSender,
};

/// One bus's connection to a Service Bus namespace.
///
/// Messages travel over one AMQP connection, which runs on a thread of its own. Entities are created
/// and counted over HTTP.
pub struct ServiceBus {
    connections: Arc<ConnectionManager>,
    management: Arc<ManagementClient>,
    discovery: Arc<EntityDiscovery>,
    provisioner: Provisioner,
    sender: MessageSender,
    counter: MessageCounter,
    reply_queue_name: String,
}

impl ServiceBus {
    /// Parses a connection string from the Azure portal, or a URL such as
    /// `sb://key-name:key@name.servicebus.windows.net?lock_duration=2m`. It does not connect yet.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        match Config::parse(url)? {
            (config, Some(credential)) => Self::new(config, credential),
            (_, None) => Err(config_error(
                "has no key; give `SharedAccessKeyName` and `SharedAccessKey`, or for Entra ID use \
                 `ServiceBus::with_credential`",
            )),
        }
    }

    /// Like [`from_url`](Self::from_url), but for a URL with no key: authenticates through
    /// Microsoft Entra ID with `credential`. Tokens are renewed before they expire.
    pub fn with_credential(url: &str, credential: Arc<dyn TokenCredential>) -> Result<Self, Error> {
        match Config::parse(url)? {
            (config, None) => Self::new(config, Credential::Entra(credential)),
            (_, Some(_)) => Err(config_error(
                "has a key, which conflicts with `credential`; remove the key, or use `ServiceBus::from_url`",
            )),
        }
    }

    fn new(config: Config, credential: Credential) -> Result<Self, Error> {
        let connections = Arc::new(ConnectionManager::new(config, credential)?);
        let management = Arc::new(ManagementClient::new(Arc::clone(&connections.context))?);
        let discovery = Arc::new(EntityDiscovery::new(Arc::clone(&management)));
        let subscribers = Arc::default();
        Ok(Self {
            provisioner: Provisioner::new(&connections, &management, &discovery, &subscribers),
            sender: MessageSender::new(&connections, &management, &subscribers),
            counter: MessageCounter::new(&connections, &management, &discovery),
            connections,
            management,
            discovery,
            reply_queue_name: names::generate_reply_queue_name(),
        })
    }
}

impl fmt::Debug for ServiceBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServiceBus").field(&self.connections.config().authority).finish()
    }
}

#[async_trait]
impl Transport for ServiceBus {
    fn capabilities(&self) -> Capabilities {
        self.connections.config().capabilities()
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.connections.watch_status()
    }

    async fn connect(&self) -> Result<(), TransportError> {
        self.connections.connect().await
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        self.sender.send(message).await
    }

    async fn cancel_scheduled(&self, route: &Route, ticket: u64) -> Result<(), TransportError> {
        self.sender.cancel_scheduled(route, ticket).await
    }

    async fn open_receiver(
        &self,
        endpoint: &EndpointSpec,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        open_endpoint_receiver(&self.connections.get_connection().await?, endpoint).await
    }

    async fn open_attached_receiver(
        &self,
        queue: &str,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        AttachedReceiver::open(&self.connections.get_connection().await?, queue).await
    }

    async fn open_reply_receiver(
        &self,
        mode: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError> {
        let connection = self.connections.get_connection().await?;
        let queue = ReplyQueue::open(&connection, &self.management, &self.reply_queue_name, mode);
        Ok(Box::new(queue.await?))
    }

    fn is_reply_address(&self, address: &str) -> bool {
        config::is_reply_queue(address)
    }

    async fn close(&self) {
        self.sender.drain().await;
        self.connections.close().await;
    }
}

#[async_trait]
impl TransportAdmin for ServiceBus {
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>, TransportError> {
        let Config { host, port, .. } = self.connections.config();
        Ok(Some(BrokerIdentity::Addresses(vec![format!("{host}:{port}")])))
    }

    async fn provision(
        &self,
        topology: &Topology,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        self.provisioner.provision(topology, mode).await
    }

    async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.provisioner.verify_topology(topology).await
    }

    async fn restore_subscriptions(
        &self,
        spec: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        self.provisioner.restore_subscriptions(spec, mode).await
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        None
    }

    async fn count_messages(
        &self,
        endpoint: &Name,
        queue_kind: QueueKind,
    ) -> Result<u64, TransportError> {
        self.counter.count_messages(endpoint, queue_kind).await
    }

    async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        self.counter.count_delayed(endpoint).await
    }

    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Box<dyn Scan>, TransportError> {
        Ok(Box::new(ParkedScan::open(&self.connections, &self.discovery, endpoint, options).await?))
    }

    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>, TransportError> {
        admin::list_endpoints(&self.management).await
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, TransportError> {
        admin::describe_endpoint(&self.management, endpoint).await
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<(), TransportError> {
        admin::unsubscribe(&self.management, endpoint, topic).await
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool, TransportError> {
        let connection = self.connections.get_connection().await?;
        admin::remove_if_empty(&self.management, &connection, endpoint).await
    }

    async fn remove_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        admin::delete_topology(&self.management, topology).await
    }
}
