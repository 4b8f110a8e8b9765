//! The names and arguments of queues, and the keys of bindings. A queue's arguments cannot change
//! once it is declared, so they are frozen.

use std::time::Duration;

use lapin::types::AMQPValue;
use surebus_core::transport::{
    Capabilities, EndpointSpec, FAULT_BOUNDS, Name, QueueKind, REPLY_SUFFIX, build_delay_queue_name,
};

use crate::config::QueueType;

/// The fallback for the crash guard: the broker parks a message that crashes the process before the
/// bus can inspect it.
const DELIVERY_LIMIT: i64 = 20;

/// Effectively no limit, for queues that are scanned, since a scan counts as a delivery. With `-1`,
/// the real "no limit", the broker would move requeued messages to the back of the queue.
const UNLIMITED_DELIVERIES: i64 = i32::MAX as i64;

/// The time after which the broker deletes the fence of a killed process. It exceeds a removal's
/// deadline.
const FENCE_EXPIRY_MILLIS: i64 = 60_000;

/// The binding key that matches every message of a fanout, topic or headers exchange.
pub(crate) const MATCH_ALL_KEY: &str = "#";

/// The prefix of the addresses that RabbitMQ assigns to clients that use direct reply-to.
const DIRECT_REPLY_TO_PREFIX: &str = "amq.rabbitmq.reply-to.";

pub(crate) type QueueArguments = Vec<(&'static str, AMQPValue)>;

/// Returns the name and the arguments of every queue of `spec`.
pub(crate) fn build_queue_declarations(
    spec: &EndpointSpec,
    queue_type: QueueType,
) -> Vec<(String, QueueArguments)> {
    let endpoint = &spec.name;
    let text = |text: &str| AMQPValue::LongString(text.into());
    let number = AMQPValue::LongLongInt;
    let millis = |duration: Duration| number(duration.as_millis().try_into().unwrap_or(i64::MAX));
    let dead_letter = |target: QueueKind| {
        vec![
            ("x-dead-letter-exchange", text("")),
            ("x-dead-letter-routing-key", text(&target.name(endpoint))),
        ]
    };
    let quorum =
        |limit| vec![("x-queue-type", text("quorum")), ("x-delivery-limit", number(limit))];
    // Without both of these, the broker may lose a message that it dead-letters.
    let at_least_once = vec![
        ("x-dead-letter-strategy", text("at-least-once")),
        ("x-overflow", text("reject-publish")),
    ];
    let dead_lettering_quorum =
        |target| [quorum(DELIVERY_LIMIT), dead_letter(target), at_least_once.clone()].concat();

    let endpoint_queues = QueueKind::ALL.map(|kind| {
        let mut arguments = match (kind, queue_type) {
            (QueueKind::Input, QueueType::Classic) => {
                [vec![("x-queue-type", text("classic"))], dead_letter(QueueKind::Error)].concat()
            }
            (QueueKind::Input, _) if spec.ordered => {
                [quorum(UNLIMITED_DELIVERIES), dead_letter(QueueKind::Error), at_least_once.clone()]
                    .concat()
            }
            (QueueKind::Input | QueueKind::Quarantine, _) => {
                dead_lettering_quorum(QueueKind::Error)
            }
            (QueueKind::Error | QueueKind::Skipped, _) => quorum(UNLIMITED_DELIVERIES),
            (QueueKind::Fault, _) => {
                let bounds = vec![
                    ("x-max-length", number(FAULT_BOUNDS.messages.into())),
                    ("x-max-length-bytes", number(FAULT_BOUNDS.bytes.into())),
                    ("x-message-ttl", millis(FAULT_BOUNDS.age)),
                ];
                [quorum(UNLIMITED_DELIVERIES), bounds].concat()
            }
        };
        if kind == QueueKind::Input && spec.ordered {
            arguments.push(("x-single-active-consumer", AMQPValue::Boolean(true)));
        }
        (kind.name(endpoint), arguments)
    });
    let delay_queues = Capabilities::DELAY_TIERS.map(|tier| {
        (
            build_delay_queue_name(endpoint, tier),
            [dead_lettering_quorum(QueueKind::Input), vec![("x-message-ttl", millis(tier))]]
                .concat(),
        )
    });
    endpoint_queues.into_iter().chain(delay_queues).collect()
}

/// The name of the fence queue. No endpoint's name contains `:`.
pub(crate) fn build_fence_name(endpoint: &Name) -> String {
    format!("{endpoint}_removal:fence")
}

/// The arguments of the fence queue, which rejects every publish because its maximum length is 0.
pub(crate) fn build_fence_arguments() -> QueueArguments {
    vec![
        ("x-queue-type", AMQPValue::LongString("quorum".into())),
        ("x-overflow", AMQPValue::LongString("reject-publish".into())),
        ("x-max-length", AMQPValue::LongLongInt(0)),
        ("x-expires", AMQPValue::LongLongInt(FENCE_EXPIRY_MILLIS)),
    ]
}

/// The name of the exclusive queue that exists during a scan of `queue`. Counts omit the messages
/// that a scan holds, so this shows that they may be too low.
pub(crate) fn build_scan_marker_name(queue: &str) -> String {
    format!("{queue}_pass")
}

pub(crate) fn is_reply_address(address: &str) -> bool {
    address.ends_with(REPLY_SUFFIX) || address.starts_with(DIRECT_REPLY_TO_PREFIX)
}

/// One binding of an endpoint's queue.
pub(crate) struct Subscription<'a> {
    pub(crate) exchange: &'a str,
    pub(crate) key: &'a str,
    /// Whether the exchange is a topic of the bus, and not an external exchange.
    pub(crate) is_topic: bool,
}

pub(crate) fn list_subscriptions(endpoint: &EndpointSpec) -> Vec<Subscription<'_>> {
    let topics = endpoint.topics.iter().map(|topic| (topic.as_str(), "", true));
    let attached =
        endpoint.attached.iter().map(|exchange| (exchange.as_str(), MATCH_ALL_KEY, false));
    let keyed = endpoint.bindings.iter().map(|routing| (&*routing.exchange, &*routing.key, false));
    let all = topics.chain(attached).chain(keyed);
    all.map(|(exchange, key, is_topic)| Subscription { exchange, key, is_topic }).collect()
}
