//! Reports the consumers, subscriptions and problems of an endpoint. AMQP cannot list bindings or
//! policies, so those need the management API.

use lapin::protocol::AMQPSoftError;
use surebus_core::transport::{EndpointUsage, ErrorKind, Name, QueueKind, TransportError};

use super::{count::QueueCounter, policy::check_policies};
use crate::{
    client::queue_stats::declare_passive,
    connection::AdminConnection,
    error::{has_code, map_error},
    names::{MATCH_ALL_KEY, build_scan_marker_name},
};

pub(crate) async fn describe_endpoint(
    admin: &AdminConnection,
    counter: &QueueCounter,
    endpoint: &Name,
) -> Result<EndpointUsage, TransportError> {
    let consumers = match counter.count(endpoint.as_str()).await {
        Ok(count) => Some(count.consumers),
        // `count_messages` reports the cause.
        Err(error) if error.kind() == ErrorKind::Unknown => None,
        Err(error) => return Err(error),
    };
    let mut usage = EndpointUsage::default();
    usage.consumers = consumers;
    for kind in [QueueKind::Error, QueueKind::Skipped] {
        usage.scan_in_progress |= has_scan_marker(admin, &kind.name(endpoint)).await?;
    }
    for queue in [QueueKind::Quarantine, QueueKind::Error].map(|kind| kind.name(endpoint)) {
        if counter.count(&queue).await.is_ok_and(|count| count.is_unverified) {
            usage.warnings.push(format!(
                "counts of 0 are not verified, and a queue with no leader also reports 0; grant the \
                 read permission on `{queue}` and the endpoint's other queues"
            ));
            break;
        }
    }
    if let Err(cause) = add_management_data(admin, counter, endpoint, &mut usage).await {
        usage
            .warnings
            .push(format!("the policies and length limits of its queues are not checked: {cause}"));
    }
    Ok(usage)
}

async fn add_management_data(
    admin: &AdminConnection,
    counter: &QueueCounter,
    endpoint: &Name,
    usage: &mut EndpointUsage,
) -> Result<(), String> {
    let Some(management) = &admin.config().management else {
        return Err("AMQP does not expose them; add `management_url` to the URL".to_owned());
    };
    let add_hint = |cause| {
        format!("{cause}; check `management_url`, and that the user has the tag `management`")
    };
    let bindings = management.fetch_bindings(endpoint.as_str()).await.map_err(add_hint)?;
    // A binding with another key is not a subscription to a whole topic.
    let topic_bindings =
        bindings.into_iter().filter(|binding| matches!(&*binding.routing_key, "" | MATCH_ALL_KEY));
    usage.subscriptions = Some(topic_bindings.map(|binding| (binding.source, 0)).collect());
    check_policies(admin, counter, management, endpoint, usage).await.map_err(add_hint)
}

async fn has_scan_marker(admin: &AdminConnection, queue: &str) -> Result<bool, TransportError> {
    let Err(error) =
        declare_passive(&admin.open_channel().await?, &build_scan_marker_name(queue)).await?
    else {
        return Ok(true);
    };
    if has_code(&error, AMQPSoftError::RESOURCELOCKED) {
        return Ok(true);
    }
    match map_error(format!("find queue `{}`", build_scan_marker_name(queue)), &error) {
        error if error.kind() == ErrorKind::Missing => Ok(false),
        error => Err(error),
    }
}
