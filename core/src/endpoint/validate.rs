//! Start-up validation of an endpoint and its handlers, and the limits that are derived from their
//! policies.

use std::{collections::BTreeMap, time::Duration};

use humantime::format_duration;

use super::definition::{EndpointDefinition, ExternalSources};
use crate::{
    broker::require_endpoint_capabilities,
    capability::{Capabilities, Capability},
    error::Error,
    handler::{ErasedHandler, Policy},
    message::Name,
    policy::{MAX_DELAY, Ordered, Redelivery, Retry},
    transport::{EndpointSpec, QueueKind},
};

const MAX_CONCURRENCY: usize = 10_000;
const MAX_HANDLER_NAME_BYTES: usize = 100;
/// A default timeout is not shortened below this, which would cancel ordinary handlers.
const MIN_DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn validate_endpoint(
    spec: &EndpointSpec,
    endpoint: &EndpointDefinition,
    capabilities: &Capabilities,
) -> Result<(), Error> {
    let (name, subject) = (&spec.name, format!("endpoint `{}`", spec.name));
    require_endpoint_capabilities(spec, capabilities)?;
    if endpoint.unknown_messages.grace.is_some_and(|grace| grace.max_attempts > 0) {
        capabilities.require(Capability::DelayedDelivery, &subject)?;
    }
    validate_settings(endpoint)
        .and_then(|()| validate_sources(name, endpoint))
        .and_then(|()| validate_handler_names(endpoint))
        .and_then(|()| validate_message_types(endpoint))
        .map_err(|cause| Error::Config(format!("{subject} {cause}")))
}

fn validate_settings(endpoint: &EndpointDefinition) -> Result<(), String> {
    let EndpointDefinition {
        handlers, concurrency, kill_switch, unknown_messages, ordered, ..
    } = endpoint;
    if handlers.is_empty() {
        return Err("has no handler; add one, or declare it as a `Peer`".into());
    }
    if !(1..=MAX_CONCURRENCY).contains(concurrency) {
        return Err(format!(
            "has a concurrency of {concurrency}; `concurrency` must be from 1 to {MAX_CONCURRENCY}"
        ));
    }
    if let Some(kill_switch) = kill_switch {
        kill_switch.validate().map_err(|cause| format!("has an invalid kill switch: {cause}"))?;
    }
    unknown_messages.grace.map_or(Ok(()), |grace| validate_redelivery("grace", &grace, *ordered))
}

fn validate_sources(name: &Name, endpoint: &EndpointDefinition) -> Result<(), String> {
    let ExternalSources { topics, bindings, queues, .. } = &endpoint.external_sources;
    for (method, parameter, has_empty_name) in [
        ("attach", "topic", topics.contains("")),
        ("attach_queue", "queue", queues.contains("")),
        ("bind", "exchange", bindings.iter().any(|binding| binding.exchange.is_empty())),
    ] {
        if has_empty_name {
            return Err(format!(
                "passes an empty name as `{parameter}` to `{method}`; pass its name on the broker"
            ));
        }
    }
    let is_internal = |queue: &&String| {
        QueueKind::ALL.iter().any(|kind| kind.name(name).eq_ignore_ascii_case(queue))
    };
    if let Some(queue) = queues.iter().find(is_internal) {
        return Err(format!(
            "attaches {queue:?}, which would be a queue of its own; give the endpoint another name"
        ));
    }
    match queues.first().filter(|_| endpoint.ordered.is_some()) {
        Some(queue) => Err(format!(
            "is ordered, but the messages of the attached queue {queue:?} are forwarded in no order; \
             remove `ordered` or `attach_queue`"
        )),
        None => Ok(()),
    }
}

fn validate_handler_names(
    EndpointDefinition { handlers, unknown_messages, .. }: &EndpointDefinition,
) -> Result<(), String> {
    for (index, handler) in handlers.iter().enumerate() {
        for name in handler.names() {
            if handlers[..index].iter().any(|other| other.matches_name(name)) {
                return Err(format!(
                    "has two handlers called `{name}`, by a current or a former name; rename one"
                ));
            }
            if unknown_messages.retired.iter().any(|retired| retired == name) {
                return Err(format!(
                    "retires `{name}`, but that is a current or a former name of a handler; remove it \
                     from `retired`, or rename the handler"
                ));
            }
        }
    }
    Ok(())
}

fn validate_message_types(
    EndpointDefinition { handlers, unknown_messages, .. }: &EndpointDefinition,
) -> Result<(), String> {
    let mut current_names: BTreeMap<_, _> = handlers
        .iter()
        .map(|handler| &*handler.message_type.name)
        .map(|name| (name, name))
        .collect();
    for (index, handler) in handlers.iter().enumerate() {
        let name = &*handler.message_type.name;
        if handler.is_responder()
            && handlers[..index]
                .iter()
                .any(|other| other.is_responder() && other.message_type.name == name)
        {
            return Err(format!("has two responders for `{name}`; keep one"));
        }
        for former_name in &handler.message_type.former_names {
            let other = *current_names.entry(former_name).or_insert(name);
            if other != name {
                return Err(format!(
                    "maps the type name `{former_name}` to `{other}`, but `{former_name}` is a former name of \
                     `{name}`; use the name for one type only"
                ));
            }
        }
    }
    match unknown_messages.assumed_type.as_deref().filter(|name| !current_names.contains_key(name))
    {
        Some(assumed) => {
            Err(format!("assumes the type `{assumed}`, but has no handler for it; add one"))
        }
        None => Ok(()),
    }
}

/// Validates `handler`, and returns the maximum number of messages that it can usefully run
/// concurrently.
pub(super) fn validate_handler(
    endpoint: &Name,
    ordered: Option<Ordered>,
    handler: &ErasedHandler,
    capabilities: &Capabilities,
) -> Result<usize, Error> {
    let subject = format!("handler {:?} of endpoint `{endpoint}`", handler.name);
    if handler.policy.redelivery.max_attempts > 0 {
        capabilities
            .require(Capability::DelayedDelivery, &format!("the redelivery of {subject}"))?;
    }
    if handler.is_responder() {
        capabilities.require(Capability::Replies, &subject)?;
    }
    handler
        .names()
        .try_for_each(validate_handler_name)
        .and_then(|()| validate_policy(&handler.policy, ordered))
        .and_then(|()| compute_max_concurrency(&handler.policy, capabilities))
        .map_err(|cause| Error::Config(format!("{subject} {cause}")))
}

fn validate_handler_name(name: &str) -> Result<(), String> {
    let is_allowed = |character: char| character.is_alphanumeric() || "._-:".contains(character);
    if (1..=MAX_HANDLER_NAME_BYTES).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(format!(
        "needs a name of 1 to {MAX_HANDLER_NAME_BYTES} bytes of letters, digits, `.`, `_`, `-` or `:`, \
         got {name:?}"
    ))
}

fn validate_policy(policy: &Policy, ordered: Option<Ordered>) -> Result<(), String> {
    let attempts = policy.retry.max_attempts;
    if !(1..=Retry::MAX_ATTEMPTS).contains(&attempts) {
        return Err(format!(
            "has a retry of {attempts} attempts; `retry.max_attempts` includes the first attempt, and \
             must be from 1 to {}",
            Retry::MAX_ATTEMPTS
        ));
    }
    if policy.timeout.is_zero() {
        return Err("has a timeout of zero; `timeout` must be above zero".into());
    }
    if let Some(limit) = policy.concurrency_limit
        && !(1..=MAX_CONCURRENCY).contains(&limit)
    {
        return Err(format!(
            "has a concurrency limit of {limit}; `concurrency_limit` must be from 1 to {MAX_CONCURRENCY}"
        ));
    }
    if let Some(rate_limit) = policy.rate_limit {
        rate_limit.validate().map_err(|cause| format!("has an invalid rate limit: {cause}"))?;
    }
    if let Some(breaker) = policy.circuit_breaker {
        breaker.validate().map_err(|cause| format!("has an invalid circuit breaker: {cause}"))?;
    }
    validate_redelivery("redelivery", &policy.redelivery, ordered)
}

fn validate_redelivery(
    field: &str,
    redelivery: &Redelivery,
    ordered: Option<Ordered>,
) -> Result<(), String> {
    if redelivery.max_attempts == 0 {
        return Ok(());
    }
    if redelivery.max_delay() > MAX_DELAY {
        return Err(format!(
            "has a `{field}` delay of up to {}; set `{field}.cap` to at most 366 days",
            format_duration(redelivery.max_delay())
        ));
    }
    match ordered.filter(|ordered| *ordered != Ordered::AllowOvertaking) {
        Some(ordered) => Err(format!(
            "has a `{field}` policy, which lets later messages of a key overtake, but `ordered` is \
             `{ordered:?}`; remove `{field}`, or use `Ordered::AllowOvertaking`"
        )),
        None => Ok(()),
    }
}

/// The part of the broker's maximum hold duration that handlers may use. The last tenth is reserved for
/// waiting to start, and for settling.
fn compute_usable_hold_duration(max_hold_duration: Duration) -> Duration {
    max_hold_duration - max_hold_duration / 10
}

/// Shortens a timeout that the application did not set, so that all attempts fit the broker's limit.
pub(super) fn fit_default_timeout(
    endpoint: &Name,
    handler: &mut ErasedHandler,
    capabilities: &Capabilities,
) {
    let policy = &mut handler.policy;
    let Some(max_hold_duration) = capabilities.limits.longest_hold else { return };
    let attempts = policy.retry.max_attempts;
    if policy.has_explicit_timeout || !(1..=Retry::MAX_ATTEMPTS).contains(&attempts) {
        return;
    }
    let rate_limit_wait = policy.rate_limit.map_or(Duration::ZERO, |limit| {
        limit.period.saturating_mul(attempts.div_ceil(limit.attempts.max(1)))
    });
    let waits = policy.retry.total_wait().saturating_add(rate_limit_wait);
    let max_timeout =
        compute_usable_hold_duration(max_hold_duration).saturating_sub(waits) / attempts;
    if (MIN_DEFAULT_TIMEOUT..policy.timeout).contains(&max_timeout) {
        policy.timeout = Duration::from_secs(max_timeout.as_secs());
        let (handler, timeout) = (&handler.name, format_duration(policy.timeout));
        tracing::info!(%endpoint, handler, %timeout, "shortened the default timeout to fit the broker");
    }
}

/// Returns how many messages the handler's limits let it finish within the maximum hold duration. Any
/// more would only wait, and then be released.
fn compute_max_concurrency(policy: &Policy, capabilities: &Capabilities) -> Result<usize, String> {
    let max_concurrency = policy.concurrency_limit.unwrap_or(MAX_CONCURRENCY);
    let Some(max_hold_duration) = capabilities.limits.longest_hold else {
        return Ok(max_concurrency);
    };
    let (attempts, max_duration) = (policy.retry.max_attempts, policy.max_duration());
    let duration_formula = format!(
        "{attempts} attempts x {} of timeout + {} of waits = {}",
        format_duration(policy.timeout),
        format_duration(policy.retry.total_wait()),
        format_duration(max_duration),
    );
    let hold_limit = format!(
        "nine tenths of the {} that {} allows",
        format_duration(max_hold_duration),
        capabilities.transport
    );
    let Some(slack) = compute_usable_hold_duration(max_hold_duration).checked_sub(max_duration)
    else {
        return Err(format!(
            "can hold a message for {duration_formula}, which is over {hold_limit}; shorten its timeout, or move \
             the waits from retry to redelivery"
        ));
    };
    let Some(limit) = policy.rate_limit else { return Ok(max_concurrency) };
    match limit.min_attempts_within(slack) / u128::from(attempts) {
        0 => Err(format!(
            "can hold a message for {duration_formula}, and for {} x {} more under its rate limit, which is \
             over {hold_limit}; set the same rate over a shorter period, or shorten its timeout",
            attempts.div_ceil(limit.attempts),
            format_duration(limit.period),
        )),
        message_count => Ok(usize::try_from(message_count)
            .map_or(max_concurrency, |message_count| message_count.min(max_concurrency))),
    }
}
