//! Writes the XML that creates or updates an entity.

use std::time::Duration;

use surebus_core::transport::{FAULT_BOUNDS, Name, QueueKind};

use super::description::{ATOM_NAMESPACE, EntityDescription, EntityKind, MutableSettings};
use crate::config::Config;

const SERVICE_BUS_NAMESPACE: &str =
    "http://schemas.microsoft.com/netservices/2010/10/servicebus/connect";
const SCHEMA_INSTANCE_NAMESPACE: &str = "http://www.w3.org/2001/XMLSchema-instance";

/// The elements of a description that an update omits.
const READ_ONLY_ELEMENTS: [&str; 8] = [
    "AccessedAt",
    "CountDetails",
    "CreatedAt",
    "EntityAvailabilityStatus",
    "MessageCount",
    "SizeInBytes",
    "SkippedUpdate",
    "UpdatedAt",
];

/// The default and minimum of `MaxMessageSizeInKilobytes`, which only the Premium tier has.
const PREMIUM_DEFAULT_BYTES: usize = 1 << 20;

/// How long the reply queue outlives its bus, and the time to live of a reply. It is the service's
/// minimum for `AutoDeleteOnIdle`.
pub(crate) const REPLY_TTL: Duration = Duration::from_secs(5 * 60);

/// An entity to create or to update.
pub(crate) struct EntitySpec {
    pub(crate) kind: EntityKind,
    /// In the order of the schema. The service silently ignores an element that is out of order.
    elements: String,
    pub(crate) forward_to: Option<String>,
    pub(crate) forward_dead_letters_to: Option<String>,
    pub(crate) is_update: bool,
}

impl EntitySpec {
    fn new(kind: EntityKind, fields: Vec<(&str, Option<String>)>) -> Self {
        let elements = fields.iter().map(|(name, value)| format_element(name, value.as_deref()));
        Self::from_elements(kind, elements.collect())
    }

    fn from_elements(kind: EntityKind, elements: String) -> Self {
        Self { kind, elements, forward_to: None, forward_dead_letters_to: None, is_update: false }
    }

    /// The rule that matches every message.
    pub(crate) fn default_rule() -> Self {
        let elements = "<Filter i:type=\"TrueFilter\"><SqlExpression>1=1</SqlExpression>\
                        <CompatibilityLevel>20</CompatibilityLevel></Filter>\
                        <Action i:type=\"EmptyRuleAction\"/><Name>$Default</Name>";
        Self::from_elements(EntityKind::Rule, elements.to_owned())
    }

    pub(crate) fn queue(config: &Config, queue_kind: QueueKind, requires_session: bool) -> Self {
        let detection_window =
            config.duplicate_detection.filter(|_| queue_kind == QueueKind::Input);
        // The emulator allows no more than an hour.
        let fault_ttl =
            if config.is_emulator { Duration::from_secs(60 * 60) } else { FAULT_BOUNDS.age };
        // The crash guard acts long before 100 deliveries. Sessions have no crash guard, and their
        // messages must never be dead-lettered by count. The emulator allows at most 10.
        let max_delivery_count = match (config.is_emulator, requires_session) {
            (true, _) => 10,
            (false, true) => i32::MAX,
            (false, false) => 100,
        };
        let fields = vec![
            ("LockDuration", Some(format_duration(config.lock_duration))),
            (
                "MaxSizeInMegabytes",
                config.max_size_in_megabytes.map(|megabytes| megabytes.to_string()),
            ),
            ("RequiresDuplicateDetection", detection_window.map(|_| true.to_string())),
            ("RequiresSession", requires_session.then(|| true.to_string())),
            (
                "DefaultMessageTimeToLive",
                (queue_kind == QueueKind::Fault).then(|| format_duration(fault_ttl)),
            ),
            (
                "DeadLetteringOnMessageExpiration",
                Some((queue_kind != QueueKind::Fault).to_string()),
            ),
            ("DuplicateDetectionHistoryTimeWindow", detection_window.map(format_duration)),
            ("MaxDeliveryCount", Some(max_delivery_count.to_string())),
            ("MaxMessageSizeInKilobytes", format_max_message_size(config)),
        ];
        Self::new(EntityKind::Queue, fields)
    }

    pub(crate) fn reply_queue(config: &Config) -> Self {
        let fields = vec![
            ("DefaultMessageTimeToLive", Some(format_duration(REPLY_TTL))),
            ("AutoDeleteOnIdle", Some(format_duration(REPLY_TTL))),
            ("MaxMessageSizeInKilobytes", format_max_message_size(config)),
        ];
        Self::new(EntityKind::Queue, fields)
    }

    pub(crate) fn topic(config: &Config) -> Self {
        let fields = vec![
            (
                "MaxSizeInMegabytes",
                config.max_size_in_megabytes.map(|megabytes| megabytes.to_string()),
            ),
            ("SupportOrdering", Some(true.to_string())),
            ("MaxMessageSizeInKilobytes", format_max_message_size(config)),
        ];
        Self::new(EntityKind::Topic, fields)
    }

    /// The request names no rule, so the service creates the subscription together with the default
    /// rule, which matches every message.
    pub(crate) fn subscription(config: &Config, endpoint: &Name) -> Self {
        let forward_to = Some(config.entity_uri(endpoint.as_str()));
        let fields = vec![
            ("DeadLetteringOnMessageExpiration", Some(true.to_string())),
            ("ForwardTo", forward_to.clone()),
        ];
        Self { forward_to, ..Self::new(EntityKind::Subscription, fields) }
    }

    /// An update resets each setting that it omits, so this repeats all but `settings` unchanged.
    pub(crate) fn from_existing(
        current: &EntityDescription,
        settings: MutableSettings<'_>,
    ) -> Self {
        // These three are adjacent in the schema.
        let replaced = [
            ("Status", Some(settings.status)),
            ("ForwardTo", settings.forward_to),
            ("UserMetadata", settings.metadata),
        ];
        let elements = current.elements.iter().filter_map(|(name, xml)| match name.as_str() {
            "Status" => Some(replaced.map(|(name, value)| format_element(name, value)).concat()),
            "ForwardTo" | "UserMetadata" => None,
            name => (!READ_ONLY_ELEMENTS.contains(&name)).then(|| xml.clone()),
        });
        Self {
            kind: current.kind,
            elements: elements.collect(),
            forward_to: settings.forward_to.map(str::to_owned),
            forward_dead_letters_to: current
                .text("ForwardDeadLetteredMessagesTo")
                .map(str::to_owned),
            is_update: true,
        }
    }

    pub(crate) fn to_xml(&self) -> String {
        let (root, elements) = (self.kind.element_name(), &self.elements);
        format!(
            "<?xml version=\"1.0\" encoding=\"utf-8\"?><entry xmlns=\"{ATOM_NAMESPACE}\">\
             <content type=\"application/xml\"><{root} xmlns=\"{SERVICE_BUS_NAMESPACE}\" \
             xmlns:i=\"{SCHEMA_INSTANCE_NAMESPACE}\">{elements}</{root}></content></entry>"
        )
    }
}

fn format_element(name: &str, text: Option<&str>) -> String {
    let Some(text) = text else { return String::new() };
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<{name}>{escaped}</{name}>")
}

fn format_max_message_size(config: &Config) -> Option<String> {
    let bytes = config.max_message_size;
    (bytes > PREMIUM_DEFAULT_BYTES).then(|| bytes.div_ceil(1024).to_string())
}

/// Formats an ISO 8601 duration in whole seconds and in the shortest form, as Microsoft's clients do.
fn format_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let format_part =
        |count: u64, unit| if count > 0 { format!("{count}{unit}") } else { String::new() };
    let time = format_part(seconds / 3600 % 24, 'H')
        + &format_part(seconds / 60 % 60, 'M')
        + &format_part(seconds % 60, 'S');
    format!(
        "P{}{}{time}",
        format_part(seconds / 86_400, 'D'),
        if time.is_empty() { "" } else { "T" }
    )
}
