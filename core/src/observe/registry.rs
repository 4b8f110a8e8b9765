//! The live [`Health`] of a bus, and the handles through which its components update it.

use std::sync::Arc;

use tokio::sync::watch;

use super::{
    health::{EndpointHealth, EndpointState, Flow, Health, Phase},
    metrics::EndpointMetrics,
};
use crate::message::{Envelope, Name};

/// Clones share one registry.
#[derive(Clone)]
pub(crate) struct HealthRegistry(watch::Sender<Health>);

/// One endpoint's entry in the health of its bus, and its metrics.
pub(crate) struct EndpointReporter {
    registry: HealthRegistry,
    pub(crate) endpoint: Name,
    pub(crate) metrics: EndpointMetrics,
}

/// Shows one component's problem in an endpoint's health. When it is cleared or dropped, a problem that
/// another component has reported since then stays.
pub(crate) struct ProblemGuard<'a> {
    reporter: &'a EndpointReporter,
    problem: Option<String>,
}

/// Lists a key in `held_keys` until it is dropped.
pub(crate) struct HeldKeyGuard<'a> {
    reporter: &'a EndpointReporter,
    key: String,
}

impl HealthRegistry {
    pub(crate) fn new(endpoint_names: impl Iterator<Item = String>) -> Self {
        let build_entry = |name| EndpointHealth {
            name,
            state: EndpointState::Connecting,
            flow: Flow::Open,
            tripped_by: None,
            held_keys: Vec::new(),
            problem: None,
            alarm: None,
        };
        Self(watch::Sender::new(Health {
            phase: Phase::Running,
            problem: None,
            outbox_problem: None,
            destination_problems: Vec::new(),
            endpoints: endpoint_names.map(build_entry).collect(),
        }))
    }

    pub(crate) fn snapshot(&self) -> Health {
        self.0.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Health> {
        self.0.subscribe()
    }

    pub(crate) fn create_reporter(&self, endpoint: &Name) -> Arc<EndpointReporter> {
        let metrics = EndpointMetrics::new(endpoint);
        Arc::new(EndpointReporter { registry: self.clone(), endpoint: endpoint.clone(), metrics })
    }

    pub(crate) fn set_phase(&self, phase: Phase) {
        self.0.send_modify(|health| health.phase = phase);
    }

    /// Records why nothing can be sent, or `None` if sending works, and logs a change.
    pub(crate) fn set_connection_problem(&self, problem: Option<String>) {
        self.0.send_if_modified(|health| {
            if health.problem == problem {
                return false;
            }
            match &problem {
                Some(error) => tracing::warn!(?error, "cannot send to the broker"),
                None => tracing::info!("can send to the broker again"),
            }
            health.problem = problem;
            true
        });
    }

    pub(crate) fn set_outbox_problem(&self, problem: Option<String>) {
        self.0.send_if_modified(|health| {
            if health.outbox_problem == problem {
                return false;
            }
            match &problem {
                Some(error) => tracing::warn!(?error, "outbox rows are not being sent"),
                None => tracing::info!("outbox rows are being sent again"),
            }
            health.outbox_problem = problem;
            true
        });
    }
}

impl EndpointReporter {
    /// Applies `change` to the endpoint's health, and updates its gauges.
    pub(crate) fn update_health(&self, change: impl FnOnce(&mut EndpointHealth)) {
        self.registry.0.send_modify(|health| {
            let mut entries = health.endpoints.iter_mut();
            if let Some(entry) = entries.find(|entry| entry.name == self.endpoint.as_str()) {
                change(entry);
                self.metrics.update_gauges(entry);
            }
        });
    }

    pub(crate) fn report_message_loss(&self, alarm: String) {
        tracing::error!(endpoint = %self.endpoint, ?alarm, "the broker deleted messages before they were read");
        self.update_health(|health| health.alarm = Some(alarm));
    }

    /// Reports that the key of `envelope` is blocked by a message that keeps failing with `error`.
    pub(crate) fn report_held_key(
        &self,
        envelope: &Envelope,
        error: &[String],
    ) -> HeldKeyGuard<'_> {
        let message_id = &envelope.id;
        let key = envelope.key.clone().or_else(|| message_id.clone().map(String::from));
        let key = key.unwrap_or_default();
        tracing::warn!(endpoint = %self.endpoint, ?message_id, ?key, ?error, "holding a key; retrying its first message");
        self.update_health(|health| health.held_keys.push(key.clone()));
        HeldKeyGuard { reporter: self, key }
    }

    pub(crate) fn create_problem_guard(&self) -> ProblemGuard<'_> {
        ProblemGuard { reporter: self, problem: None }
    }
}

impl ProblemGuard<'_> {
    /// The problem that was last reported through this guard.
    pub(crate) fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    pub(crate) fn report(&mut self, problem: String) {
        self.problem = Some(problem);
        self.reporter.update_health(|health| health.problem.clone_from(&self.problem));
    }

    /// Like [`report`](Self::report), but does not replace another component's problem.
    pub(crate) fn report_with_low_priority(&mut self, problem: String) {
        let previous = self.problem.replace(problem);
        self.reporter.update_health(|health| {
            if health.problem.is_none() || health.problem == previous {
                health.problem.clone_from(&self.problem);
            }
        });
    }

    pub(crate) fn clear(&mut self) {
        if let Some(problem) = self.problem.take() {
            self.reporter.update_health(|health| {
                drop(health.problem.take_if(|current| *current == problem))
            });
        }
    }
}

impl Drop for ProblemGuard<'_> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Drop for HeldKeyGuard<'_> {
    fn drop(&mut self) {
        self.reporter.update_health(|health| {
            if let Some(index) = health.held_keys.iter().position(|key| *key == self.key) {
                health.held_keys.remove(index);
            }
        });
    }
}
