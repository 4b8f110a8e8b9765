//! The kinds of topics, and the settings that each is created with.

use std::collections::BTreeMap;

use surebus_core::transport::FAULT_BOUNDS;

const DAY_MS: &str = "86400000";

/// A reply is read as it arrives, so it only has to be retained through an outage.
const REPLY_RETENTION_MS: &str = "600000";

/// Compacts the subscriptions topic on a cluster that refuses its small `segment.bytes`.
const SUBSCRIPTIONS_SEGMENT_MS: &str = "14400000";

pub(crate) const MAX_MESSAGE_BYTES: &str = "max.message.bytes";

pub(crate) const DEFAULT_REPLICATION_FACTOR: i32 = 3;

/// The `min.insync.replicas` of a topic with at least [`DEFAULT_REPLICATION_FACTOR`] replicas.
pub(crate) const MIN_IN_SYNC_REPLICAS: usize = 2;

/// The purpose of a topic, which determines its settings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TopicKind {
    Published,
    Endpoint,
    Quarantine,
    Delay,
    Parked,
    Faults,
    Subscriptions,
    Replies,
}

impl TopicKind {
    /// Whether applications send messages to the topic. The other topics receive the library's
    /// copies and internal records.
    pub(crate) fn is_send_target(self) -> bool {
        matches!(self, Self::Published | Self::Endpoint)
    }

    /// Whether the endpoint deletes the topic's finished records.
    pub(crate) fn is_trimmed(self) -> bool {
        matches!(self, Self::Endpoint | Self::Quarantine | Self::Delay)
    }

    /// Whether the topic holds messages that would be lost if its endpoint were removed.
    pub(crate) fn holds_messages(self) -> bool {
        self.is_trimmed() || self == Self::Parked
    }

    /// Whether the topic must not be created without the setting `name`. The other settings only
    /// tune it, or are checked by a diagnosis.
    pub(crate) fn requires_setting(self, name: &str) -> bool {
        match name {
            MAX_MESSAGE_BYTES => self.holds_messages() || self == Self::Published,
            "cleanup.policy" if self == Self::Published => true,
            _ => self.required_settings().iter().any(|(required, _)| *required == name),
        }
    }

    /// The settings without which the topic would lose records.
    pub(crate) fn required_settings(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Endpoint | Self::Quarantine | Self::Delay => {
                &[("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")]
            }
            Self::Parked | Self::Subscriptions => &[("cleanup.policy", "compact")],
            Self::Published | Self::Faults | Self::Replies => &[],
        }
    }

    /// All settings that the topic is created with.
    pub(crate) fn build_settings(
        self,
        size_limit: usize,
        replication_factor: i32,
    ) -> BTreeMap<&'static str, String> {
        let mut settings: BTreeMap<_, _> = self
            .required_settings()
            .iter()
            .map(|(name, value)| (*name, (*value).to_owned()))
            .collect();
        let mut set = |name, value: &dyn ToString| settings.insert(name, value.to_string());
        set(MAX_MESSAGE_BYTES, &size_limit);
        if replication_factor >= DEFAULT_REPLICATION_FACTOR {
            set("min.insync.replicas", &MIN_IN_SYNC_REPLICAS);
        }
        match self {
            // A cluster's default may be to compact, which drops all but a key's last record.
            Self::Published => set("cleanup.policy", &"delete"),
            Self::Endpoint | Self::Quarantine => None,
            // With the broker's timestamps, a sender whose clock is ahead cannot delay the later
            // records.
            Self::Delay => set("message.timestamp.type", &"LogAppendTime"),
            // Only a closed segment is compacted or expires.
            Self::Parked => set("segment.ms", &DAY_MS),
            Self::Subscriptions => {
                set("segment.bytes", &(1 << 20));
                set("segment.ms", &SUBSCRIPTIONS_SEGMENT_MS)
            }
            Self::Replies => {
                set("cleanup.policy", &"delete");
                set("message.timestamp.type", &"LogAppendTime");
                set("retention.ms", &REPLY_RETENTION_MS);
                set("segment.ms", &REPLY_RETENTION_MS)
            }
            Self::Faults => {
                set("cleanup.policy", &"compact,delete");
                set("retention.ms", &FAULT_BOUNDS.age.as_millis());
                set("retention.bytes", &FAULT_BOUNDS.bytes);
                set("segment.bytes", &(FAULT_BOUNDS.bytes / 4));
                set("segment.ms", &DAY_MS)
            }
        };
        settings
    }
}
