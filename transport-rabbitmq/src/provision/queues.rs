//! Creates and verifies the queues of an endpoint.

use futures_util::future::try_join_all;
use lapin::{Channel, options::QueueDeclareOptions, protocol::AMQPSoftError, types::FieldTable};
use surebus_core::transport::{EndpointSpec, ErrorKind, Provisioning, TransportError};

use crate::{
    client::{queue_stats::require_queue, to_short_string},
    config::QueueType,
    connection::AdminConnection,
    error::{has_code, map_error},
    names::{QueueArguments, build_queue_declarations},
};

/// The input queue is created last, so that the other queues exist once it accepts messages.
pub(crate) async fn provision_queues(
    admin: &AdminConnection,
    endpoint: &EndpointSpec,
    queue_type: QueueType,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let all = build_queue_declarations(endpoint, queue_type);
    let (input, auxiliary): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|(name, _)| name == endpoint.name.as_str());
    let stages = if mode == Provisioning::Create { [auxiliary, input] } else { [input, auxiliary] };
    for stage in stages {
        try_join_all(stage.into_iter().map(|(name, arguments)| {
            provision_queue(admin, name, arguments, endpoint.consumed, mode)
        }))
        .await?;
    }
    Ok(())
}

async fn provision_queue(
    admin: &AdminConnection,
    name: String,
    arguments: QueueArguments,
    is_consumed: bool,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let mut channel = admin.open_channel().await?;
    let is_verifying = mode == Provisioning::Verify;
    if is_verifying || !is_consumed {
        match require_queue(&channel, &name).await {
            Ok(_) if !is_consumed => return Ok(()),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::Missing && !is_verifying => {
                channel = admin.open_channel().await?
            }
            Err(error) => return Err(error),
        }
    }
    match declare_queue(&channel, &name, arguments).await? {
        Err(error) if !(is_verifying && has_code(&error, AMQPSoftError::ACCESSREFUSED)) => {
            Err(map_error(format!("declare queue `{name}`"), &error))
        }
        _ => Ok(()),
    }
}

/// Returns the spec and the queue type that the existing queue of `endpoint` was declared with,
/// so that it can be created again. A queue with other arguments gets the configured ones.
pub(crate) async fn detect_layout(
    admin: &AdminConnection,
    endpoint: &EndpointSpec,
) -> Result<(EndpointSpec, QueueType), TransportError> {
    let name = endpoint.name.as_str();
    let build_spec = |ordered| {
        let mut spec = endpoint.clone();
        (spec.ordered, spec.consumed) = (ordered, false);
        spec
    };
    for queue_type in [QueueType::Quorum, QueueType::Classic] {
        for spec in [false, true].map(build_spec) {
            let input = build_queue_declarations(&spec, queue_type)
                .into_iter()
                .find(|(queue, _)| queue == name);
            let arguments = input.map(|(_, arguments)| arguments).unwrap_or_default();
            match declare_queue(&admin.open_channel().await?, name, arguments).await? {
                Ok(()) => return Ok((spec, queue_type)),
                Err(error) if has_code(&error, AMQPSoftError::PRECONDITIONFAILED) => {}
                Err(error) => return Err(map_error(format!("declare queue `{name}`"), &error)),
            }
        }
    }
    Ok((build_spec(endpoint.ordered), admin.config().queue_type))
}

/// Declaring an existing queue changes nothing, and fails if its arguments differ.
pub(crate) async fn declare_queue(
    channel: &Channel,
    name: &str,
    arguments: QueueArguments,
) -> Result<lapin::Result<()>, TransportError> {
    let mut table = FieldTable::default();
    for (argument, value) in arguments {
        table.insert(argument.into(), value);
    }
    Ok(channel
        .queue_declare(to_short_string(name)?, QueueDeclareOptions::durable(), table)
        .await
        .map(drop))
}
