//! Counts messages through the management API, or by peeking if this bus only verifies or lacks the
//! Manage right.

use std::sync::Arc;

use futures_util::future::join_all;
use surebus_core::transport::{ErrorKind, Name, QueueKind, TransportError};

use crate::{
    client::{
        Entity, count_by_peeking,
        management::{
            ACTIVE_COUNT, DEAD_LETTER_COUNT, EntityKind, ManagementClient, SCHEDULED_COUNT,
            TRANSFER_DEAD_LETTER_COUNT,
        },
    },
    connection::ConnectionManager,
    error::{Cause, ClientError},
    names::{DEAD_LETTER_SUFFIX, TRANSFER_DEAD_LETTER_SUFFIX},
    provision::EntityDiscovery,
};

pub(crate) struct MessageCounter {
    connections: Arc<ConnectionManager>,
    management: Arc<ManagementClient>,
    discovery: Arc<EntityDiscovery>,
}

impl MessageCounter {
    pub(crate) fn new(
        connections: &Arc<ConnectionManager>,
        management: &Arc<ManagementClient>,
        discovery: &Arc<EntityDiscovery>,
    ) -> Self {
        Self {
            connections: Arc::clone(connections),
            management: Arc::clone(management),
            discovery: Arc::clone(discovery),
        }
    }

    pub(crate) async fn count_messages(
        &self,
        endpoint: &Name,
        queue_kind: QueueKind,
    ) -> Result<u64, TransportError> {
        self.count_paths(&self.discovery.find_paths(endpoint, queue_kind).await?, false).await
    }

    pub(crate) async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        self.count_paths(&[endpoint.to_string()], true).await
    }

    /// Counts the messages of `paths` that are scheduled, or with `scheduled` false those that are
    /// not. Only the first entity must exist.
    async fn count_paths(&self, paths: &[String], scheduled: bool) -> Result<u64, TransportError> {
        let counts: Vec<_> = paths
            .chunk_by(|first, second| split_path(first).0 == split_path(second).0)
            .map(|paths| self.count_entity(paths, scheduled))
            .collect();
        let mut total = 0;
        for (index, count) in join_all(counts).await.into_iter().enumerate() {
            match count {
                Err(error) if error.kind() == ErrorKind::Missing && index > 0 => {}
                count => total += count?,
            }
        }
        Ok(total)
    }

    /// Counts `paths`, which are parts of one entity, so that one description covers them.
    async fn count_entity(&self, paths: &[String], scheduled: bool) -> Result<u64, TransportError> {
        let owner = paths.first().map_or("", |path| split_path(path).0);
        let map_error = |error: ClientError| {
            error.to_transport_error(format_args!("count the messages of `{owner}`"))
        };
        let description = self
            .management
            .call_if_authorized(self.management.get(owner))
            .await
            .map_err(map_error)?;
        let mut total = 0_u64;
        for path in paths {
            let count = match &description {
                Some(Some(description)) if description.kind != EntityKind::Topic => description
                    .get_count(if scheduled { SCHEDULED_COUNT } else { split_path(path).1 }),
                Some(_) => Err(ClientError::new(Cause::EntityNotFound, "there is no such queue")),
                None => {
                    let entity =
                        Entity::new(&self.connections.get_connection().await?, path.as_str());
                    count_by_peeking(entity, scheduled).await
                }
            };
            match count {
                // An entity need not have a transfer dead-letter queue.
                Err(error)
                    if error.cause == Cause::EntityNotFound
                        && path.ends_with(TRANSFER_DEAD_LETTER_SUFFIX) => {}
                count => total = total.saturating_add(count.map_err(map_error)?),
            }
        }
        Ok(total)
    }
}

/// The entity that owns `path`, and the field of its description that counts the messages of `path`.
fn split_path(path: &str) -> (&str, &'static str) {
    if let Some(owner) = path.strip_suffix(TRANSFER_DEAD_LETTER_SUFFIX) {
        (owner, TRANSFER_DEAD_LETTER_COUNT)
    } else if let Some(owner) = path.strip_suffix(DEAD_LETTER_SUFFIX) {
        (owner, DEAD_LETTER_COUNT)
    } else {
        (path, ACTIVE_COUNT)
    }
}
