//! Checks a topic before the first send to it.

use std::sync::Arc;

use rdkafka::producer::Producer as _;
use surebus_core::transport::{Name, QueueKind, TransportError};

use crate::{
    client::propagation::{confirm_partition_count, require_topic},
    connection::Clients,
    provision::ownership::check_published_topic,
};

/// Fails if `topic` is missing. librdkafka would instead queue the record until the topic is
/// created.
pub(super) async fn verify_topic_exists(
    clients: &Arc<Clients>,
    topic: &str,
    endpoint: Option<&Name>,
    is_publish: bool,
) -> Result<(), TransportError> {
    let mut guard = clients.topic_lookups.lock(topic).await;
    if is_known(clients, topic)? {
        return Ok(());
    }
    if !is_publish {
        return look_up_topic(clients, topic, endpoint).await;
    }
    // A published topic with no subscriber may be missing at every publish.
    let lookup = async {
        check_published_topic(clients, topic).await?;
        look_up_topic(clients, topic, None).await
    };
    guard.run_shared(lookup).await
}

/// Records `topic` as known if it exists, and belongs to `endpoint` if that is given.
async fn look_up_topic(
    clients: &Arc<Clients>,
    topic: &str,
    endpoint: Option<&Name>,
) -> Result<(), TransportError> {
    let (topic, endpoint) = (topic.to_owned(), endpoint.cloned());
    let thread_permit = clients.topic_lookups.acquire_thread_permit().await;
    clients
        .run_blocking(move |clients| {
            let _thread_permit = thread_permit;
            require_topic(clients, &topic)?;
            // A published topic is not an endpoint, and its retention would delete the message. If
            // the account may not describe the quarantine topic, the endpoint is assumed to exist.
            if let Some(endpoint) = endpoint {
                match confirm_partition_count(clients, &QueueKind::Quarantine.name(&endpoint)) {
                    Ok(None) => {
                        let cause = format!("topic `{topic}` does not belong to an endpoint");
                        return Err(TransportError::missing(cause));
                    }
                    Err(error) if !error.is_access_denied() => return Err(error),
                    Ok(Some(_)) | Err(_) => {}
                }
            }
            clients.producer()?.context().listener.known_topics.write().insert(topic);
            Ok(())
        })
        .await
}

fn is_known(clients: &Clients, topic: &str) -> Result<bool, TransportError> {
    Ok(clients.producer()?.context().listener.known_topics.read().contains(topic))
}
