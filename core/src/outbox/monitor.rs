//! Maintains `outbox_problem` in health, and decides whether this bus may relay.
//!
//! It reads the store, so every instance reports the same rows, whichever of them has the lease.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::definition::Outbox;
use crate::{
    broker::Broker,
    error::StoreError,
    observe::HealthRegistry,
    runtime::{RetryBackoff, Shutdown},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// The minimum time between two checks of the rows, however often the relay requests one.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Monitor<'a> {
    broker: &'a Broker,
    health: &'a HealthRegistry,
    shutdown: &'a Shutdown,
    outbox: &'a Outbox,
    problems: Mutex<Problems>,
    check_requested: Notify,
    /// Whether the bus's broker is the one that the outbox is registered with.
    pub(super) may_relay: watch::Sender<bool>,
}

#[derive(Default)]
struct Problems {
    /// The store error of the relay's last step.
    relay: Option<String>,
    broker: Option<String>,
    rows: Option<String>,
}

impl<'a> Monitor<'a> {
    pub(super) fn new(
        outbox: &'a Outbox,
        broker: &'a Broker,
        health: &'a HealthRegistry,
        shutdown: &'a Shutdown,
    ) -> Self {
        let may_relay = watch::Sender::new(outbox.is_broker_registered());
        Self {
            broker,
            health,
            shutdown,
            outbox,
            problems: Mutex::default(),
            check_requested: Notify::new(),
            may_relay,
        }
    }

    /// Never returns.
    pub(super) async fn run(&self) {
        tokio::join!(self.run_row_check_loop(), self.run_broker_check_loop());
    }

    pub(super) fn record_relay_error(&self, error: Option<&StoreError>) {
        if error.is_some() || self.problems.lock().relay.is_some() {
            self.update_health(|problems| problems.relay = error.map(StoreError::to_string));
        }
    }

    /// Requests an early check if the results that the relay has stored can invalidate a healthy
    /// report. A known problem is checked only every [`CHECK_INTERVAL`], since it can last for
    /// days.
    pub(super) fn record_relay_results(&self, has_failures: bool) {
        if has_failures && self.problems.lock().rows.is_none() {
            self.check_requested.notify_one();
        }
    }

    async fn run_row_check_loop(&self) {
        loop {
            let problem = match self.outbox.diagnose().await {
                Ok(findings) => (findings.into_iter().map(|finding| finding.text))
                    .reduce(|first, second| format!("{first}. Also, {second}")),
                Err(error) => Some(format!("cannot check the outbox's rows: {error}")),
            };
            self.update_health(|problems| problems.rows = problem);
            sleep(MIN_CHECK_INTERVAL).await;
            let _ = timeout(CHECK_INTERVAL, self.check_requested.notified()).await;
        }
    }

    async fn run_broker_check_loop(&self) {
        if !self.wait_until_registered().await {
            // The bus would not have started, had the broker and the store been reachable then.
            tracing::error!(cause = ?self.outbox.broker_refusal(), "stopping the bus");
            return self.shutdown.draining.cancel();
        }
        loop {
            sleep(CHECK_INTERVAL).await;
            // The check of the rows reports a store error.
            if let Ok(change) = self.outbox.detect_broker_change().await {
                self.set_broker_problem(change);
            }
        }
    }

    /// Registers the broker of a bus that started offline. Returns `false` if it is refused.
    async fn wait_until_registered(&self) -> bool {
        let mut backoff = RetryBackoff::default();
        while !self.outbox.is_broker_registered() {
            if self.outbox.broker_refusal().is_some() {
                return false;
            }
            backoff.wait().await;
            if self.broker.is_provisioned() {
                let error = self.outbox.register_broker(self.broker).await.err();
                self.set_broker_problem(error.map(|error| error.to_string()));
            }
        }
        true
    }

    fn set_broker_problem(&self, problem: Option<String>) {
        let may_relay = problem.is_none();
        self.may_relay
            .send_if_modified(|current| std::mem::replace(current, may_relay) != may_relay);
        self.update_health(|problems| problems.broker = problem);
    }

    fn update_health(&self, update: impl FnOnce(&mut Problems)) {
        let mut problems = self.problems.lock();
        update(&mut problems);
        let Problems { relay, broker, rows } = &*problems;
        self.health.set_outbox_problem([broker, relay, rows].into_iter().flatten().next().cloned());
    }
}
