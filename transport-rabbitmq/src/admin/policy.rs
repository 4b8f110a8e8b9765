//! Finds the policies that lose or block an endpoint's messages.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::try_join_all;
use serde_json::Value;
use surebus_core::transport::{
    Capabilities, EndpointUsage, Name, QueueKind, build_delay_queue_name,
};

use super::count::QueueCounter;
use crate::{
    client::management::{Management, QueueSettings},
    connection::AdminConnection,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum QueueRole {
    /// The input queue or `_suspect`. Both dead-letter to `_error`.
    Consumed,
    Delay,
    /// `_error` or `_skipped`. Neither dead-letters.
    Parked,
}

/// A policy value, and its effect on the queues that have it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Violation {
    key: &'static str,
    value: String,
    effect: &'static str,
    can_lose_messages: bool,
}

/// Adds the problems and warnings that policies cause on the queues of `endpoint` to `usage`.
pub(crate) async fn check_policies(
    admin: &AdminConnection,
    counter: &QueueCounter,
    management: &Management,
    endpoint: &Name,
    usage: &mut EndpointUsage,
) -> Result<(), String> {
    let endpoint_queues = [
        (QueueKind::Input, QueueRole::Consumed),
        (QueueKind::Quarantine, QueueRole::Consumed),
        (QueueKind::Error, QueueRole::Parked),
        (QueueKind::Skipped, QueueRole::Parked),
    ];
    let endpoint_queues = endpoint_queues.map(|(kind, role)| (kind.name(endpoint), role));
    let delay_queues = Capabilities::DELAY_TIERS
        .map(|tier| (build_delay_queue_name(endpoint, tier), QueueRole::Delay));
    let queues = [&endpoint_queues[..], &delay_queues].concat();
    let requests = queues.iter().map(|(queue, _)| management.fetch_queue_settings(queue));
    let all_settings = try_join_all(requests.collect::<Vec<_>>()).await?;

    let mut queues_by_violation = BTreeMap::<Violation, Vec<String>>::new();
    for ((queue, role), settings) in queues.iter().zip(&all_settings) {
        for violation in find_violations(*role, settings, admin.config().consumer_timeout) {
            queues_by_violation.entry(violation).or_default().push(format!("`{queue}`"));
        }
        usage.problems.extend(check_length(counter, management, queue, settings).await?);
    }
    for (Violation { key, value, effect, can_lose_messages }, queues) in queues_by_violation {
        let findings = if can_lose_messages { &mut usage.problems } else { &mut usage.warnings };
        findings.push(format!(
            "a policy sets `{key}={value}` on {}, so {effect}; remove that key, or exclude these \
             queues from the policy's pattern",
            queues.join(", ")
        ));
    }
    Ok(())
}

/// Describes `queue` if it rejects publishes because it is at a length limit.
async fn check_length(
    counter: &QueueCounter,
    management: &Management,
    queue: &str,
    settings: &QueueSettings,
) -> Result<Option<String>, String> {
    if !rejects_publishes(settings) {
        return Ok(None);
    }
    for key in ["max-length", "max-length-bytes"] {
        let limits = [settings.effective_policy_definition.get(key), find_argument(settings, key)];
        let Some(limit) = limits.into_iter().flatten().filter_map(Value::as_u64).min() else {
            continue;
        };
        let length = if key == "max-length" {
            Some(counter.count_ready(queue).await.map_err(|error| error.to_string())?)
        } else {
            management.fetch_ready_bytes(queue).await?
        };
        if let Some(length) = length.filter(|length| *length >= limit) {
            return Ok(Some(format!(
                "queue `{queue}` is full, with {length} of `{key}={limit}`, so RabbitMQ rejects what \
                 is sent or published to it; drain the queue, or raise the limit"
            )));
        }
    }
    Ok(None)
}

fn find_argument<'a>(settings: &'a QueueSettings, key: &str) -> Option<&'a Value> {
    settings.arguments.get(&format!("x-{key}"))
}

/// A policy's `overflow` overrides the argument. Quorum queues treat `reject-publish-dlx` as
/// `drop-head`.
fn rejects_publishes(settings: &QueueSettings) -> bool {
    let overflow = settings.effective_policy_definition.get("overflow");
    let is_classic = find_argument(settings, "queue-type").is_some_and(|kind| kind == "classic");
    overflow.or(find_argument(settings, "overflow")).is_some_and(|overflow| {
        overflow == "reject-publish" || (is_classic && overflow == "reject-publish-dlx")
    })
}

fn find_violations(
    role: QueueRole,
    settings: &QueueSettings,
    consumer_timeout: Duration,
) -> Vec<Violation> {
    use QueueRole::{Consumed, Delay, Parked};
    const DROPS_PARKED: &str = "RabbitMQ drops parked messages";
    let drops_head = !rejects_publishes(settings);
    let check = |key: &'static str| {
        let value = settings.effective_policy_definition.get(key)?;
        // A negative limit is no limit.
        let is_below = |limit: u64| value.as_u64().is_some_and(|value| value < limit);
        let declared_limit = find_argument(settings, key).and_then(Value::as_u64).unwrap_or(0);
        let (can_lose_messages, effect) = match (key, role) {
            ("overflow", Consumed | Delay)
                if drops_head && find_argument(settings, key).is_some() =>
            {
                (
                    true,
                    "dead-lettering is at-most-once, and RabbitMQ can lose a message that it moves",
                )
            }
            ("expires", _) => (true, "RabbitMQ deletes an unused queue with its messages"),
            ("max-length" | "max-length-bytes", Parked) if drops_head => (true, DROPS_PARKED),
            ("max-length" | "max-length-bytes", _) if drops_head => {
                (true, "a full queue dead-letters its oldest messages at-most-once")
            }
            ("message-ttl", Parked) => (true, DROPS_PARKED),
            ("message-ttl", Consumed) => (false, "a message that waits longer is parked unhandled"),
            ("delivery-limit", Parked) if is_below(declared_limit) => {
                (true, "browsing drops parked messages")
            }
            ("delivery-limit", Consumed) if is_below(declared_limit) => {
                (false, "restarts can park a healthy message")
            }
            ("consumer-timeout", Consumed)
                if is_below(consumer_timeout.as_millis().try_into().unwrap_or(u64::MAX)) =>
            {
                (false, "messages are redelivered sooner than `consumer_timeout` in the URL says")
            }
            ("delayed-retry-type", Consumed | Parked) if value != "disabled" => {
                (false, "a requeued message is hidden from counts and loses its order")
            }
            _ => return None,
        };
        let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        Some(Violation { key, value, effect, can_lose_messages })
    };
    let keys = [
        "overflow",
        "expires",
        "max-length",
        "max-length-bytes",
        "message-ttl",
        "delivery-limit",
        "consumer-timeout",
        "delayed-retry-type",
    ];
    keys.into_iter().filter_map(check).collect()
}

#[cfg(test)]
mod tests {
    use QueueRole::{Consumed, Delay, Parked};
    use serde_json::json;

    use super::*;

    #[test]
    fn the_effect_of_a_policy_key_depends_on_the_queue_role() {
        let cases = [
            (Delay, json!({"overflow": "drop-head"}), Some(true)),
            (Consumed, json!({"overflow": "reject-publish-dlx"}), Some(true)),
            (Consumed, json!({"overflow": "reject-publish", "max-length": 9}), None),
            (Parked, json!({"overflow": "drop-head"}), None),
            (Parked, json!({"max-length-bytes": 9}), Some(true)),
            (Parked, json!({"max-length": 9, "overflow": "reject-publish"}), None),
            (Delay, json!({"expires": 9}), Some(true)),
            (Parked, json!({"message-ttl": 9}), Some(true)),
            (Consumed, json!({"message-ttl": 9}), Some(false)),
            (Delay, json!({"message-ttl": 9}), None),
            (Parked, json!({"delivery-limit": 50}), Some(true)),
            (Parked, json!({"delivery-limit": -1}), None),
            (Consumed, json!({"delivery-limit": 50}), None),
            (Consumed, json!({"delivery-limit": 3}), Some(false)),
            (Consumed, json!({"consumer-timeout": 59_999}), Some(false)),
            (Consumed, json!({"consumer-timeout": 60_000}), None),
            (Consumed, json!({"delayed-retry-type": "all"}), Some(false)),
            (Consumed, json!([]), None),
        ];
        for (role, policy, expected) in cases {
            let arguments = match role {
                Parked => json!({"x-delivery-limit": i32::MAX}),
                _ => json!({"x-delivery-limit": 20, "x-overflow": "reject-publish"}),
            };
            let settings = json!({"arguments": arguments, "effective_policy_definition": policy});
            let settings = serde_json::from_value(settings).unwrap();
            let violations = find_violations(role, &settings, Duration::from_secs(60));
            let actual: Vec<_> =
                violations.iter().map(|violation| violation.can_lose_messages).collect();
            assert_eq!(actual, Vec::from_iter(expected), "{role:?} {policy}");
        }
    }
}
