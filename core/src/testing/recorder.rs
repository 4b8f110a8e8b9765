//! Wraps the memory transport for a service under test. It records every send, and emulates the
//! capabilities of a broker that the memory transport lacks.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use tokio::sync::watch;

use super::event_log::EventLog;
use crate::{
    capability::{Capabilities, Support},
    claim_check::ClaimCheckStage,
    error::TransportError,
    message::Name,
    transport::{
        BrokerIdentity, Confirmation, Delivery, EndpointSpec, EndpointUsage, Outgoing, Prefetch,
        Provisioning, QueueKind, ReceiveEvent, Receiver, ReplyReceiver, Route, Scan, ScanOptions,
        SendOutcome, Status, Topology, Transport, TransportAdmin,
    },
};

pub(super) struct Recorder<T> {
    memory: T,
    event_log: Arc<EventLog>,
    /// The claim check of the bus, once that has started.
    pub(super) claim_check: OnceLock<ClaimCheckStage>,
}

impl<T> Recorder<T> {
    pub(super) fn new(memory: T, event_log: Arc<EventLog>) -> Self {
        Self { memory, event_log, claim_check: OnceLock::new() }
    }

    /// Returns a new message with its body instead of a reference, since the blob may be deleted
    /// before a test inspects the message.
    async fn resolve_reference(&self, message: &Outgoing) -> Outgoing {
        let mut resolved = message.clone();
        if let Some(claim_check) = self.claim_check.get().filter(|stage| stage.is_enabled())
            && !message.is_copy
            && claim_check.is_reference(&message.envelope)
        {
            resolved.envelope =
                claim_check.download(&message.envelope).await.unwrap_or(resolved.envelope);
        }
        resolved
    }
}

#[async_trait]
impl<T: Transport> Transport for Recorder<T> {
    /// Without durability, messages from the outbox would not be redelivered and parked as they are
    /// on a broker.
    fn capabilities(&self) -> Capabilities {
        let [durability, attaching, attaching_queues, exchanges] = [Support::Emulated; 4];
        let memory = self.memory.capabilities();
        Capabilities { durability, attaching, attaching_queues, exchanges, ..memory }
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.memory.status()
    }

    async fn connect(&self) -> Result<(), TransportError> {
        self.memory.connect().await
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        let resolved = self.resolve_reference(message).await;
        let outcome = match &message.route {
            Route::Exchange(_) => SendOutcome::Stored,
            route => {
                if let Route::Topic(topic) = route {
                    let topology =
                        Topology { topics: [topic.clone()].into(), ..Topology::default() };
                    self.provision(&topology, Provisioning::Create).await?;
                }
                let started = self.memory.send(message).await;
                started
                    .inspect_err(|error| self.event_log.record_refused(&resolved, error))?
                    .await?
            }
        };
        let token = if let SendOutcome::Scheduled(token) = outcome { Some(token) } else { None };
        // A publish with no subscriber gets no token from the transport, but its cancellation must
        // be logged too.
        let token = token.or_else(|| message.cancellable.then(|| fastrand::u64(..1 << 53)));
        self.event_log.record_accepted(&resolved, token);
        Ok(Confirmation::ready(token.map_or(outcome, SendOutcome::Scheduled)))
    }

    async fn cancel_scheduled(&self, route: &Route, token: u64) -> Result<(), TransportError> {
        self.memory
            .cancel_scheduled(route, token)
            .await
            .map(|()| self.event_log.record_cancelled(token))
    }

    async fn open_receiver(
        &self,
        endpoint: &EndpointSpec,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        self.memory.open_receiver(endpoint).await
    }

    async fn open_attached_receiver(&self, _: &str) -> Result<Box<dyn Receiver>, TransportError> {
        Ok(Box::new(EmptyReceiver))
    }

    async fn open_reply_receiver(
        &self,
        mode: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError> {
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
impl<T: Transport> TransportAdmin for Recorder<T> {
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>, TransportError> {
        self.memory.admin().identify_broker().await
    }

    /// Always creates, because the broker is new and nothing else can have provisioned it.
    async fn provision(&self, topology: &Topology, _: Provisioning) -> Result<(), TransportError> {
        self.memory.admin().provision(topology, Provisioning::Create).await
    }

    async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.memory.admin().verify_topology(topology).await
    }

    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        _: Provisioning,
    ) -> Result<(), TransportError> {
        self.memory.admin().restore_subscriptions(endpoint, Provisioning::Create).await
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        self.memory.admin().watch_subscription_deletions()
    }

    async fn count_messages(
        &self,
        endpoint: &Name,
        queue: QueueKind,
    ) -> Result<u64, TransportError> {
        self.memory.admin().count_messages(endpoint, queue).await
    }

    async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        self.memory.admin().count_delayed(endpoint).await
    }

    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Box<dyn Scan>, TransportError> {
        self.memory.admin().open_scan(endpoint, options).await
    }

    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>, TransportError> {
        self.memory.admin().list_endpoints().await
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, TransportError> {
        self.memory.admin().describe_endpoint(endpoint).await
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<(), TransportError> {
        self.memory.admin().unsubscribe(endpoint, topic).await
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool, TransportError> {
        self.memory.admin().remove_if_empty(endpoint).await
    }

    async fn remove_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.memory.admin().remove_topology(topology).await
    }
}

/// The receiver of an attached queue. The external system is absent, so it never delivers.
struct EmptyReceiver;

#[async_trait]
impl Receiver for EmptyReceiver {
    async fn resume(&mut self, _: Prefetch) -> Result<(), TransportError> {
        Ok(())
    }

    async fn pause(&mut self, _: &mut Vec<Delivery>) -> Result<(), TransportError> {
        Ok(())
    }

    async fn next(&mut self, _: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError> {
        std::future::pending().await
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError> {
        Ok(None)
    }

    async fn close(self: Box<Self>) {}
}
