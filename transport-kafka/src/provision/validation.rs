//! Validates the settings of existing topics.

use std::collections::BTreeSet;

use surebus_core::transport::TransportError;

use crate::{
    client::topic_settings::TopicSettings,
    config::COPY_OVERHEAD_BYTES,
    connection::Clients,
    names::{MAX_MESSAGE_BYTES, TopicKind},
};

/// No client reads a larger record by default, whatever its topic allows.
const MAX_RECORD_BYTES: usize = 100_000_000;

/// Refuses settings that could lose a message, or prevent one from being parked. Returns the size
/// limit that copies need.
pub(crate) fn validate_settings(
    clients: &Clients,
    topics: &[(String, TopicKind)],
    settings: &[TopicSettings],
) -> Result<usize, TransportError> {
    let pairs = || topics.iter().zip(settings);
    let send_targets = pairs().filter(|((_, kind), _)| kind.is_send_target());
    let max_send_bytes = send_targets.filter_map(|(_, settings)| settings.size_limit()).max();
    let send_size_limit = max_send_bytes.unwrap_or(0).max(clients.config.send_size_limit());
    let copy_size_limit = send_size_limit.min(MAX_RECORD_BYTES) + COPY_OVERHEAD_BYTES;

    let mut unchecked_topics = BTreeSet::new();
    for ((topic, kind), settings) in pairs() {
        let refuse = |name: &str, actual: &str, expected: &str| {
            Err(TransportError::refused(format!(
                "topic `{topic}` has {name}={actual}, with which it could lose or refuse a message; \
                 the topic is unchanged, so rename the endpoint if another service uses that topic, \
                 and otherwise set {name} to {expected}"
            )))
        };
        for (name, expected) in kind.required_settings() {
            match settings.effective.get(*name) {
                Some(actual) if actual != expected => return refuse(name, actual, expected),
                Some(_) => {}
                None => drop(unchecked_topics.insert(topic)),
            }
        }
        let min_bytes = match kind {
            TopicKind::Endpoint => clients.config.send_size_limit(),
            TopicKind::Quarantine | TopicKind::Delay | TopicKind::Parked => copy_size_limit,
            TopicKind::Published
            | TopicKind::Faults
            | TopicKind::Subscriptions
            | TopicKind::Replies => 0,
        };
        if let Some(limit) = settings.size_limit().filter(|limit| *limit < min_bytes) {
            return refuse(MAX_MESSAGE_BYTES, &limit.to_string(), &format!("{min_bytes} or more"));
        }
    }
    if !unchecked_topics.is_empty() {
        tracing::warn!(topics = ?unchecked_topics, "cannot verify the retention of these topics, because this account cannot read their settings");
    }
    Ok(copy_size_limit)
}
