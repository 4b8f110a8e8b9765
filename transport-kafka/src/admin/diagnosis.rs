//! Finds the conditions of an endpoint's topics that block its messages or weaken a guarantee.

use std::{collections::BTreeMap, sync::Arc};

use surebus_core::transport::{EndpointUsage, Name, TransportError};

use crate::{
    client::{
        metadata::{
            PartitionState, TopicState, count_brokers, describe_leaderless, fetch_topic_state,
        },
        topic_settings::{TopicSettings, fetch_settings},
    },
    connection::Clients,
    names::{DEFAULT_REPLICATION_FACTOR, MIN_IN_SYNC_REPLICAS, TopicKind, list_endpoint_topics},
    provision::{
        fence::{describe_fence, is_fenced},
        ownership::{Owner, describe_shared_topic_collision, find_owner, is_external},
    },
};

/// The affected topics by condition, so that each condition is reported once.
#[derive(Default)]
struct Conditions(BTreeMap<String, Vec<String>>);

impl Conditions {
    fn add(&mut self, topic: &str, condition: impl Into<String>) {
        self.0.entry(condition.into()).or_default().push(format!("`{topic}`"));
    }

    fn into_texts(self) -> impl Iterator<Item = String> {
        self.0.into_iter().map(|(condition, topics)| format!("{}: {condition}", topics.join(", ")))
    }
}

/// Appends to the problems and warnings of `usage`. Its `subscriptions` must already be set.
pub(crate) async fn diagnose_topics(
    clients: &Arc<Clients>,
    endpoint: &Name,
    usage: &mut EndpointUsage,
) -> Result<(), TransportError> {
    let (mut problems, mut warnings) = (Conditions::default(), Conditions::default());
    let mut topics = list_endpoint_topics(endpoint);
    for topic in usage.subscriptions.iter().flat_map(BTreeMap::keys) {
        match find_owner(clients, topic).await? {
            Owner::NoEndpoint => {}
            Owner::Endpoint => usage.problems.push(describe_shared_topic_collision(topic, topic)),
            Owner::Unknown(marker) => warnings.add(
                topic,
                format!(
                    "cannot check that no endpoint has this name; grant Describe on topic `{marker}`"
                ),
            ),
        }
        topics.push((topic.clone(), TopicKind::Published));
    }
    let settings = fetch_settings(clients, &topics).await?;
    let names: Vec<_> = topics.iter().map(|(topic, _)| topic.clone()).collect();
    let fetch_cluster_state = move |clients: &Clients| {
        let states = names.iter().map(|topic| fetch_topic_state(clients, topic));
        Ok((states.collect::<Result<Vec<_>, _>>()?, count_brokers(clients)?))
    };
    let (states, broker_count) = clients.run_blocking(fetch_cluster_state).await?;

    usage.problems.extend(settings.iter().any(is_fenced).then(|| describe_fence(endpoint)));
    for (((topic, kind), settings), state) in topics.iter().zip(&settings).zip(states) {
        match state {
            TopicState::Missing if *kind == TopicKind::Published => warnings.add(
                topic,
                "the subscribed topic does not exist; provision the topology, or unsubscribe",
            ),
            TopicState::Missing => {
                problems.add(topic, "the topic does not exist; provision the topology");
            }
            TopicState::Unauthorized => {
                warnings.add(topic, "cannot check the replicas; grant Describe");
            }
            TopicState::Present(partitions) => {
                usage.problems.extend(describe_leaderless(topic, &partitions));
                if let Some(problem) = check_in_sync_replicas(&partitions, settings) {
                    problems.add(topic, problem);
                }
                if let Some(warning) = check_durability(&partitions, settings, broker_count) {
                    warnings.add(topic, warning);
                }
            }
        }
        if kind.is_trimmed() && is_external(settings) {
            warnings.add(
                topic,
                "finished records are not trimmed, because the topic lacks the override \
                 retention.ms=-1 that marks it as the endpoint's; rename the endpoint if another \
                 service uses the topic, and otherwise set that override",
            );
        }
    }
    usage.problems.extend(problems.into_texts());
    usage.warnings.extend(warnings.into_texts());
    Ok(())
}

fn check_in_sync_replicas(
    partitions: &[PartitionState],
    settings: &TopicSettings,
) -> Option<String> {
    let min_count = settings.min_in_sync_replicas()?;
    // A broker caps the setting at the number of replicas.
    let is_blocked = |partition: &&PartitionState| {
        partition.has_leader && partition.in_sync_count < min_count.min(partition.replica_count)
    };
    let in_sync_count = partitions.iter().find(is_blocked)?.in_sync_count;
    Some(format!(
        "writes fail, because a partition has {in_sync_count} replicas in sync and \
         min.insync.replicas={min_count}; start the brokers that are down"
    ))
}

fn check_durability(
    partitions: &[PartitionState],
    settings: &TopicSettings,
    broker_count: usize,
) -> Option<String> {
    let replica_count = partitions.iter().map(|partition| partition.replica_count).min()?;
    let default_count = DEFAULT_REPLICATION_FACTOR.unsigned_abs() as usize;
    let expected_count = default_count.min(broker_count);
    if replica_count < expected_count {
        return Some(format!(
            "replication factor {replica_count} in a cluster of {broker_count} brokers, so the \
             loss of one broker can lose or block messages; reassign the partitions to \
             {expected_count} replicas"
        ));
    }
    match settings.min_in_sync_replicas() {
        _ if replica_count < default_count => None,
        None => Some("cannot check min.insync.replicas; grant DescribeConfigs".into()),
        Some(min_count) if min_count < MIN_IN_SYNC_REPLICAS => Some(format!(
            "min.insync.replicas={min_count}, so a confirmed message may be on one broker only; \
             set it to {MIN_IN_SYNC_REPLICAS}"
        )),
        Some(_) => None,
    }
}
