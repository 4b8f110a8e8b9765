//! A transport wrapper, through which the simulation injects faults and `--sabotage` injects bugs.

use std::{collections::BTreeSet, sync::Arc};

use surebus::transport::{
    BrokerIdentity, Capabilities, Confirmation, Delivery, EndpointSpec, EndpointUsage, Envelope,
    Name, Outgoing, Prefetch, Provisioning, QueueKind, ReceiveEvent, Receiver, ReplyReceiver,
    Route, Scan, ScanOptions, Status, Support, Topology, Transport, TransportAdmin, TransportError,
    async_trait,
};
use tokio::sync::watch;

type Result<T> = std::result::Result<T, TransportError>;

#[async_trait]
pub(crate) trait TransportInterceptor: Send + Sync + 'static {
    /// The fault hook, which runs before every asynchronous call except `send`. An error fails the
    /// call without forwarding it, but a `close` is always forwarded.
    async fn before_call(&self) -> Result<()> {
        Ok(())
    }

    async fn send(&self, inner: &dyn Transport, message: &Outgoing) -> Result<Confirmation>;

    /// Returns the delivery that the bus receives instead of `inner`.
    fn wrap_delivery(&self, inner: Delivery) -> Delivery;

    /// Resolves when the connection is lost, which fails a waiting receiver.
    async fn wait_for_disconnect(&self) -> TransportError {
        std::future::pending().await
    }

    fn status(&self, inner: &dyn Transport) -> watch::Receiver<Status> {
        inner.status()
    }

    fn on_connected(&self) {}
}

/// A transport, receiver or scan that forwards every call to `inner`.
struct Intercepted<T> {
    inner: T,
    interceptor: Arc<dyn TransportInterceptor>,
}

impl<T> Intercepted<T> {
    fn wrap<U>(&self, inner: U) -> Box<Intercepted<U>> {
        Box::new(Intercepted { inner, interceptor: Arc::clone(&self.interceptor) })
    }
}

pub(crate) fn intercept(
    inner: Arc<dyn Transport>,
    interceptor: Arc<dyn TransportInterceptor>,
) -> Arc<dyn Transport> {
    Arc::new(Intercepted { inner, interceptor })
}

#[async_trait]
impl Transport for Intercepted<Arc<dyn Transport>> {
    fn capabilities(&self) -> Capabilities {
        // The simulated broker outlives its buses, so the outbox must treat it as durable.
        let mut capabilities = self.inner.capabilities();
        capabilities.durability = Support::Native;
        capabilities
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.interceptor.status(&*self.inner)
    }

    async fn connect(&self) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.connect().await.inspect(|()| self.interceptor.on_connected())
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> Result<Confirmation> {
        self.interceptor.send(&*self.inner, message).await
    }

    async fn cancel_scheduled(&self, route: &Route, ticket: u64) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.cancel_scheduled(route, ticket).await
    }

    async fn open_receiver(&self, endpoint: &EndpointSpec) -> Result<Box<dyn Receiver>> {
        self.interceptor.before_call().await?;
        Ok(self.wrap(self.inner.open_receiver(endpoint).await?))
    }

    async fn open_attached_receiver(&self, queue: &str) -> Result<Box<dyn Receiver>> {
        self.interceptor.before_call().await?;
        Ok(self.wrap(self.inner.open_attached_receiver(queue).await?))
    }

    async fn open_reply_receiver(&self, mode: Provisioning) -> Result<Box<dyn ReplyReceiver>> {
        self.interceptor.before_call().await?;
        Ok(self.wrap(self.inner.open_reply_receiver(mode).await?))
    }

    fn is_reply_address(&self, address: &str) -> bool {
        self.inner.is_reply_address(address)
    }

    async fn close(&self) {
        let _ = self.interceptor.before_call().await;
        self.inner.close().await;
    }
}

#[async_trait]
impl TransportAdmin for Intercepted<Arc<dyn Transport>> {
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>> {
        self.interceptor.before_call().await?;
        self.inner.admin().identify_broker().await
    }

    async fn provision(&self, topology: &Topology, mode: Provisioning) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.admin().provision(topology, mode).await
    }

    async fn verify_topology(&self, topology: &Topology) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.admin().verify_topology(topology).await
    }

    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.admin().restore_subscriptions(endpoint, mode).await
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        self.inner.admin().watch_subscription_deletions()
    }

    async fn count_messages(&self, endpoint: &Name, queue: QueueKind) -> Result<u64> {
        self.interceptor.before_call().await?;
        self.inner.admin().count_messages(endpoint, queue).await
    }

    async fn count_delayed(&self, endpoint: &Name) -> Result<u64> {
        self.interceptor.before_call().await?;
        self.inner.admin().count_delayed(endpoint).await
    }

    async fn open_scan(&self, endpoint: &Name, options: ScanOptions) -> Result<Box<dyn Scan>> {
        self.interceptor.before_call().await?;
        Ok(self.wrap(self.inner.admin().open_scan(endpoint, options).await?))
    }

    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>> {
        self.interceptor.before_call().await?;
        self.inner.admin().list_endpoints().await
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage> {
        self.interceptor.before_call().await?;
        self.inner.admin().describe_endpoint(endpoint).await
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.admin().unsubscribe(endpoint, topic).await
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool> {
        self.interceptor.before_call().await?;
        self.inner.admin().remove_if_empty(endpoint).await
    }

    async fn remove_topology(&self, topology: &Topology) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.admin().remove_topology(topology).await
    }
}

#[async_trait]
impl Receiver for Intercepted<Box<dyn Receiver>> {
    async fn resume(&mut self, prefetch: Prefetch) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.resume(prefetch).await
    }

    async fn pause(&mut self, fetched: &mut Vec<Delivery>) -> Result<()> {
        self.interceptor.before_call().await?;
        let mut deliveries = Vec::new();
        let result = self.inner.pause(&mut deliveries).await;
        fetched.extend(
            deliveries.into_iter().map(|delivery| self.interceptor.wrap_delivery(delivery)),
        );
        result
    }

    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent> {
        self.interceptor.before_call().await?;
        let mut deliveries = Vec::new();
        let event = tokio::select! {
            biased;
            error = self.interceptor.wait_for_disconnect() => Err(error),
            event = self.inner.next(&mut deliveries) => event,
        };
        batch.extend(
            deliveries.into_iter().map(|delivery| self.interceptor.wrap_delivery(delivery)),
        );
        event
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>> {
        self.interceptor.before_call().await?;
        Ok(self
            .inner
            .take_suspect()
            .await?
            .map(|delivery| self.interceptor.wrap_delivery(delivery)))
    }

    async fn close(self: Box<Self>) {
        let _ = self.interceptor.before_call().await;
        self.inner.close().await;
    }
}

#[async_trait]
impl ReplyReceiver for Intercepted<Box<dyn ReplyReceiver>> {
    fn address(&self) -> &str {
        self.inner.address()
    }

    async fn next(&mut self) -> Result<Arc<Envelope>> {
        self.interceptor.before_call().await?;
        tokio::select! {
            biased;
            error = self.interceptor.wait_for_disconnect() => Err(error),
            reply = self.inner.next() => reply,
        }
    }

    async fn close(self: Box<Self>) {
        let _ = self.interceptor.before_call().await;
        self.inner.close().await;
    }
}

#[async_trait]
impl Scan for Intercepted<Box<dyn Scan>> {
    async fn next(&mut self) -> Result<Option<Delivery>> {
        self.interceptor.before_call().await?;
        self.inner.next().await
    }

    async fn flush(&mut self) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.flush().await
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.interceptor.before_call().await?;
        self.inner.finish().await
    }
}
