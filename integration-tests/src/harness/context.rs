//! The context of a case, which starts buses and inspects the broker.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use surebus::{
    Bus, BusBuilder, Capability, ClaimCheck, Endpoint, Error, Filter, ParkedMessage, Peer,
    transport::{Envelope, Limits, Name, Outgoing, QueueKind, Route, Topology, Transport},
};

use super::{
    FaultyTransport, Latch, killable, logs::Logs, scope::Scope, wait_for_value, with_timeout,
};

/// The name of a case's endpoint.
pub(crate) const MAIN: &str = "main";
/// The name of a second endpoint.
pub(crate) const OTHER: &str = "other";

pub(super) type TransportFactory = Arc<dyn Fn() -> FaultyTransport + Send + Sync>;

pub(crate) struct TestContext {
    /// A bus that only sends and inspects.
    pub(crate) client: Bus,
    /// The client's transport.
    pub(crate) client_transport: FaultyTransport,
    /// The `unsupported` list of [`conformance!`](crate::conformance).
    pub(crate) declared_unsupported: &'static [Capability],
    transport_factory: TransportFactory,
    pub(super) scope: Arc<Scope>,
    logs: Logs,
    buses: Mutex<Vec<Bus>>,
    /// The errors of the buses that have stopped and were removed from `buses`.
    shutdown_errors: Mutex<Vec<Error>>,
    expected_drain_timeouts: AtomicUsize,
}

impl TestContext {
    pub(super) async fn new(
        transport_factory: TransportFactory,
        scope: Arc<Scope>,
        logs: Logs,
        declared_unsupported: &'static [Capability],
    ) -> Self {
        let client_transport = transport_factory();
        let client =
            with_timeout("start-up", Bus::builder().start(client_transport.clone())).await.unwrap();
        Self {
            buses: Mutex::new(vec![client.clone()]),
            shutdown_errors: Mutex::default(),
            expected_drain_timeouts: AtomicUsize::new(0),
            client,
            client_transport,
            declared_unsupported,
            transport_factory,
            scope,
            logs,
        }
    }

    /// Shuts down every bus. Panics if a bus of the case ended with an error, other than those that
    /// [`shutdown_expecting_drain_timeout`](Self::shutdown_expecting_drain_timeout) has checked.
    pub(super) async fn close(self) {
        let buses = mem::take(&mut *self.buses.lock());
        self.record_shutdowns(buses).await;
        let errors = self.shutdown_errors.into_inner();
        let expected_count = self.expected_drain_timeouts.into_inner();
        assert!(
            errors.len() == expected_count
                && errors.iter().all(|error| matches!(error, Error::DrainTimeout)),
            "shutdown failed with {errors:?}; the case expects {expected_count} drain timeouts"
        );
    }

    async fn record_shutdowns(&self, buses: Vec<Bus>) {
        let shutdowns = join_all(buses.iter().map(Bus::shutdown));
        let results = with_timeout("the buses to stop", shutdowns).await;
        self.shutdown_errors.lock().extend(results.into_iter().filter_map(Result::err));
    }

    /// Shuts down `bus`, and asserts that its drain times out. Call it once for each such bus.
    pub(crate) async fn shutdown_expecting_drain_timeout(&self, bus: &Bus) {
        let result = with_timeout("the shutdown", bus.shutdown()).await;
        assert!(
            matches!(result, Err(Error::DrainTimeout)),
            "expected a drain timeout, got {result:?}"
        );
        self.expected_drain_timeouts.fetch_add(1, Ordering::Relaxed);
    }

    /// The log output of the case so far.
    pub(crate) fn logs(&self) -> String {
        self.logs.text()
    }

    /// A new transport, not yet connected.
    pub(crate) fn new_transport(&self) -> FaultyTransport {
        (self.transport_factory)()
    }

    /// How many times a bus has logged that it releases a delivery to the broker.
    pub(crate) fn release_count(&self) -> usize {
        self.logs().matches("returning a message").count()
    }

    pub(crate) fn limits(&self) -> Limits {
        self.client.capabilities().limits
    }

    pub(crate) async fn start_bus_on<S: Send + Sync + 'static>(
        &self,
        transport: &FaultyTransport,
        builder: BusBuilder<S>,
    ) -> Result<Bus, Error> {
        let bus = with_timeout("start-up", builder.start(transport.clone())).await?;
        // Stopped buses are dropped early, because a case may start a hundred.
        let stopped = self.buses.lock().extract_if(.., |bus| !bus.health().is_live()).collect();
        self.record_shutdowns(stopped).await;
        self.buses.lock().push(bus.clone());
        Ok(bus)
    }

    pub(crate) async fn start_bus(&self, builder: BusBuilder) -> Result<Bus, Error> {
        self.start_bus_on(&self.new_transport(), builder).await
    }

    pub(crate) async fn start_endpoint(&self, endpoint: Endpoint) -> Bus {
        self.start_endpoint_on(&self.new_transport(), endpoint).await
    }

    pub(crate) async fn start_endpoint_on(
        &self,
        transport: &FaultyTransport,
        endpoint: Endpoint,
    ) -> Bus {
        self.start_bus_on(transport, Bus::builder().endpoint(endpoint)).await.unwrap()
    }

    pub(crate) async fn start_with_claim_check(
        &self,
        claim_check: ClaimCheck,
        endpoint: Endpoint,
    ) -> Bus {
        self.start_bus(Bus::builder().claim_check(claim_check).endpoint(endpoint)).await.unwrap()
    }

    /// Runs `endpoint` until it is killed by `kill_signal`, or shut down by `shutdown_signal`.
    pub(crate) async fn run_until_killed(
        &self,
        endpoint: Endpoint,
        kill_signal: &Latch,
        shutdown_signal: &Latch,
    ) {
        let transport_factory = Arc::clone(&self.transport_factory);
        killable::run_until_killed(
            move || transport_factory(),
            endpoint,
            kill_signal.clone(),
            shutdown_signal.clone(),
        )
        .await;
    }

    /// Provisions the endpoint of `peer`, with no consumer.
    pub(crate) async fn provision_peer(&self, peer: Peer) {
        self.start_bus(Bus::builder().peer(peer)).await.unwrap().shutdown().await.unwrap();
    }

    /// Sends `envelope` to [`MAIN`] without the bus's validation, as an external producer would.
    pub(crate) async fn send_raw(&self, envelope: &Envelope) {
        self.send_raw_to(QueueKind::Input, envelope).await;
    }

    pub(crate) async fn send_raw_to(&self, queue: QueueKind, envelope: &Envelope) {
        let route = Route::Endpoint(Name::new(MAIN).unwrap(), queue);
        let message = Outgoing::new(route, envelope.clone());
        let sent = async { self.client_transport.send(&message).await?.await };
        with_timeout("a confirmation", sent).await.unwrap();
    }

    /// The topology that the case has provisioned.
    pub(crate) fn topology(&self) -> Topology {
        self.scope.provisioned()
    }

    /// Waits until `queue` of [`MAIN`] has exactly `count` messages.
    pub(crate) async fn wait_for_count(&self, queue: QueueKind, count: u64) {
        let name = Name::new(MAIN).unwrap();
        let read =
            async || self.client_transport.admin().count_messages(&name, queue).await.unwrap();
        wait_for_value(&format!("the count of {queue:?}"), count, read).await;
    }

    /// Waits until `queue` of [`MAIN`] has exactly `N` messages, and returns them.
    pub(crate) async fn wait_for_parked<const N: usize>(
        &self,
        queue: QueueKind,
    ) -> [ParkedMessage; N] {
        self.wait_for_count(queue, N as u64).await;
        let parked = match queue {
            QueueKind::Error => self.client.errors(MAIN),
            QueueKind::Skipped => self.client.skipped(MAIN),
            QueueKind::Fault => self.client.faults(MAIN),
            QueueKind::Input | QueueKind::Quarantine => panic!("nothing is parked in {queue:?}"),
        };
        let messages = with_timeout("a browse", parked.browse(&Filter::all())).await.unwrap();
        messages.try_into().expect("the browse returned a different number than the count")
    }

    /// Shuts down `bus`, and asserts that [`MAIN`] has exactly `error_count` failed messages,
    /// `skipped_count` skipped messages, and no waiting or delayed message.
    pub(crate) async fn shutdown_and_assert_counts(
        &self,
        bus: &Bus,
        error_count: u64,
        skipped_count: u64,
    ) {
        with_timeout("the shutdown", bus.shutdown()).await.unwrap();
        let client = &self.client;
        let read = async || {
            let (errors, skipped) = (client.errors(MAIN), client.skipped(MAIN));
            let (waiting, delayed) = (client.waiting(MAIN), client.delayed(MAIN));
            tokio::try_join!(waiting, delayed, errors.count(), skipped.count()).unwrap()
        };
        wait_for_value(
            "waiting, delayed, errors and skipped",
            (0, 0, error_count, skipped_count),
            read,
        )
        .await;
    }
}
