//! Creates, verifies and restores the topics of a topology.

mod creation;
pub(crate) mod fence;
pub(crate) mod ownership;
mod subscriptions;
mod validation;

use std::sync::Arc;

use surebus_core::transport::{EndpointSpec, Provisioning, Topology, TransportError};

use creation::create_topics;
use fence::{cancel_removal, describe_fence, is_fenced};
use ownership::{
    build_collision_error, check_attached_topic, check_published_topic,
    find_missing_endpoint_topics, is_external, is_fully_trimmable, update_trimmable_topics,
};
use subscriptions::start_subscriptions;
use validation::validate_settings;

use crate::{
    client::{
        admin_requests::require_admin_client,
        metadata::{describe_leaderless, fetch_partition_states},
        propagation::{find_missing_topics, require_topic, wait_until_created},
        topic_settings::fetch_settings,
    },
    config::is_topic_name,
    connection::Clients,
    error::build_missing_topic_error,
    names::{
        TopicKind, build_marker_name, build_subscriptions_name, list_declared_sources,
        list_endpoint_topics,
    },
};

pub(crate) async fn provision(
    clients: &Arc<Clients>,
    topology: &Topology,
    mode: Provisioning,
) -> Result<(), TransportError> {
    if mode == Provisioning::Create {
        require_admin_client(clients)?;
    }
    provision_published(clients, topology, mode).await?;
    for endpoint in &topology.endpoints {
        provision_endpoint(clients, endpoint, mode).await?;
        if endpoint.consumed {
            update_trimmable_topics(clients, &endpoint.name).await?;
        }
        // A consumer writes its initial checkpoints even in `Verify` mode, as it does its later
        // ones.
        if mode == Provisioning::Create || endpoint.consumed {
            start_subscriptions(clients, endpoint).await?;
        }
    }
    Ok(())
}

/// Verifies the topics, and starts no subscription.
pub(crate) async fn verify_topology(
    clients: &Arc<Clients>,
    topology: &Topology,
) -> Result<(), TransportError> {
    provision_published(clients, topology, Provisioning::Verify).await?;
    for endpoint in &topology.endpoints {
        provision_endpoint(clients, endpoint, Provisioning::Verify).await?;
    }
    Ok(())
}

/// Provisions `endpoint` again if one of its topics is missing, and reports a partition with no
/// leader. A receiver detects only the deletion of a topic that it reads, and waits for a leader
/// without an error.
pub(crate) async fn restore_subscriptions(
    clients: &Arc<Clients>,
    endpoint: &EndpointSpec,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let shared = list_declared_sources(endpoint).into_iter().map(|source| source.topic);
    let own_topics = [endpoint.name.to_string(), build_subscriptions_name(&endpoint.name)];
    let names: Vec<_> = own_topics.into_iter().chain(shared).collect();
    let is_complete = clients.run_blocking(move |clients| {
        let mut leaderless = None;
        for topic in &names {
            let Some(states) = fetch_partition_states(clients, topic)? else { return Ok(false) };
            leaderless = leaderless.or(describe_leaderless(topic, &states));
        }
        leaderless.map_or(Ok(true), |cause| Err(TransportError::unavailable(cause)))
    });
    if !is_complete.await? {
        return provision(clients, &Topology::from_endpoints(vec![endpoint.clone()]), mode).await;
    }
    if !is_fully_trimmable(clients, &endpoint.name) {
        update_trimmable_topics(clients, &endpoint.name).await?;
    }
    Ok(())
}

async fn provision_published(
    clients: &Arc<Clients>,
    topology: &Topology,
    mode: Provisioning,
) -> Result<(), TransportError> {
    for topic in &topology.topics {
        check_published_topic(clients, topic.as_str()).await?;
    }
    let published = topology.topics.iter().map(|topic| (topic.to_string(), TopicKind::Published));
    let missing_topics = find_missing_topics(clients, published.collect()).await?;
    create_missing_topics(clients, &missing_topics, clients.config.copy_size_limit(), mode).await?;
    // An endpoint of the same name may have been created at the same time.
    for (topic, _) in &missing_topics {
        check_published_topic(clients, topic).await?;
    }
    Ok(())
}

pub(crate) async fn provision_replies(
    clients: &Arc<Clients>,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let reply_topic = (clients.config.reply_topic.clone(), TopicKind::Replies);
    let missing_topics = find_missing_topics(clients, vec![reply_topic]).await?;
    create_missing_topics(clients, &missing_topics, clients.config.copy_size_limit(), mode).await
}

async fn provision_endpoint(
    clients: &Arc<Clients>,
    endpoint: &EndpointSpec,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let name = &endpoint.name;
    check_attached_topics(clients, endpoint).await?;
    let (mut missing_topics, copy_size_limit) = inspect_endpoint(clients, endpoint, mode).await?;
    if missing_topics.is_empty() || mode == Provisioning::Verify {
        return create_missing_topics(clients, &missing_topics, copy_size_limit, mode).await;
    }
    // Without the marker, the next start-up would treat the topics that this one creates as another
    // service's. So the marker is created first, and again with the rest in case a removal has
    // deleted it since the lookup.
    let marker = (build_marker_name(name), TopicKind::Delay);
    if missing_topics.contains(&marker) {
        create_topics(clients, std::slice::from_ref(&marker), copy_size_limit).await?;
    } else {
        missing_topics.push(marker);
    }
    create_missing_topics(clients, &missing_topics, copy_size_limit, mode).await?;

    // A published topic of the same name may have been created at the same time.
    missing_topics.retain(|(_, kind)| *kind == TopicKind::Endpoint);
    if fetch_settings(clients, &missing_topics).await?.iter().any(is_external) {
        return Err(build_collision_error(name, name.as_str()));
    }
    Ok(())
}

async fn check_attached_topics(
    clients: &Arc<Clients>,
    endpoint: &EndpointSpec,
) -> Result<(), TransportError> {
    let own_topics = list_endpoint_topics(&endpoint.name);
    for topic in endpoint.attached.clone() {
        if !is_topic_name(&topic) || own_topics.iter().any(|(name, _)| *name == topic) {
            return Err(TransportError::refused(format!(
                "endpoint `{}` cannot attach to {topic:?}; name a Kafka topic that is not its own",
                endpoint.name
            )));
        }
        check_attached_topic(clients, &topic).await?;
        clients.run_blocking(move |clients| require_topic(clients, &topic)).await?;
    }
    Ok(())
}

/// Validates the topics of `endpoint` that exist, and lifts their fence if `mode` allows changes.
/// Returns the topics that are missing, and the size limit that copies need.
async fn inspect_endpoint(
    clients: &Arc<Clients>,
    endpoint: &EndpointSpec,
    mode: Provisioning,
) -> Result<(Vec<(String, TopicKind)>, usize), TransportError> {
    let (name, mut copy_size_limit) = (&endpoint.name, clients.config.copy_size_limit());
    loop {
        let missing_topics = find_missing_endpoint_topics(clients, name).await?;
        if !endpoint.consumed && mode == Provisioning::Verify {
            return Ok((missing_topics, copy_size_limit));
        }
        let mut existing = list_endpoint_topics(name);
        existing.retain(|topic| !missing_topics.contains(topic));
        if endpoint.consumed {
            let shared = list_declared_sources(endpoint).into_iter();
            existing.extend(shared.map(|source| (source.topic, TopicKind::Published)));
        }
        let settings = fetch_settings(clients, &existing).await?;
        let fenced_topics: Vec<_> = existing
            .iter()
            .zip(&settings)
            .filter(|((_, kind), settings)| kind.holds_messages() && is_fenced(settings))
            .map(|(topic, _)| topic.clone())
            .collect();
        if fenced_topics.is_empty() {
            if endpoint.consumed {
                copy_size_limit =
                    copy_size_limit.max(validate_settings(clients, &existing, &settings)?);
            }
            return Ok((missing_topics, copy_size_limit));
        }
        if mode == Provisioning::Verify {
            return Err(TransportError::refused(describe_fence(name)));
        }
        cancel_removal(clients, name, fenced_topics).await?;
    }
}

async fn create_missing_topics(
    clients: &Arc<Clients>,
    topics: &[(String, TopicKind)],
    copy_size_limit: usize,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let Some((first, _)) = topics.first() else { return Ok(()) };
    if mode == Provisioning::Verify {
        return Err(build_missing_topic_error(first));
    }
    create_topics(clients, topics, copy_size_limit).await?;
    wait_until_created(clients, topics.iter().map(|(topic, _)| topic.clone()).collect()).await
}
