//! A wrapper of the transport under test that prefixes names, records calls and injects faults.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;
use surebus::transport::{
    BrokerIdentity, Capabilities, Confirmation, Delivery, EndpointSpec, EndpointUsage, Envelope,
    ErrorKind, Name, Outgoing, Prefetch, Provisioning, QueueKind, ReceiveEvent, Receiver,
    ReplyReceiver, Route, Scan, ScanOptions, Status, Topology, Transport, TransportAdmin,
    TransportError, async_trait,
};
use tokio::sync::watch;

use super::{Latch, scope::Scope};

const DISCONNECTED: &str = "simulated outage";

/// What [`FaultyTransport`] does with one send.
pub(crate) enum SendBehavior {
    Forward,
    /// The message does not reach the broker, and its confirmation is an error of this kind.
    Fail(ErrorKind),
    /// The message does not reach the broker, and its confirmation is an access-denied error.
    Deny,
    /// The broker stores the message, and the confirmation reports an unknown outcome.
    ForwardWithoutConfirming,
    /// The broker stores the message, and the confirmation waits for the latch.
    ConfirmAfter(Latch),
}

type SendRule = Box<dyn FnMut(&Outgoing) -> SendBehavior + Send>;

/// Clones share their state, so a case keeps one to control the transport of its bus.
#[derive(Clone)]
pub(crate) struct FaultyTransport {
    inner: Arc<dyn Transport>,
    scope: Arc<Scope>,
    pub(crate) capabilities: Capabilities,
    pub(crate) closed: Latch,
    /// If set, each restoration of subscriptions waits until this latch is open.
    pub(crate) restore_latch: Option<Latch>,
    /// If set, each pause of a receiver waits until this latch is open.
    pub(crate) pause_latch: Option<Latch>,
    disconnected: watch::Sender<bool>,
    send_rule: Arc<Mutex<SendRule>>,
    attempted_sends: Arc<Mutex<Vec<Outgoing>>>,
    receive_event_count: Arc<AtomicUsize>,
}

impl FaultyTransport {
    pub(super) fn new(transport: Arc<dyn Transport>, scope: Arc<Scope>) -> Self {
        let mut capabilities = transport.capabilities();
        capabilities.limits.name_bytes -= scope.prefix_bytes();
        let send_rule: SendRule = Box::new(|_| SendBehavior::Forward);

        Self {
            inner: transport,
            scope,
            capabilities,
            closed: Latch::default(),
            restore_latch: None,
            pause_latch: None,
            disconnected: watch::Sender::new(false),
            send_rule: Arc::new(Mutex::new(send_rule)),
            attempted_sends: Arc::default(),
            receive_event_count: Arc::default(),
        }
    }

    /// Simulates an outage: receivers fail, and nothing can be sent or opened.
    pub(crate) fn disconnect(&self) {
        self.disconnected.send_replace(true);
    }

    pub(crate) fn reconnect(&self) {
        self.disconnected.send_replace(false);
    }

    pub(crate) fn on_send(
        &self,
        send_rule: impl FnMut(&Outgoing) -> SendBehavior + Send + 'static,
    ) {
        *self.send_rule.lock() = Box::new(send_rule);
    }

    /// Every send of `message_type` that the bus has attempted, including those that failed.
    pub(crate) fn attempted_sends(&self, message_type: &str) -> Vec<Outgoing> {
        let has_type =
            |send: &&Outgoing| send.envelope.message_type.as_deref() == Some(message_type);
        self.attempted_sends.lock().iter().filter(has_type).cloned().collect()
    }

    /// How many calls of [`Receiver::next`] have returned.
    pub(crate) fn receive_event_count(&self) -> usize {
        self.receive_event_count.load(Ordering::Relaxed)
    }

    fn wrap_receiver(&self, receiver: Box<dyn Receiver>) -> Box<dyn Receiver> {
        Box::new(InterruptibleReceiver {
            receiver,
            disconnected: self.disconnected.subscribe(),
            receive_event_count: Arc::clone(&self.receive_event_count),
            pause_latch: self.pause_latch.clone(),
        })
    }

    /// Returns the wrapped transport, or an error during a simulated outage.
    fn connected_inner(&self) -> Result<&dyn Transport, TransportError> {
        if *self.disconnected.borrow() {
            Err(TransportError::unavailable(DISCONNECTED))
        } else {
            Ok(&*self.inner)
        }
    }
}

#[async_trait]
impl Transport for FaultyTransport {
    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn status(&self) -> watch::Receiver<Status> {
        let (mut inner, mut disconnected) = (self.inner.status(), self.disconnected.subscribe());
        let merge = |inner: &watch::Receiver<Status>, disconnected: &watch::Receiver<bool>| {
            if *disconnected.borrow() {
                Status::Down(DISCONNECTED.into())
            } else {
                inner.borrow().clone()
            }
        };
        let (merged, status) = watch::channel(merge(&inner, &disconnected));
        tokio::spawn(async move {
            loop {
                let changed = tokio::select! {
                    changed = inner.changed() => changed,
                    changed = disconnected.changed() => changed,
                };
                if changed.is_err() || merged.send(merge(&inner, &disconnected)).is_err() {
                    return;
                }
            }
        });
        status
    }

    async fn connect(&self) -> Result<(), TransportError> {
        self.connected_inner()?.connect().await
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        self.attempted_sends.lock().push(message.clone());
        let transport = self.connected_inner()?;
        let behavior = self.send_rule.lock()(message);
        let mut scoped = message.clone();
        scoped.route = self.scope.route(&message.route);
        let (confirmer, confirmation) = Confirmation::channel();
        match behavior {
            SendBehavior::Forward => return transport.send(&scoped).await,
            SendBehavior::Fail(kind) => {
                confirmer.resolve(Err(TransportError::new(kind, "injected failure")))
            }
            SendBehavior::Deny => {
                confirmer.resolve(Err(TransportError::access_denied("injected failure")))
            }
            SendBehavior::ForwardWithoutConfirming => drop(transport.send(&scoped).await?.await?),
            SendBehavior::ConfirmAfter(latch) => {
                let inner = transport.send(&scoped).await?;
                tokio::spawn(async move {
                    latch.opened().await;
                    confirmer.resolve(inner.await);
                });
            }
        }
        Ok(confirmation)
    }

    async fn cancel_scheduled(&self, route: &Route, ticket: u64) -> Result<(), TransportError> {
        self.connected_inner()?.cancel_scheduled(&self.scope.route(route), ticket).await
    }

    async fn open_receiver(
        &self,
        endpoint: &EndpointSpec,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        let receiver =
            self.connected_inner()?.open_receiver(&self.scope.endpoint(endpoint)).await?;
        Ok(self.wrap_receiver(receiver))
    }

    async fn open_attached_receiver(
        &self,
        queue: &str,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        Ok(self.wrap_receiver(self.connected_inner()?.open_attached_receiver(queue).await?))
    }

    async fn open_reply_receiver(
        &self,
        mode: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError> {
        Ok(Box::new(InterruptibleReceiver {
            receiver: self.connected_inner()?.open_reply_receiver(mode).await?,
            receive_event_count: Arc::default(),
            pause_latch: None,
            disconnected: self.disconnected.subscribe(),
        }))
    }

    fn is_reply_address(&self, address: &str) -> bool {
        self.inner.is_reply_address(address)
    }

    async fn close(&self) {
        self.inner.close().await;
        self.closed.open();
    }
}

#[async_trait]
impl TransportAdmin for FaultyTransport {
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>, TransportError> {
        self.connected_inner()?.admin().identify_broker().await
    }

    async fn provision(
        &self,
        topology: &Topology,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        let transport = self.connected_inner()?;
        if mode == Provisioning::Create {
            self.scope.record(topology);
        }
        transport.admin().provision(&self.scope.topology(topology), mode).await
    }

    async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.connected_inner()?.admin().verify_topology(&self.scope.topology(topology)).await
    }

    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        if let Some(latch) = &self.restore_latch {
            latch.opened().await;
        }
        self.connected_inner()?
            .admin()
            .restore_subscriptions(&self.scope.endpoint(endpoint), mode)
            .await
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        self.inner.admin().watch_subscription_deletions()
    }

    async fn count_messages(
        &self,
        endpoint: &Name,
        queue: QueueKind,
    ) -> Result<u64, TransportError> {
        self.connected_inner()?.admin().count_messages(&self.scope.name(endpoint), queue).await
    }

    async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        self.connected_inner()?.admin().count_delayed(&self.scope.name(endpoint)).await
    }

    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Box<dyn Scan>, TransportError> {
        self.connected_inner()?.admin().open_scan(&self.scope.name(endpoint), options).await
    }

    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>, TransportError> {
        let names = self.connected_inner()?.admin().list_endpoints().await?;
        let strip_prefix = |name: &Name| Name::new(self.scope.strip_prefix(name.as_str())?).ok();
        Ok(names.map(|names| names.iter().filter_map(strip_prefix).collect()))
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, TransportError> {
        let mut usage =
            self.connected_inner()?.admin().describe_endpoint(&self.scope.name(endpoint)).await?;
        let strip_topic_prefix = |(topic, message_count): (String, u64)| {
            (self.scope.strip_prefix(&topic).unwrap_or(&topic).to_owned(), message_count)
        };

        usage.subscriptions =
            usage.subscriptions.map(|topics| topics.into_iter().map(strip_topic_prefix).collect());
        Ok(usage)
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<(), TransportError> {
        // An external topic need not be a valid `Name`, and has no prefix.
        let topic =
            Name::new(topic).map_or(topic.into(), |name| self.scope.name(&name).to_string());
        self.connected_inner()?.admin().unsubscribe(&self.scope.name(endpoint), &topic).await
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool, TransportError> {
        self.connected_inner()?.admin().remove_if_empty(&self.scope.endpoint(endpoint)).await
    }

    async fn remove_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.connected_inner()?.admin().remove_topology(&self.scope.topology(topology)).await
    }
}

struct InterruptibleReceiver<T: ?Sized> {
    receiver: Box<T>,
    disconnected: watch::Receiver<bool>,
    receive_event_count: Arc<AtomicUsize>,
    pause_latch: Option<Latch>,
}

#[async_trait]
impl Receiver for InterruptibleReceiver<dyn Receiver> {
    async fn resume(&mut self, prefetch: Prefetch) -> Result<(), TransportError> {
        self.receiver.resume(prefetch).await
    }

    async fn pause(&mut self, fetched: &mut Vec<Delivery>) -> Result<(), TransportError> {
        if let Some(latch) = &self.pause_latch {
            latch.opened().await;
        }
        self.receiver.pause(fetched).await
    }

    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError> {
        let event = run_until_disconnected(&mut self.disconnected, self.receiver.next(batch)).await;
        self.receive_event_count.fetch_add(1, Ordering::Relaxed);
        event
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError> {
        self.receiver.take_suspect().await
    }

    async fn close(self: Box<Self>) {
        self.receiver.close().await;
    }
}

#[async_trait]
impl ReplyReceiver for InterruptibleReceiver<dyn ReplyReceiver> {
    fn address(&self) -> &str {
        self.receiver.address()
    }

    async fn next(&mut self) -> Result<Arc<Envelope>, TransportError> {
        run_until_disconnected(&mut self.disconnected, self.receiver.next()).await
    }

    async fn close(self: Box<Self>) {
        self.receiver.close().await;
    }
}

async fn run_until_disconnected<T>(
    disconnected: &mut watch::Receiver<bool>,
    next: impl Future<Output = Result<T, TransportError>>,
) -> Result<T, TransportError> {
    tokio::select! {
        biased;
        Ok(_) = disconnected.wait_for(|disconnected| *disconnected) => Err(TransportError::unavailable(DISCONNECTED)),
        next = next => next,
    }
}
