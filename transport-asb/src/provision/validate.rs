//! Finds the settings of an existing entity that would lose or block messages.

use surebus_core::transport::{Name, QueueKind, TransportError};

use crate::{
    client::management::{EntityDescription, EntityKind},
    config::Config,
};

/// The minimum `MaxDeliveryCount` of an ordered endpoint, which is the maximum that the portal offers.
const MIN_ORDERED_DELIVERY_COUNT: u32 = 2000;

const FORWARDS_DEAD_LETTERS_PROBLEM: &str =
    "forwards its dead letters; turn `ForwardDeadLetteredMessagesTo` off";
const AUTO_DELETE_PROBLEM: &str =
    "is deleted with its contents when idle; turn `AutoDeleteOnIdle` off";
const EXPRESS_PROBLEM: &str =
    "confirms messages before it has stored them; turn `EnableExpress` off";

/// Fails if the `Status` of `entity` keeps messages from moving.
pub(crate) fn check_status(path: &str, entity: &EntityDescription) -> Result<(), TransportError> {
    match entity.settings().status {
        "Active" => Ok(()),
        status => Err(TransportError::refused(format!(
            "the {} `{path}` has the `Status` `{status}`, which blocks its messages; set it to `Active`",
            entity.kind.as_str()
        ))),
    }
}

pub(crate) fn build_missing_rule_error(subscription: &str) -> TransportError {
    TransportError::missing(format!(
        "the subscription `{subscription}` has no rule, so it receives no message; provision the topology"
    ))
}

pub(super) fn fail_on_problem(path: &str, problem: Option<String>) -> Result<(), TransportError> {
    problem.map_or(Ok(()), |problem| {
        Err(TransportError::refused(format!("`{path}` exists, but {problem}")))
    })
}

/// Queues and topics share one set of names, which are case-insensitive.
pub(crate) fn find_kind_mismatch(
    description: &EntityDescription,
    expected: EntityKind,
) -> Option<String> {
    let (actual, expected) = (description.kind.as_str(), expected.as_str());
    (actual != expected).then(|| format!("is a {actual} and not a {expected}; use another name"))
}

pub(super) fn find_subscription_problem(
    subscription: &EntityDescription,
    endpoint: &Name,
) -> Option<String> {
    if subscription.text("ForwardDeadLetteredMessagesTo").is_some() {
        return Some(FORWARDS_DEAD_LETTERS_PROBLEM.into());
    }
    (!subscription.forwards_to(endpoint)).then(|| {
        format!("does not forward to the queue `{endpoint}`; set its `ForwardTo` to that queue")
    })
}

pub(super) fn find_topic_problem(topic: &EntityDescription) -> Option<String> {
    let idle = topic.is_finite("AutoDeleteOnIdle").then_some(AUTO_DELETE_PROBLEM);
    idle.or(topic.is_true("EnableExpress").then_some(EXPRESS_PROBLEM)).map(str::to_owned)
}

/// Returns why an existing queue would lose messages, or prevent the bus from receiving them.
pub(super) fn find_queue_problem(
    config: &Config,
    queue: &EntityDescription,
    queue_kind: QueueKind,
    requires_session: bool,
) -> Option<String> {
    let max_delivery_count =
        queue.text("MaxDeliveryCount").and_then(|count| count.parse::<u32>().ok());
    let has_low_delivery_limit = !config.is_emulator
        && max_delivery_count.is_some_and(|count| count < MIN_ORDERED_DELIVERY_COUNT);
    let must_keep_messages = queue_kind != QueueKind::Fault;
    let drops_expired = queue.is_finite("DefaultMessageTimeToLive")
        && !queue.is_true("DeadLetteringOnMessageExpiration");
    let problems = [
        (
            !requires_session && queue.is_true("RequiresSession"),
            "requires sessions; make its endpoint ordered, or use a queue that does not",
        ),
        (
            requires_session && !queue.is_true("RequiresSession"),
            "has no sessions, which an ordered endpoint needs; use another name, or drain and delete it",
        ),
        (
            requires_session && has_low_delivery_limit,
            "would dead-letter a message out of order, by its delivery count; raise `MaxDeliveryCount` to 2000 or more",
        ),
        (queue.text("ForwardTo").is_some(), "forwards its messages; turn `ForwardTo` off"),
        (queue.text("ForwardDeadLetteredMessagesTo").is_some(), FORWARDS_DEAD_LETTERS_PROBLEM),
        (
            must_keep_messages && drops_expired,
            "drops the messages that expire; turn `DeadLetteringOnMessageExpiration` on",
        ),
        (must_keep_messages && queue.is_finite("AutoDeleteOnIdle"), AUTO_DELETE_PROBLEM),
        (queue.is_true("EnableExpress"), EXPRESS_PROBLEM),
        (
            queue.is_true("EnablePartitioning"),
            "is partitioned, so browsing it would miss messages; use one that is not",
        ),
    ];
    problems.into_iter().find(|(applies, _)| *applies).map(|(_, problem)| problem.to_owned())
}
