//! Finds the subscriptions of an endpoint, and the entities that make up each of its queues.
//!
//! The management API lists the subscriptions. A bus that only verifies, or lacks the Manage right,
//! knows only those that it declares.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use surebus_core::transport::{Name, QueueKind, Topology, TransportError};
use tokio::time::Instant;

use super::fence::is_fenced;
use crate::{
    client::management::{EntityDescription, ManagementClient},
    error::ClientError,
    names::{self, DEAD_LETTER_SUFFIX, TRANSFER_DEAD_LETTER_SUFFIX},
};

/// Discovering an endpoint's subscriptions takes one management call for each topic of the
/// namespace. Those calls are throttled, so the result is cached for this time.
const DISCOVERY_CACHE_TTL: Duration = Duration::from_secs(60);

pub(crate) struct EntityDiscovery {
    management: Arc<ManagementClient>,
    state: Mutex<DiscoveryState>,
}

#[derive(Default)]
struct DiscoveryState {
    /// By endpoint, the paths of its subscriptions.
    declared: HashMap<Name, BTreeSet<String>>,
    discovered: HashMap<Name, (Instant, BTreeSet<String>)>,
}

impl EntityDiscovery {
    pub(crate) fn new(management: Arc<ManagementClient>) -> Self {
        Self { management, state: Mutex::default() }
    }

    pub(super) fn record_declared(&self, topology: &Topology) {
        let mut state = self.state.lock();
        for spec in &topology.endpoints {
            let paths = names::list_subscriptions(spec).map(|(_, path)| path);
            state.declared.entry(spec.name.clone()).or_default().extend(paths);
        }
    }

    /// Returns the paths of the entities that make up one queue of `endpoint`. Only the first must
    /// exist.
    pub(crate) async fn find_paths(
        &self,
        endpoint: &Name,
        queue_kind: QueueKind,
    ) -> Result<Vec<String>, TransportError> {
        let queue = queue_kind.name(endpoint);
        let owners = match queue_kind {
            QueueKind::Error => {
                let subscriptions = self.find_subscription_paths(endpoint).await;
                let subscriptions = subscriptions.map_err(|error| {
                    error.to_transport_error(format_args!("find the subscriptions of `{endpoint}`"))
                })?;
                [endpoint.to_string(), QueueKind::Quarantine.name(endpoint)]
                    .into_iter()
                    .chain(subscriptions)
            }
            // The service dead-letters a skipped message if enough scans crash while they hold its lock.
            QueueKind::Skipped => {
                return Ok(["", DEAD_LETTER_SUFFIX, TRANSFER_DEAD_LETTER_SUFFIX]
                    .map(|suffix| format!("{queue}{suffix}"))
                    .into());
            }
            _ => return Ok(vec![queue]),
        };
        let list_subqueues = |owner: String| {
            [owner.clone() + DEAD_LETTER_SUFFIX, owner + TRANSFER_DEAD_LETTER_SUFFIX]
        };
        Ok(owners.flat_map(list_subqueues).collect())
    }

    async fn find_subscription_paths(
        &self,
        endpoint: &Name,
    ) -> Result<BTreeSet<String>, ClientError> {
        let cached = {
            let mut state = self.state.lock();
            state
                .discovered
                .retain(|_, (discovered_at, _)| discovered_at.elapsed() < DISCOVERY_CACHE_TTL);
            state.discovered.get(endpoint).map(|(_, paths)| paths.clone())
        };
        let mut paths = match cached {
            Some(paths) => paths,
            None => {
                let subscriptions = self
                    .management
                    .call_if_authorized(discover_subscriptions(&self.management, endpoint))
                    .await?
                    .unwrap_or_default();
                let paths: BTreeSet<_> = subscriptions
                    .iter()
                    .map(|(topic, _)| names::build_subscription_path(&topic.name, endpoint))
                    .collect();
                self.state
                    .lock()
                    .discovered
                    .insert(endpoint.clone(), (Instant::now(), paths.clone()));
                paths
            }
        };
        paths.extend(self.state.lock().declared.get(endpoint).cloned().unwrap_or_default());
        Ok(paths)
    }
}

/// Returns the subscriptions that forward to `endpoint`, or did until a removal fenced them, as
/// pairs of topic and subscription.
pub(crate) async fn discover_subscriptions(
    management: &ManagementClient,
    endpoint: &Name,
) -> Result<Vec<(EntityDescription, EntityDescription)>, ClientError> {
    let mut topics = management.list("topics").await?;
    topics.retain(|topic| topic.text("SubscriptionCount") != Some("0"));
    let paths: Vec<_> =
        topics.iter().map(|topic| names::build_subscription_path(&topic.name, endpoint)).collect();
    let subscriptions =
        try_join_all(paths.iter().map(|path| management.get(path)).collect::<Vec<_>>()).await?;
    let filter_by_endpoint =
        |(topic, subscription): (EntityDescription, Option<EntityDescription>)| {
            let subscription = subscription?;
            let is_of_endpoint = subscription.forwards_to(endpoint) || is_fenced(&subscription);
            is_of_endpoint.then_some((topic, subscription))
        };
    Ok(topics.into_iter().zip(subscriptions).filter_map(filter_by_endpoint).collect())
}
