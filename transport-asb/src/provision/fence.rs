//! The fence that keeps messages out of an endpoint while it is counted and removed.
//!
//! A fenced queue rejects sends. A fenced subscription stops forwarding, so it keeps what is published
//! and dead-letters nothing. `UserMetadata` starts with a marker, `surebus-removal ID_HEADER PREVIOUS;`, where
//! `PREVIOUS` is the `Status` or the `ForwardTo` to restore. The marker distinguishes a fence from
//! an operator's setting.
//!
//! A removal deletes only within [`DELETE_TIMEOUT`] of starting its fence. Another process lifts a fence
//! only after it has seen the same id for [`LEASE_DURATION`], so no clocks are compared.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{
    client::management::{EntityDescription, EntityKind, ManagementClient, MutableSettings},
    error::ClientError,
};

pub(crate) const DELETE_TIMEOUT: Duration = Duration::from_secs(8);
const LEASE_DURATION: Duration = Duration::from_secs(12);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MARKER_PREFIX: &str = "surebus-removal ";

/// Completes a sentence whose subject is a fenced entity.
pub(crate) const FENCE_PROBLEM: &str = "is closed to new messages by a removal that is running or was \
    interrupted; provision the topology to reopen it, or run the removal again";

struct Marker<'a> {
    id: &'a str,
    previous_value: &'a str,
    previous_metadata: &'a str,
}

impl<'a> Marker<'a> {
    fn parse(entity: &'a EntityDescription) -> Option<Self> {
        let text = entity.settings().metadata?.strip_prefix(MARKER_PREFIX)?;
        let (marker, previous_metadata) = text.split_once(';')?;
        let (id, previous_value) = marker.split_once(' ')?;
        Some(Self { id, previous_value, previous_metadata })
    }
}

pub(crate) fn is_fenced(entity: &EntityDescription) -> bool {
    Marker::parse(entity).is_some()
}

/// Fences the entity at `path` under `id`, unless an operator's setting has the same effect already.
pub(crate) async fn apply_fence(
    management: &ManagementClient,
    path: &str,
    entity: &EntityDescription,
    id: &str,
) -> Result<(), ClientError> {
    let current = entity.settings();
    let (previous_value, fenced) = match (entity.kind, current.status, current.forward_to) {
        (EntityKind::Queue, "Active", _) => {
            ("Active", MutableSettings { status: "SendDisabled", ..current })
        }
        (EntityKind::Queue, "ReceiveDisabled", _) => {
            ("ReceiveDisabled", MutableSettings { status: "Disabled", ..current })
        }
        (EntityKind::Subscription, _, Some(target)) => {
            (target, MutableSettings { forward_to: None, ..current })
        }
        _ => return Ok(()),
    };
    let previous_metadata = current.metadata.unwrap_or_default();
    let metadata = format!("{MARKER_PREFIX}{id} {previous_value};{previous_metadata}");
    management.update(path, entity, MutableSettings { metadata: Some(&metadata), ..fenced }).await
}

/// Lifts the fence `id` from the entity at `path`, if that exists and has it.
pub(crate) async fn lift_fence(
    management: &ManagementClient,
    path: &str,
    id: &str,
) -> Result<(), ClientError> {
    let Some(entity) = management.get(path).await? else { return Ok(()) };
    let Some(marker) = Marker::parse(&entity).filter(|marker| marker.id == id) else {
        return Ok(());
    };
    let metadata = Some(marker.previous_metadata).filter(|text| !text.is_empty());
    let mut settings = MutableSettings { metadata, ..entity.settings() };
    match entity.kind {
        EntityKind::Subscription => settings.forward_to = Some(marker.previous_value),
        _ => settings.status = marker.previous_value,
    }
    management.update(path, &entity, settings).await
}

/// Waits until the removal that has fenced `entity` ends, or lifts its fence once the lease expires.
pub(crate) async fn clear_fence(
    management: &ManagementClient,
    path: &str,
    entity: &EntityDescription,
) -> Result<(), ClientError> {
    let Some(Marker { id, .. }) = Marker::parse(entity) else { return Ok(()) };
    let expires_at = management.fence_leases.get_or_start(id, LEASE_DURATION);
    while Instant::now() < expires_at {
        let current = management.get(path).await?;
        if current.as_ref().and_then(Marker::parse).is_none_or(|marker| marker.id != id) {
            return Ok(());
        }
        sleep(POLL_INTERVAL).await;
    }
    tracing::warn!(entity = path, "lifting the fence of an interrupted removal");
    lift_fence(management, path, id).await
}
