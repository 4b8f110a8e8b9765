//! Lists and describes endpoints, and deletes their subscriptions. This needs the Manage right.

use std::collections::{BTreeMap, BTreeSet};

use surebus_core::transport::{EndpointUsage, Name, QueueKind, TransportError};

use crate::{
    client::management::{
        EntityDescription, EntityKind, ManagementClient, TRANSFER_DEAD_LETTER_COUNT,
    },
    error::{Cause, ClientError},
    names::{self, MESSAGE_QUEUES},
    provision::{FENCE_PROBLEM, check_status, discover_subscriptions, is_fenced},
};

/// The service rejects a message that would exceed the quota, so a full entity is just below it.
const FULL_PERCENT: u64 = 99;

pub(crate) async fn list_endpoints(
    management: &ManagementClient,
) -> Result<Option<BTreeSet<Name>>, TransportError> {
    let queues = management.call_if_authorized(management.list("queues")).await;
    let parse_endpoint_name = |queue: &EntityDescription| {
        let name = Name::new(queue.name.rsplit_once('_')?.0).ok()?;
        (QueueKind::Quarantine.name(&name) == queue.name).then_some(name)
    };
    let queues = queues.map_err(|error| error.to_transport_error("list the queues"))?;
    Ok(queues.map(|queues| queues.iter().filter_map(parse_endpoint_name).collect()))
}

pub(crate) async fn describe_endpoint(
    management: &ManagementClient,
    endpoint: &Name,
) -> Result<EndpointUsage, TransportError> {
    let usage = management.call_if_authorized(inspect_endpoint(management, endpoint)).await;
    let usage = usage.map_err(|error| {
        error.to_transport_error(format_args!("describe the endpoint `{endpoint}`"))
    })?;
    Ok(usage.unwrap_or_else(|| {
        let warning = "without the Manage right, the `Status` of its entities is not checked, and its \
                       errors omit the dead letters of subscriptions that this bus does not declare";
        let mut usage = EndpointUsage::default();
        usage.warnings.push(warning.to_owned());
        usage
    }))
}

async fn inspect_endpoint(
    management: &ManagementClient,
    endpoint: &Name,
) -> Result<EndpointUsage, ClientError> {
    let (mut usage, mut subscriptions) = (EndpointUsage::default(), BTreeMap::new());
    for queue_kind in MESSAGE_QUEUES {
        let path = queue_kind.name(endpoint);
        match management
            .get(&path)
            .await?
            .filter(|description| description.kind == EntityKind::Queue)
        {
            Some(queue) => record_problems(&mut usage, &path, &queue)?,
            None if queue_kind == QueueKind::Input => {
                return Err(ClientError::new(Cause::EntityNotFound, "there is no such queue"));
            }
            None => {}
        }
    }
    for (topic, subscription) in discover_subscriptions(management, endpoint).await? {
        record_problems(&mut usage, &topic.name, &topic)?;
        record_problems(
            &mut usage,
            &names::build_subscription_path(&topic.name, endpoint),
            &subscription,
        )?;
        subscriptions.insert(topic.name, subscription.get_total_count()?);
    }
    usage.subscriptions = Some(subscriptions);
    Ok(usage)
}

fn record_problems(
    usage: &mut EndpointUsage,
    path: &str,
    entity: &EntityDescription,
) -> Result<(), ClientError> {
    let kind = entity.kind.as_str();
    if is_fenced(entity) {
        usage.problems.push(format!("the {kind} `{path}` {FENCE_PROBLEM}"));
    } else if let Err(error) = check_status(path, entity) {
        usage.problems.push(error.to_string());
    }
    if let (Ok(bytes), Ok(megabytes @ 1..)) =
        (entity.get_count("SizeInBytes"), entity.get_count("MaxSizeInMegabytes"))
        && bytes >= megabytes.saturating_mul(1 << 20) / 100 * FULL_PERCENT
    {
        usage.problems.push(format!(
            "the {kind} `{path}` is full, with {bytes} bytes of {megabytes} MB; consume its messages, \
             replay or purge its dead letters, or raise `MaxSizeInMegabytes`"
        ));
    }
    if entity.kind != EntityKind::Topic
        && let count @ 1.. = entity.get_count(TRANSFER_DEAD_LETTER_COUNT)?
    {
        usage.problems.push(format!(
            "the transfer dead-letter queue of `{path}` holds {count} messages that the service could \
             not deliver; they are listed as parked, so replay or purge them"
        ));
    }
    Ok(())
}

pub(crate) async fn unsubscribe(
    management: &ManagementClient,
    endpoint: &Name,
    topic: &str,
) -> Result<(), TransportError> {
    // Only a name that the service has listed becomes the path of a request.
    let subscriptions = describe_endpoint(management, endpoint).await?.subscriptions.ok_or_else(|| {
        TransportError::refused(format!(
            "cannot unsubscribe `{endpoint}`: that needs the Manage right, and a bus that is not \
             `verify_only`"
        ))
    })?;
    if !subscriptions.contains_key(topic) {
        return Ok(());
    }
    let path = names::build_subscription_path(topic, endpoint);
    management
        .delete(&path)
        .await
        .map_err(|error| error.to_transport_error(format_args!("delete `{path}`")))
}
