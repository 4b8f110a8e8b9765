//! The periodic check that restores the subscriptions of a consumed endpoint.
//!
//! A Standard namespace has 1,000 credits a second, of which a peek costs 1 and a management call 10.
//! So every check peeks at each subscription, which shows whether it exists, and settings are inspected
//! for about one entity a second, over all endpoints of the bus.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use surebus_core::transport::{EndpointSpec, Provisioning, Topology, TransportError};
use tokio::time::Instant;

use super::{
    ensure::{ensure_topology, restore_subscription},
    fence::is_fenced,
    validate::{build_missing_rule_error, check_status},
};
use crate::{
    client::{Connection, Entity, management::ManagementClient},
    error::{Cause, ClientError},
    names::{self, DEAD_LETTER_SUFFIX},
};

const INTERVAL_PER_ENTITY: Duration = Duration::from_secs(1);
const MIN_INSPECTION_INTERVAL: Duration = Duration::from_secs(5);

/// By path, when each entity is inspected next.
#[derive(Default)]
pub(crate) struct Inspections(Mutex<HashMap<String, Inspection>>);

struct Inspection {
    due_at: Instant,
    /// Returned until the next inspection, so that health shows an error without gaps.
    result: Result<(), TransportError>,
}

impl Inspections {
    /// Runs `inspect` if `path` is due, and otherwise returns its last result.
    async fn run_if_due(
        &self,
        path: &str,
        inspect: impl Future<Output = Result<(), TransportError>>,
    ) -> Result<(), TransportError> {
        if let Some(result) = self.get_result_unless_due(path) {
            return result;
        }
        let result = inspect.await;
        if let Some(inspection) = self.0.lock().get_mut(path) {
            // An outage says nothing about the entity.
            inspection.result = match &result {
                Err(error) if error.is_outage() => Ok(()),
                result => result.clone(),
            };
            if result.is_err() {
                inspection.due_at = Instant::now() + MIN_INSPECTION_INTERVAL;
            }
        }
        result
    }

    fn get_result_unless_due(&self, path: &str) -> Option<Result<(), TransportError>> {
        let (mut inspections, now) = (self.0.lock(), Instant::now());
        let interval = INTERVAL_PER_ENTITY * u32::try_from(inspections.len()).unwrap_or(u32::MAX);
        // Each new entity is first due later than the one before, which spreads the calls.
        let inspection = inspections
            .entry(path.to_owned())
            .or_insert(Inspection { due_at: now + interval, result: Ok(()) });
        if now < inspection.due_at {
            return Some(inspection.result.clone());
        }
        inspection.due_at = now + interval.max(MIN_INSPECTION_INTERVAL);
        None
    }
}

pub(crate) struct Restorer<'a> {
    pub(crate) inspections: &'a Inspections,
    pub(crate) management: &'a ManagementClient,
    pub(crate) connection: Arc<Connection>,
    pub(crate) spec: &'a EndpointSpec,
    pub(crate) mode: Provisioning,
}

impl Restorer<'_> {
    /// An error of one subscription does not prevent the restoration of the others.
    pub(crate) async fn restore_subscriptions(&self) -> Result<(), TransportError> {
        let mut checks = Vec::new();
        for (topic, path) in names::list_subscriptions(self.spec) {
            checks.push(self.check_subscription(topic, path));
        }
        let (queue_result, results) = tokio::join!(self.check_queue(), join_all(checks));
        results.into_iter().chain([queue_result]).collect()
    }

    /// A receiver detects a deleted queue, but not one that rejects sends.
    async fn check_queue(&self) -> Result<(), TransportError> {
        if self.mode == Provisioning::Verify {
            return Ok(());
        }
        let path = self.spec.name.as_str();
        let inspect = async {
            let queue = self.management.get(path).await;
            match queue.map_err(|error| {
                error.to_transport_error(format_args!("check the queue `{path}`"))
            })? {
                Some(queue) if is_fenced(&queue) => {
                    let endpoint = Topology::from_endpoints(vec![self.spec.clone()]);
                    let config = &self.connection.context.config;
                    ensure_topology(self.management, config, &endpoint, self.mode).await
                }
                Some(queue) => check_status(path, &queue),
                None => Ok(()),
            }
        };
        self.inspections.run_if_due(path, inspect).await
    }

    async fn check_subscription(&self, topic: &str, path: String) -> Result<(), TransportError> {
        let config = &self.connection.context.config;
        let restore = restore_subscription(self.management, config, self.spec, topic);
        match (self.probe_subscription(&path).await, self.mode) {
            (Ok(()), Provisioning::Create) => self.inspections.run_if_due(&path, restore).await,
            (Ok(()), Provisioning::Verify) => {
                self.inspections.run_if_due(&path, self.verify_rule(&path)).await
            }
            (Err(error), Provisioning::Create) if error.cause == Cause::EntityNotFound => {
                restore.await
            }
            (Err(error), _) => {
                Err(error.to_transport_error(format_args!("check the subscription `{path}`")))
            }
        }
    }

    /// A subscription that forwards cannot be read, but its dead-letter queue can.
    async fn probe_subscription(&self, path: &str) -> Result<(), ClientError> {
        let dead_letters = Entity::new(&self.connection, format!("{path}{DEAD_LETTER_SUFFIX}"));
        match dead_letters.ping().await {
            // The link of a deleted entity is detached, and only a new attach names the cause.
            Err(error) if matches!(error.cause, Cause::ForcedDetach | Cause::Other) => {
                dead_letters.ping().await
            }
            result => result,
        }
    }

    /// Needs only the Listen right. A server that cannot list rules leaves them unverified.
    async fn verify_rule(&self, path: &str) -> Result<(), TransportError> {
        match Entity::new(&self.connection, path).has_rule().await {
            Ok(false) => Err(build_missing_rule_error(path)),
            Ok(true) => Ok(()),
            Err(error) => {
                tracing::debug!(subscription = path, ?error, "cannot list the rules");
                Ok(())
            }
        }
    }
}
