//! Creates the missing queues, topics, subscriptions and rules, and validates the existing ones.

use futures_util::future::try_join_all;
use surebus_core::transport::{
    EndpointSpec, Name, Provisioning, QueueKind, Topology, TransportError,
};

use super::{
    fence::{FENCE_PROBLEM, clear_fence, is_fenced},
    validate::{
        build_missing_rule_error, check_status, fail_on_problem, find_kind_mismatch,
        find_queue_problem, find_subscription_problem, find_topic_problem,
    },
};
use crate::{
    client::management::{
        EntityDescription, EntityKind, EntitySpec, ManagementClient, MutableSettings,
    },
    config::Config,
    error::{Cause, ClientError},
    names::{self, ALL_QUEUES},
};

/// An entity that must exist.
struct Requirement<'a> {
    path: String,
    expected: EntitySpec,
    find_problem: ProblemFinder<'a>,
}

/// Returns why an existing entity cannot be used.
type ProblemFinder<'a> = Box<dyn Fn(&EntityDescription) -> Option<String> + Send + Sync + 'a>;

/// Validates the entities of `topology` that exist. Creates the missing ones, or in `Verify` mode fails.
pub(crate) async fn ensure_topology(
    management: &ManagementClient,
    config: &Config,
    topology: &Topology,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let mut requirements = Vec::new();
    for spec in &topology.endpoints {
        for queue_kind in ALL_QUEUES {
            let requires_session = spec.ordered && queue_kind == QueueKind::Input;
            requirements.push(Requirement {
                path: queue_kind.name(&spec.name),
                expected: EntitySpec::queue(config, queue_kind, requires_session),
                find_problem: Box::new(move |description| {
                    find_queue_problem(config, description, queue_kind, requires_session)
                        .filter(|_| spec.consumed)
                }),
            });
        }
    }
    for topic in &topology.topics {
        requirements.push(require_topic(config, topic.as_str()));
    }
    ensure_all(management, mode, &requirements).await?;

    // A subscription cannot be created before the queue that it forwards to.
    let subscribe = |spec| ensure_endpoint_subscriptions(management, config, spec, mode);
    try_join_all(topology.endpoints.iter().map(subscribe).collect::<Vec<_>>()).await.map(drop)
}

pub(crate) async fn ensure_endpoint_subscriptions(
    management: &ManagementClient,
    config: &Config,
    spec: &EndpointSpec,
    mode: Provisioning,
) -> Result<(), TransportError> {
    for topic in &spec.attached {
        check_attached_topic(management, topic).await?;
    }
    let paths = names::list_subscriptions(spec).map(|(_, path)| path).collect();
    ensure_subscriptions(management, config, &spec.name, paths, mode).await
}

/// Recreates whatever is missing of the subscription of `spec` to `topic`: the topic unless it is
/// attached, the subscription, its forwarding and its rule. If nothing is, this makes two calls.
pub(crate) async fn restore_subscription(
    management: &ManagementClient,
    config: &Config,
    spec: &EndpointSpec,
    topic: &str,
) -> Result<(), TransportError> {
    let (path, mode) = (names::build_subscription_path(topic, &spec.name), Provisioning::Create);
    let map_error = |error: ClientError| {
        error.to_transport_error(format_args!("restore the subscription `{path}`"))
    };
    let Some(subscription) = management.get(&path).await.map_err(map_error)? else {
        if spec.attached.contains(topic) {
            check_attached_topic(management, topic).await?;
        } else {
            ensure_all(management, mode, &[require_topic(config, topic)]).await?;
        }
        ensure_subscriptions(management, config, &spec.name, vec![path.clone()], mode).await?;
        tracing::warn!(subscription = path, "recreated a deleted subscription");
        return Ok(());
    };
    if is_fenced(&subscription) {
        return ensure_topology(
            management,
            config,
            &Topology::from_endpoints(vec![spec.clone()]),
            mode,
        )
        .await;
    }
    if subscription.settings().forward_to.is_some() {
        fail_on_problem(&path, find_subscription_problem(&subscription, &spec.name))?;
    } else {
        let target = config.entity_uri(spec.name.as_str());
        let settings = MutableSettings { forward_to: Some(&target), ..subscription.settings() };
        management.update(&path, &subscription, settings).await.map_err(map_error)?;
        tracing::warn!(subscription = path, "restored the `ForwardTo` of a subscription");
    }
    ensure_rule(management, &path, mode).await?;
    check_status(&path, &subscription)
}

fn require_topic(config: &Config, name: &str) -> Requirement<'static> {
    Requirement {
        path: name.to_owned(),
        expected: EntitySpec::topic(config),
        find_problem: Box::new(find_topic_problem),
    }
}

async fn check_attached_topic(
    management: &ManagementClient,
    topic: &str,
) -> Result<(), TransportError> {
    let map_error = |error: ClientError| {
        error.to_transport_error(format_args!("attach to the topic `{topic}`"))
    };
    let description = management.get(topic).await.map_err(map_error)?;
    let description = description.ok_or_else(|| {
        map_error(ClientError::new(Cause::EntityNotFound, "there is no such topic"))
    })?;
    fail_on_problem(topic, find_kind_mismatch(&description, EntityKind::Topic))
}

async fn ensure_subscriptions(
    management: &ManagementClient,
    config: &Config,
    endpoint: &Name,
    paths: Vec<String>,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let mut requirements = Vec::new();
    for path in paths {
        requirements.push(Requirement {
            path,
            expected: EntitySpec::subscription(config, endpoint),
            find_problem: Box::new(move |description| {
                find_subscription_problem(description, endpoint)
            }),
        });
    }
    let mut rule_checks = Vec::new();
    for (path, _) in ensure_all(management, mode, &requirements).await? {
        rule_checks.push(ensure_rule(management, path, mode));
    }
    try_join_all(rule_checks).await.map(drop)
}

/// Adds the default rule to a subscription that has none. An operator's own rules stay as they are.
async fn ensure_rule(
    management: &ManagementClient,
    subscription: &str,
    mode: Provisioning,
) -> Result<(), TransportError> {
    let map_error = |error: ClientError| {
        error.to_transport_error(format_args!("check the rules of `{subscription}`"))
    };
    if management.get(&format!("{subscription}/Rules")).await.map_err(map_error)?.is_some() {
        return Ok(());
    }
    if mode == Provisioning::Verify {
        return Err(build_missing_rule_error(subscription));
    }
    let path = format!("{subscription}/Rules/$Default");
    management.ensure(&path, &EntitySpec::default_rule()).await.map_err(map_error)?;
    tracing::warn!(subscription, "recreated the deleted rule of a subscription");
    Ok(())
}

/// Returns the descriptions that the service has sent, each with its path.
async fn ensure_all<'a>(
    management: &ManagementClient,
    mode: Provisioning,
    requirements: &'a [Requirement<'_>],
) -> Result<Vec<(&'a str, EntityDescription)>, TransportError> {
    let mut may_clear_fences = mode == Provisioning::Create;
    loop {
        let mut requests = Vec::new();
        for Requirement { path, expected, .. } in requirements {
            requests.push(ensure_entity(management, mode, path, expected));
        }
        let (descriptions, mut entities) = (try_join_all(requests).await?, Vec::new());
        for (Requirement { path, expected, find_problem }, description) in
            requirements.iter().zip(descriptions)
        {
            let Some(description) = description else { continue };
            let problem = if is_fenced(&description) {
                (!may_clear_fences).then(|| FENCE_PROBLEM.to_owned())
            } else {
                find_kind_mismatch(&description, expected.kind)
                    .or_else(|| find_problem(&description))
            };
            fail_on_problem(path, problem)?;
            entities.push((path.as_str(), description));
        }
        if !entities.iter().any(|(_, description)| is_fenced(description)) {
            return Ok(entities);
        }
        for (path, description) in &entities {
            let cleared = clear_fence(management, path, description).await;
            cleared.map_err(|error| error.to_transport_error(format_args!("reopen `{path}`")))?;
        }
        // A removal that has ended meanwhile may have deleted any of them.
        may_clear_fences = false;
    }
}

async fn ensure_entity(
    management: &ManagementClient,
    mode: Provisioning,
    path: &str,
    spec: &EntitySpec,
) -> Result<Option<EntityDescription>, TransportError> {
    let kind = spec.kind.as_str();
    let (verb, description) = match mode {
        Provisioning::Create => ("provision", management.ensure(path, spec).await),
        Provisioning::Verify => {
            let missing =
                || ClientError::new(Cause::EntityNotFound, format_args!("there is no such {kind}"));
            (
                "find",
                management
                    .get(path)
                    .await
                    .and_then(|description| description.ok_or_else(missing).map(Some)),
            )
        }
    };
    description.map_err(|error| {
        let transport_error = error.to_transport_error(format_args!("{verb} the {kind} `{path}`"));
        match error.cause {
            Cause::Unauthorized => TransportError::refused(format!(
                "{transport_error}; without the Manage right, start the bus with `verify_only`"
            )),
            _ => transport_error,
        }
    })
}
