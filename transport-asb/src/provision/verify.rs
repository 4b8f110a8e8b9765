//! Verifies a topology over AMQP, which needs no Manage right.

use std::sync::Arc;

use fe2o3_amqp::{Receiver, Sender};
use futures_util::future::try_join_all;
use surebus_core::transport::{EndpointSpec, QueueKind, Topology, TransportError};

use crate::{
    client::Connection,
    error::{Cause, ClientError},
    names::{self, ALL_QUEUES, DEAD_LETTER_SUFFIX},
};

/// Attaches and closes each link that the bus will need.
pub(crate) async fn verify_links(
    connection: &Arc<Connection>,
    topology: &Topology,
) -> Result<(), TransportError> {
    let mut links = Vec::new();
    for spec @ EndpointSpec { name, topics, consumed, .. } in &topology.endpoints {
        // A subscription that forwards accepts no receiver, but its dead-letter queue does.
        let right = if *consumed { Right::Listen } else { Right::ListenIfGranted };
        links.extend(
            names::list_subscriptions(spec).map(|(_, path)| (path + DEAD_LETTER_SUFFIX, right)),
        );
        if *consumed {
            links.extend(ALL_QUEUES.map(|queue_kind| (queue_kind.name(name), Right::Send)));
            let input_right = if spec.ordered { Right::ListenToSessions } else { Right::Listen };
            links.extend([
                (name.to_string(), input_right),
                (QueueKind::Quarantine.name(name), Right::Listen),
            ]);
        } else if topics.is_empty() {
            links.push((name.to_string(), Right::Send));
        } else {
            links.push((name.to_string(), Right::SendIfGranted));
        }
    }
    let is_consumed =
        |topic| topology.endpoints.iter().any(|spec| spec.consumed && spec.topics.contains(topic));
    let published = topology.topics.iter().filter(|topic| !is_consumed(*topic));
    links.extend(published.map(|topic| (topic.to_string(), Right::Send)));
    let attached: Vec<_> =
        links.iter().map(|(path, right)| verify_link(connection, path, *right)).collect();
    try_join_all(attached).await.map(drop)
}

/// The right that a link needs. A producer may have no rights on its peer's queue and
/// subscriptions, so those are optional.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Right {
    Send,
    Listen,
    ListenToSessions,
    SendIfGranted,
    ListenIfGranted,
}

async fn verify_link(
    connection: &Connection,
    path: &str,
    right: Right,
) -> Result<(), TransportError> {
    let attached = async {
        match right {
            Right::Send | Right::SendIfGranted => {
                connection.open_sender(path).await?.close(Sender::close).await
            }
            Right::ListenToSessions => connection.check_sessions(path).await?,
            _ => connection.open_receiver(path).await?.close(Receiver::close).await,
        }
        Ok::<_, ClientError>(())
    };
    let is_optional = matches!(right, Right::SendIfGranted | Right::ListenIfGranted);
    let entity = path.trim_end_matches(DEAD_LETTER_SUFFIX);
    match attached.await {
        Err(error)
            if is_optional
                && matches!(error.cause, Cause::Unauthorized | Cause::Unauthenticated) =>
        {
            tracing::warn!(
                entity,
                "entity not verified: the credential lacks the right to attach a link to it"
            );
            Ok(())
        }
        attached => {
            attached.map_err(|error| error.to_transport_error(format_args!("verify `{entity}`")))
        }
    }
}
