//! Handles brokers that learn of a created or deleted topic at different times.
//!
//! The controller responds before the brokers are updated, and a metadata request can go to any
//! broker.

use std::{sync::Arc, time::Duration};

use rdkafka::producer::Producer as _;
use surebus_core::transport::TransportError;

use super::{
    metadata::fetch_partition_count, offsets::fetch_offset_range,
    topic_settings::fetch_broker_views,
};
use crate::{
    connection::{Clients, REQUEST_TIMEOUT},
    error::build_missing_topic_error,
    names::TopicKind,
};

/// How long a busy broker may take to list a new topic. The bus allows 30 s for each endpoint.
const CREATION_TIMEOUT: Duration = Duration::from_secs(25);

/// The partition count of each of `topics`, or `None` if no broker knows that topic. Blocks.
fn confirm_partition_counts(
    clients: &Clients,
    topics: &[&str],
) -> Result<Vec<Option<i32>>, TransportError> {
    clients.retry_while_connected(REQUEST_TIMEOUT, |elapsed| {
        let counts = topics.iter().map(|topic| fetch_partition_count(clients, topic));
        let counts = counts.collect::<Result<Vec<_>, _>>()?;
        let missing = topics.iter().zip(&counts).filter(|(_, count)| count.is_none());
        let missing_topics: Vec<_> = missing.map(|(topic, _)| *topic).collect();
        confirm_absence(clients, &missing_topics, elapsed)?;
        Ok(counts)
    })
}

/// The partition count of `topic`, or `None` if no broker knows it. Blocks.
pub(crate) fn confirm_partition_count(
    clients: &Clients,
    topic: &str,
) -> Result<Option<i32>, TransportError> {
    Ok(confirm_partition_counts(clients, &[topic])?.pop().flatten())
}

/// Like [`confirm_partition_count`], for a topic that must exist.
pub(crate) fn require_topic(clients: &Clients, topic: &str) -> Result<i32, TransportError> {
    confirm_partition_count(clients, topic)?.ok_or_else(|| build_missing_topic_error(topic))
}

/// Returns the elements of `topics` that no broker knows.
pub(crate) async fn find_missing_topics(
    clients: &Arc<Clients>,
    topics: Vec<(String, TopicKind)>,
) -> Result<Vec<(String, TopicKind)>, TransportError> {
    let find_missing = move |clients: &Clients| {
        let names: Vec<_> = topics.iter().map(|(name, _)| name.as_str()).collect();
        let counts = confirm_partition_counts(clients, &names)?;
        let missing = topics.into_iter().zip(counts).filter(|(_, count)| count.is_none());
        Ok(missing.map(|(topic, _)| topic).collect())
    };
    clients.run_blocking(find_missing).await
}

/// Waits until each partition of `topics` accepts records, and the live brokers know the topics.
pub(crate) async fn wait_until_created(
    clients: &Arc<Clients>,
    topics: Vec<String>,
) -> Result<(), TransportError> {
    clients
        .run_blocking(move |clients| {
            for topic in &topics {
                let partition_count = clients.retry_while_connected(CREATION_TIMEOUT, |_| {
                    fetch_partition_count(clients, topic)?
                        .ok_or_else(|| build_propagation_error(topic))
                })?;
                // A broker lists a partition before it accepts its records.
                for index in 0..partition_count {
                    fetch_offset_range(clients.producer()?.client(), topic, index)?;
                }
            }
            wait_for_agreement(clients, &topics);
            Ok(())
        })
        .await
}

/// Waits until the live brokers no longer know `topics`. The controller has confirmed the deletion,
/// so a timeout is ignored: an instance that is starting or running may have created the topics
/// again.
pub(crate) async fn wait_until_deleted(clients: &Arc<Clients>, topics: Vec<String>) {
    let wait = clients.run_blocking(move |clients| {
        for topic in &topics {
            clients.retry_while_connected(REQUEST_TIMEOUT, |_| {
                fetch_partition_count(clients, topic)?
                    .map_or(Ok(()), |_| Err(build_propagation_error(topic)))
            })?;
        }
        wait_for_agreement(clients, &topics);
        Ok(())
    });
    let _ = wait.await;
}

/// Fails as an outage if a broker knows one of `topics`, or if no majority of the brokers responds.
fn confirm_absence(
    clients: &Clients,
    topics: &[&str],
    elapsed: Duration,
) -> Result<(), TransportError> {
    let views = fetch_broker_views(clients, topics, elapsed)?;
    let is_known = |index: &usize| views.iter().flatten().any(|view| !view[*index].is_empty());
    if let Some(index) = (0..topics.len()).find(is_known) {
        return Err(build_propagation_error(topics[index]));
    }
    let broker_count = views.len();
    let mut errors: Vec<_> = views.into_iter().filter_map(Result::err).collect();
    let has_majority = 2 * errors.len() < broker_count;
    errors.pop().filter(|_| !has_majority).map_or(Ok(()), Err)
}

fn build_propagation_error(topic: &str) -> TransportError {
    TransportError::unavailable(format!(
        "the creation or deletion of topic `{topic}` has not reached every broker yet"
    ))
}

/// Waits until all brokers agree on which of `topics` exist. A timeout is ignored, because the
/// metadata still lists a broker that has just died.
fn wait_for_agreement(clients: &Clients, topics: &[String]) {
    let names: Vec<_> = topics.iter().map(String::as_str).collect();
    let result = clients.retry_while_connected(REQUEST_TIMEOUT, |elapsed| {
        let views = fetch_broker_views(clients, &names, elapsed)?
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        let is_disputed = |index: &usize| {
            views.windows(2).any(|pair| pair[0][*index].is_empty() != pair[1][*index].is_empty())
        };
        let disputed_index = (0..names.len()).find(is_disputed);
        disputed_index.map_or(Ok(()), |index| Err(build_propagation_error(names[index])))
    });
    if let Err(error) = result {
        tracing::debug!(?topics, %error, "not every broker has confirmed the change of topics");
    }
}
