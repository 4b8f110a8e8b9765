//! A transport that simulates missing permissions on the broker.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use surebus::{
    Memory,
    transport::{
        BrokerIdentity, Capabilities, Confirmation, EndpointSpec, EndpointUsage, Name, Outgoing,
        Provisioning, QueueKind, Receiver, ReplyReceiver, Route, Scan, ScanOptions, Status,
        Topology, Transport, TransportAdmin, TransportError, async_trait,
    },
};
use tokio::sync::watch;

/// A memory broker whose account may send only while `may_send` is set.
#[derive(Default)]
pub struct RestrictedBroker {
    pub memory: Memory,
    pub may_send: Arc<AtomicBool>,
    pub address: &'static str,
    /// How many more calls of `verify_topology` are denied.
    pub denied_check_count: AtomicUsize,
}

type BrokerResult<T> = Result<T, TransportError>;

#[async_trait]
impl Transport for RestrictedBroker {
    fn capabilities(&self) -> Capabilities {
        self.memory.capabilities()
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.memory.status()
    }

    async fn connect(&self) -> BrokerResult<()> {
        self.memory.connect().await
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> BrokerResult<Confirmation> {
        if !self.may_send.load(Ordering::Relaxed) {
            return Err(TransportError::access_denied("the account has no write permission"));
        }
        self.memory.send(message).await
    }

    async fn cancel_scheduled(&self, route: &Route, ticket: u64) -> BrokerResult<()> {
        self.memory.cancel_scheduled(route, ticket).await
    }

    async fn open_receiver(&self, endpoint: &EndpointSpec) -> BrokerResult<Box<dyn Receiver>> {
        self.memory.open_receiver(endpoint).await
    }

    async fn open_attached_receiver(&self, queue: &str) -> BrokerResult<Box<dyn Receiver>> {
        self.memory.open_attached_receiver(queue).await
    }

    async fn open_reply_receiver(
        &self,
        mode: Provisioning,
    ) -> BrokerResult<Box<dyn ReplyReceiver>> {
        self.memory.open_reply_receiver(mode).await
    }

    fn is_reply_address(&self, address: &str) -> bool {
        self.memory.is_reply_address(address)
    }

    async fn close(&self) {
        self.memory.close().await;
    }
}

#[async_trait]
impl TransportAdmin for RestrictedBroker {
    async fn identify_broker(&self) -> BrokerResult<Option<BrokerIdentity>> {
        Ok(Some(BrokerIdentity::Addresses(vec![self.address.to_owned()])))
    }

    async fn provision(&self, topology: &Topology, mode: Provisioning) -> BrokerResult<()> {
        self.memory.provision(topology, mode).await
    }

    async fn verify_topology(&self, topology: &Topology) -> BrokerResult<()> {
        if self
            .denied_check_count
            .try_update(Ordering::Relaxed, Ordering::Relaxed, |count| count.checked_sub(1))
            .is_ok()
        {
            return Err(TransportError::access_denied("the account may not use the topic"));
        }
        self.memory.admin().verify_topology(topology).await
    }

    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        mode: Provisioning,
    ) -> BrokerResult<()> {
        self.memory.admin().restore_subscriptions(endpoint, mode).await
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        self.memory.admin().watch_subscription_deletions()
    }

    async fn count_messages(&self, endpoint: &Name, queue: QueueKind) -> BrokerResult<u64> {
        self.memory.admin().count_messages(endpoint, queue).await
    }

    async fn count_delayed(&self, endpoint: &Name) -> BrokerResult<u64> {
        self.memory.count_delayed(endpoint).await
    }

    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> BrokerResult<Box<dyn Scan>> {
        self.memory.admin().open_scan(endpoint, options).await
    }

    async fn list_endpoints(&self) -> BrokerResult<Option<BTreeSet<Name>>> {
        self.memory.admin().list_endpoints().await
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> BrokerResult<EndpointUsage> {
        self.memory.admin().describe_endpoint(endpoint).await
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> BrokerResult<()> {
        self.memory.admin().unsubscribe(endpoint, topic).await
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> BrokerResult<bool> {
        self.memory.remove_if_empty(endpoint).await
    }

    async fn remove_topology(&self, topology: &Topology) -> BrokerResult<()> {
        self.memory.admin().remove_topology(topology).await
    }
}
