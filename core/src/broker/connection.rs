//! Reconnects the transport after each outage, and reports its status in health.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::client::Broker;
use crate::{
    observe::{HealthRegistry, Telemetry},
    runtime::RetryBackoff,
    transport::{Status, Topology},
};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct ConnectionMonitor {
    pub(crate) broker: Arc<Broker>,
    pub(crate) health: HealthRegistry,
    pub(crate) telemetry: Arc<Telemetry>,
}

impl ConnectionMonitor {
    /// Keeps the broker connected, with `topology` provisioned, until this is cancelled.
    pub(crate) async fn run(self, topology: Topology) {
        let mut statuses = self.broker.transport.status();
        if !self.broker.is_provisioned() {
            self.reconnect(&topology).await;
        }
        loop {
            let status = statuses.borrow_and_update().clone();
            match status {
                Status::Down(cause) => {
                    self.report_problem(Some(cause));
                    self.reconnect(&topology).await;
                    continue;
                }
                Status::Blocked(cause) => self.report_problem(Some(cause)),
                Status::Up => self.report_problem(None),
            }
            if statuses.changed().await.is_err() {
                return;
            }
        }
    }

    pub(crate) fn report_problem(&self, problem: Option<String>) {
        self.telemetry.metrics.can_send.set(Some(problem.is_none().into()));
        self.health.set_connection_problem(problem);
    }

    pub(crate) async fn close(&self) {
        self.telemetry.metrics.can_send.set(None);
        if timeout(CLOSE_TIMEOUT, self.broker.close()).await.is_err() {
            tracing::warn!("the broker did not acknowledge the disconnection");
        }
    }

    async fn reconnect(&self, topology: &Topology) {
        let mut backoff = RetryBackoff::default();
        loop {
            backoff.wait().await;
            match self.broker.connect(topology).await {
                Ok(()) => return,
                Err(error) => self.report_problem(Some(error.to_string())),
            }
        }
    }
}
