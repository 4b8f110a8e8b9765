//! The handle that an application holds.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering},
};

use super::components::Components;
use crate::{
    capability::Capabilities,
    consume::Consumer,
    error::Error,
    observe::{Counters, Health, Phase},
    outbox::Outbox,
    send::Producer,
};

/// A running service bus. Clones are cheap, and are all the same bus.
///
/// Dropping the last one starts a shutdown, but does not wait for it: before the process ends, call
/// [`run_until`](Self::run_until) or [`shutdown`](Self::shutdown).
#[derive(Clone)]
#[must_use = "the bus stops when its last handle is dropped"]
pub struct Bus(Arc<ShutdownOnDrop>);

struct ShutdownOnDrop(Arc<Components>);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        self.0.supervisor.shutdown().draining.cancel();
    }
}

impl Bus {
    /// What the bus can do: the transport's capabilities, and those of the outbox and the claim check.
    pub fn capabilities(&self) -> &Capabilities {
        self.producer().capabilities()
    }

    /// The current state of the bus, for liveness and readiness probes.
    pub fn health(&self) -> Health {
        let destination_problems = self.producer().broker.destination_problems.list();
        Health { destination_problems, ..self.components().health.snapshot() }
    }

    /// Waits until the bus is ready, and returns `true`, or until it shuts down.
    pub async fn ready(&self) -> bool {
        self.wait_for_health(|health| health.is_ready() || health.phase != Phase::Running).await;
        self.health().phase == Phase::Running
    }

    /// The counts since the bus started.
    pub fn counters(&self) -> Counters {
        self.producer().telemetry.counters.snapshot()
    }

    /// The outbox that the builder was given.
    pub fn outbox(&self) -> Option<&Outbox> {
        self.components().outbox.as_ref()
    }

    /// Stops `endpoint` from starting any attempt in this process, until it is resumed. Running attempts
    /// finish, and the other deliveries return to the broker without using an attempt.
    pub fn pause(&self, endpoint: &str) -> Result<(), Error> {
        self.find_consumer(endpoint).map(|consumer| consumer.flow.set_paused(true))
    }

    /// Ends a [`pause`](Self::pause). It does not shorten a cool-down.
    pub fn resume(&self, endpoint: &str) -> Result<(), Error> {
        self.find_consumer(endpoint).map(|consumer| consumer.flow.set_paused(false))
    }

    /// Keeps the bus running until `signal` resolves, and then [shuts it down](Self::shutdown).
    pub async fn run_until(&self, signal: impl Future<Output = ()>) -> Result<(), Error> {
        self.components().supervisor.shutdown().draining.run_until_cancelled(signal).await;
        self.shutdown().await
    }

    /// Stops taking messages, lets running handlers finish, settles and disconnects.
    ///
    /// If `drain_timeout` passes first, the handlers are cancelled, their messages return to the broker
    /// without using an attempt, and the error says so. Nothing is lost either way.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let Components { supervisor, has_drained_in_time, .. } = self.components();
        supervisor.shutdown().draining.cancel();
        self.wait_for_health(|health| health.phase == Phase::Stopped).await;
        if let Some(refusal) = self.outbox().and_then(Outbox::broker_refusal) {
            Err(Error::Config(refusal.to_owned()))
        } else if supervisor.has_panicked() {
            Err(Error::Panicked)
        } else if has_drained_in_time.load(Ordering::Relaxed) {
            Ok(())
        } else {
            Err(Error::DrainTimeout)
        }
    }

    pub(super) fn new(components: Arc<Components>) -> Self {
        Self(Arc::new(ShutdownOnDrop(components)))
    }

    pub(super) fn components(&self) -> &Components {
        &self.0.0
    }

    pub(crate) fn producer(&self) -> &Producer {
        &self.components().producer
    }

    pub(crate) fn consumers(&self) -> &[Arc<Consumer>] {
        &self.components().consumers
    }

    async fn wait_for_health(&self, predicate: impl FnMut(&Health) -> bool) {
        // This handle keeps the sender alive, so the wait cannot fail.
        let _ = self.components().health.subscribe().wait_for(predicate).await;
    }

    fn find_consumer(&self, endpoint: &str) -> Result<&Arc<Consumer>, Error> {
        self.consumers()
            .iter()
            .find(|consumer| consumer.config.name().as_str() == endpoint)
            .ok_or_else(|| {
                Error::Config(format!(
                    "this bus has no endpoint {endpoint:?}; name one that it consumes"
                ))
            })
    }
}

impl fmt::Debug for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bus")
            .field("transport", &self.capabilities().transport)
            .field("health", &self.health())
            .finish()
    }
}
