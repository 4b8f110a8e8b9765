//! Removes an empty endpoint: it fences the entities, counts their messages, and deletes them.

use std::{sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use surebus_core::transport::{EndpointSpec, Provisioning, Topology, TransportError};
use tokio::time::{Instant, sleep, timeout_at};
use uuid::Uuid;

use super::delete::delete_topology;
use crate::{
    client::{
        Connection, Entity,
        management::{EntityDescription, EntityKind, ManagementClient},
    },
    error::{Cause, ClientError},
    names::{self, DEAD_LETTER_SUFFIX, MESSAGE_QUEUES},
    provision::{
        DELETE_TIMEOUT, apply_fence, clear_fence, ensure_endpoint_subscriptions, is_fenced,
        lift_fence,
    },
};

/// The time for a send or a forward that was admitted before the fence to be stored and counted.
const IN_FLIGHT_DELAY: Duration = Duration::from_millis(500);

struct Removal<'a> {
    management: &'a ManagementClient,
    connection: &'a Arc<Connection>,
    spec: &'a EndpointSpec,
    queues: Vec<String>,
    subscriptions: Vec<String>,
    fence_id: String,
}

pub(crate) async fn remove_if_empty(
    management: &ManagementClient,
    connection: &Arc<Connection>,
    spec: &EndpointSpec,
) -> Result<bool, TransportError> {
    let removal = Removal {
        management,
        connection,
        spec,
        queues: MESSAGE_QUEUES.map(|queue_kind| queue_kind.name(&spec.name)).into(),
        subscriptions: names::list_subscriptions(spec).map(|(_, path)| path).collect(),
        fence_id: Uuid::now_v7().simple().to_string(),
    };
    removal.clear_earlier_fences().await.map_err(|error| removal.to_removal_error(&error))?;
    let deadline = Instant::now() + DELETE_TIMEOUT;
    let is_empty = timeout_at(deadline, removal.fence_and_count()).await;
    let is_empty = is_empty.unwrap_or_else(|_| Err(ClientError::no_response(DELETE_TIMEOUT)));
    let mut result = is_empty.map_err(|error| removal.to_removal_error(&error));
    if matches!(result, Ok(true)) {
        let endpoint = Topology::new(vec![spec.clone()], Default::default());
        let deleted = timeout_at(deadline, delete_topology(management, &endpoint)).await;
        let on_timeout =
            |_| Err(removal.to_removal_error(&ClientError::no_response(DELETE_TIMEOUT)));
        match deleted.unwrap_or_else(on_timeout) {
            Ok(()) => return Ok(true),
            // The service may still execute a deletion, so the fence stays.
            Err(error) if error.is_outage() => {
                return Err(TransportError::unknown(format!(
                    "{error}; the endpoint may be partly deleted, so provision it, and then remove it again"
                )));
            }
            Err(error) => result = Err(error),
        }
    }
    let lifted = removal.lift_fences().await;
    if result.is_err() {
        // The error may have come after some subscriptions were deleted.
        let config = &connection.context.config;
        let _ = ensure_endpoint_subscriptions(management, config, spec, Provisioning::Create).await;
    }
    result.and(lifted.map(|()| false))
}

impl Removal<'_> {
    fn to_removal_error(&self, error: &ClientError) -> TransportError {
        error.to_transport_error(format_args!("remove the endpoint `{}`", self.spec.name))
    }

    /// Returns the description of each of `paths` that exists.
    async fn describe_entities<'a>(
        &self,
        paths: &'a [String],
    ) -> Result<Vec<(&'a str, EntityDescription)>, ClientError> {
        let requests: Vec<_> = paths.iter().map(|path| self.management.get(path)).collect();
        let entities = paths.iter().zip(try_join_all(requests).await?);
        Ok(entities.filter_map(|(path, entity)| Some((path.as_str(), entity?))).collect())
    }

    async fn clear_earlier_fences(&self) -> Result<(), ClientError> {
        for paths in [&self.queues, &self.subscriptions] {
            for (path, entity) in self.describe_entities(paths).await? {
                if entity.kind == EntityKind::Topic {
                    let text = format!("`{path}` is a topic, and not a queue");
                    return Err(ClientError::new(Cause::Invalid, text));
                }
                clear_fence(self.management, path, &entity).await?;
            }
        }
        Ok(())
    }

    /// Returns whether every entity is empty. Subscriptions are fenced first, since they forward to
    /// the queues.
    async fn fence_and_count(&self) -> Result<bool, ClientError> {
        for paths in [&self.subscriptions, &self.queues] {
            let entities = self.describe_entities(paths).await?;
            if entities.iter().any(|(_, entity)| is_fenced(entity)) {
                return Err(ClientError::new(Cause::Conflict, "another removal is running"));
            }
            let updates: Vec<_> = entities
                .iter()
                .map(|(path, entity)| apply_fence(self.management, path, entity, &self.fence_id))
                .collect();
            // Every update ends before an error is returned, so none takes effect after the fence
            // is lifted.
            join_all(updates).await.into_iter().collect::<Result<(), _>>()?;
        }
        sleep(IN_FLIGHT_DELAY).await;
        // A fenced subscription still receives publishes, so it is counted last.
        for paths in [&self.queues, &self.subscriptions] {
            for (path, entity) in self.describe_entities(paths).await? {
                if entity.get_total_count()? > 0
                    || self.has_uncounted_message(path, &entity).await?
                {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// A peek reads the messages themselves, so it does not depend on the counts being up to date.
    async fn has_uncounted_message(
        &self,
        path: &str,
        entity: &EntityDescription,
    ) -> Result<bool, ClientError> {
        // A queue that is `Disabled` refuses a peek.
        if entity.kind != EntityKind::Queue || entity.settings().status != "SendDisabled" {
            return Ok(false);
        }
        let queue = Entity::new(self.connection, path);
        let dead_letters = Entity::new(self.connection, format!("{path}{DEAD_LETTER_SUFFIX}"));
        Ok(queue.has_message().await? || dead_letters.has_message().await?)
    }

    /// Queues come first, or a subscription would dead-letter what it forwards.
    async fn lift_fences(&self) -> Result<(), TransportError> {
        for paths in [&self.queues, &self.subscriptions] {
            let updates: Vec<_> = paths
                .iter()
                .map(|path| lift_fence(self.management, path, &self.fence_id))
                .collect();
            join_all(updates).await.into_iter().collect::<Result<(), _>>().map_err(|error| {
                let error = error
                    .to_transport_error(format_args!("reopen the endpoint `{}`", self.spec.name));
                TransportError::new(
                    error.kind(),
                    format!("{error}; provision the topology to reopen it"),
                )
            })?;
        }
        Ok(())
    }
}
