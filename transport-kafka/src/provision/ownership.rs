//! Distinguishes an endpoint's topics from other topics with the same names.
//!
//! An endpoint exists if one of its delay topics does: no published topic can have such a name, and
//! provisioning creates the first of them, the marker, before any other. The topics that the endpoint
//! trims are also created with `retention.ms=-1` as an override, which a published topic is not.

use std::{sync::Arc, time::Duration};

use surebus_core::transport::{Name, QueueKind, TransportError};

use crate::{
    client::{
        metadata::{TopicState, fetch_topic_state},
        propagation::find_missing_topics,
        topic_settings::{TopicSettings, fetch_settings},
    },
    config::is_topic_name,
    connection::Clients,
    names::{TopicKind, build_marker_name, list_endpoint_topics},
};

/// How long a broker may lag behind another in learning of a topic.
const RECHECK_DELAY: Duration = Duration::from_millis(500);

pub(crate) fn has_endpoint_retention(settings: &TopicSettings) -> bool {
    settings.overrides.get("retention.ms").is_some_and(|value| value == "-1")
}

/// Whether `settings` show that a topic with an endpoint's name was not created for that endpoint.
pub(crate) fn is_external(settings: &TopicSettings) -> bool {
    !settings.is_empty() && !has_endpoint_retention(settings)
}

/// Whether `endpoint` exists, given its `missing_topics`.
pub(crate) fn has_marker(endpoint: &Name, missing_topics: &[(String, TopicKind)]) -> bool {
    list_endpoint_topics(endpoint)
        .iter()
        .any(|topic| topic.1 == TopicKind::Delay && !missing_topics.contains(topic))
}

/// The topics of `endpoint` that do not exist. Fails if another service's topic has one of their names.
pub(crate) async fn find_missing_endpoint_topics(
    clients: &Arc<Clients>,
    endpoint: &Name,
) -> Result<Vec<(String, TopicKind)>, TransportError> {
    let mut is_recheck = false;
    loop {
        let missing_topics = find_missing_topics(clients, list_endpoint_topics(endpoint)).await?;
        let existing = list_endpoint_topics(endpoint)
            .into_iter()
            .find(|topic| !missing_topics.contains(topic));
        match existing.filter(|_| !has_marker(endpoint, &missing_topics)) {
            None => return Ok(missing_topics),
            Some((topic, _)) if is_recheck => return Err(build_collision_error(endpoint, &topic)),
            // Another instance may have created or removed the endpoint between two lookups.
            Some(_) => tokio::time::sleep(RECHECK_DELAY).await,
        }
        is_recheck = true;
    }
}

pub(crate) fn build_collision_error(endpoint: &Name, topic: &str) -> TransportError {
    TransportError::refused(format!(
        "endpoint `{endpoint}` cannot use topic `{topic}`, which was not created for it and may be \
         another service's, because the endpoint deletes the records that it has handled; rename \
         the endpoint"
    ))
}

/// Who owns a topic that an application publishes to or reads in a group of its own.
pub(crate) enum Owner {
    NoEndpoint,
    Endpoint,
    /// This account may not describe the marker topic, which has this name.
    Unknown(String),
}

pub(crate) async fn find_owner(
    clients: &Arc<Clients>,
    topic: &str,
) -> Result<Owner, TransportError> {
    let marker = Name::new(topic).ok().map(|endpoint| build_marker_name(&endpoint));
    let Some(marker) = marker.filter(|marker| is_topic_name(marker)) else {
        return Ok(Owner::NoEndpoint);
    };
    let name = marker.clone();
    match clients.run_blocking(move |clients| fetch_topic_state(clients, &name)).await? {
        TopicState::Missing => Ok(Owner::NoEndpoint),
        TopicState::Unauthorized => Ok(Owner::Unknown(marker)),
        TopicState::Present(_) => {
            let settings =
                fetch_settings(clients, &[(topic.to_owned(), TopicKind::Endpoint)]).await?;
            Ok(if settings.iter().any(is_external) { Owner::NoEndpoint } else { Owner::Endpoint })
        }
    }
}

pub(crate) fn describe_shared_topic_collision(topic: &str, endpoint: &str) -> String {
    format!(
        "topic `{topic}` belongs to endpoint `{endpoint}`, which deletes its records, so it cannot \
         be published, subscribed or attached to; rename the topic or that endpoint"
    )
}

/// Fails if `topic` is an endpoint's input topic or its topic of fault reports.
pub(crate) async fn check_published_topic(
    clients: &Arc<Clients>,
    topic: &str,
) -> Result<(), TransportError> {
    let prefix = topic.rsplit_once('_').and_then(|(prefix, _)| Name::new(prefix).ok());
    let prefix = prefix.filter(|prefix| QueueKind::Fault.name(prefix) == topic);
    refuse_if_owned(clients, topic, prefix.as_ref().map_or(topic, Name::as_str)).await
}

/// Fails if `topic` is an endpoint's input topic.
pub(crate) async fn check_attached_topic(
    clients: &Arc<Clients>,
    topic: &str,
) -> Result<(), TransportError> {
    refuse_if_owned(clients, topic, topic).await
}

async fn refuse_if_owned(
    clients: &Arc<Clients>,
    topic: &str,
    endpoint: &str,
) -> Result<(), TransportError> {
    match find_owner(clients, endpoint).await? {
        Owner::Endpoint => {
            Err(TransportError::refused(describe_shared_topic_collision(topic, endpoint)))
        }
        Owner::NoEndpoint | Owner::Unknown(_) => Ok(()),
    }
}

fn list_trimmed_topics(endpoint: &Name) -> Vec<(String, TopicKind)> {
    list_endpoint_topics(endpoint).into_iter().filter(|(_, kind)| kind.is_trimmed()).collect()
}

pub(crate) fn is_fully_trimmable(clients: &Clients, endpoint: &Name) -> bool {
    let trimmable = clients.trimmable_topics.read();
    list_trimmed_topics(endpoint).iter().all(|(topic, _)| trimmable.contains(topic))
}

/// Records which topics of `endpoint`, whose marker exists, its consumer may trim.
pub(crate) async fn update_trimmable_topics(
    clients: &Arc<Clients>,
    endpoint: &Name,
) -> Result<(), TransportError> {
    let topics = list_trimmed_topics(endpoint);
    let settings = fetch_settings(clients, &topics).await?;
    let mut trimmable = clients.trimmable_topics.write();
    for ((topic, _), settings) in topics.into_iter().zip(settings) {
        if has_endpoint_retention(&settings) {
            trimmable.insert(topic);
        } else {
            trimmable.remove(&topic);
        }
    }
    Ok(())
}
