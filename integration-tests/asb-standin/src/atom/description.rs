//! An entity's settings in XML.

use std::ops::RangeInclusive;

use roxmltree::Node;

use super::xml::{self, element, invalid_value};
use super::{duration, rule};
use crate::auth::normalize_path;
use crate::clock::{DAY, MAX_MILLIS, MINUTE, Millis, SECOND};
use crate::error::{ARGUMENT, Result, check_max_length};
use crate::namespace::{Entity, EntityKind, Rule, Settings, Status};

const COUNTS_NAMESPACE: &str = "http://schemas.microsoft.com/netservices/2011/06/servicebus";

// The elements in the order in which Microsoft's JavaScript SDK writes them.
const QUEUE_ELEMENTS: &str = "LockDuration MaxSizeInMegabytes RequiresDuplicateDetection RequiresSession \
    DefaultMessageTimeToLive DeadLetteringOnMessageExpiration DuplicateDetectionHistoryTimeWindow \
    MaxDeliveryCount EnableBatchedOperations SizeInBytes MessageCount IsAnonymousAccessible \
    AuthorizationRules Status ForwardTo UserMetadata CreatedAt UpdatedAt AccessedAt \
    SupportOrdering CountDetails AutoDeleteOnIdle EnablePartitioning EntityAvailabilityStatus \
    ForwardDeadLetteredMessagesTo EnableExpress MaxMessageSizeInKilobytes";
const TOPIC_ELEMENTS: &str = "DefaultMessageTimeToLive MaxSizeInMegabytes RequiresDuplicateDetection \
    DuplicateDetectionHistoryTimeWindow EnableBatchedOperations SizeInBytes \
    FilteringMessagesBeforePublishing IsAnonymousAccessible AuthorizationRules Status \
    UserMetadata CreatedAt UpdatedAt AccessedAt SupportOrdering CountDetails SubscriptionCount \
    AutoDeleteOnIdle EnablePartitioning EntityAvailabilityStatus EnableSubscriptionPartitioning \
    EnableExpress MaxMessageSizeInKilobytes";
const SUBSCRIPTION_ELEMENTS: &str = "LockDuration RequiresSession DefaultMessageTimeToLive \
    DeadLetteringOnMessageExpiration DeadLetteringOnFilterEvaluationExceptions \
    DefaultRuleDescription MessageCount MaxDeliveryCount EnableBatchedOperations Status ForwardTo \
    UserMetadata CreatedAt UpdatedAt AccessedAt CountDetails ForwardDeadLetteredMessagesTo \
    AutoDeleteOnIdle EntityAvailabilityStatus";

/// Read-only elements, which an update may include at any position.
const READ_ONLY: &[&str] = &[
    "SizeInBytes",
    "MessageCount",
    "CreatedAt",
    "UpdatedAt",
    "AccessedAt",
    "CountDetails",
    "SubscriptionCount",
    "EntityAvailabilityStatus",
];

fn schema(kind: EntityKind) -> (&'static str, Vec<&'static str>) {
    let (root, elements) = match kind {
        EntityKind::Queue => ("QueueDescription", QUEUE_ELEMENTS),
        EntityKind::Topic => ("TopicDescription", TOPIC_ELEMENTS),
        EntityKind::Subscription => ("SubscriptionDescription", SUBSCRIPTION_ELEMENTS),
    };
    (root, elements.split(' ').collect())
}

pub struct Description {
    pub kind: EntityKind,
    pub settings: Settings,
    pub default_rule: Option<Rule>,
}

pub fn read(node: Node, max_kilobytes: usize) -> Result<Description> {
    let mut kinds = [EntityKind::Queue, EntityKind::Topic, EntityKind::Subscription].into_iter();
    let kind = kinds.find(|&kind| schema(kind).0 == node.tag_name().name());
    let kind = kind.ok_or_else(|| ARGUMENT.error("The description is of no known entity."))?;
    let mut order = schema(kind).1;
    // The Python SDK writes these later than the others do.
    order.extend(match kind {
        EntityKind::Queue => &["ForwardTo", "UserMetadata", "ForwardDeadLetteredMessagesTo"][..],
        EntityKind::Topic | EntityKind::Subscription => &["UserMetadata"],
    });
    order.extend((kind != EntityKind::Subscription).then_some("MaxMessageSizeInKilobytes"));
    let (mut settings, mut default_rule) = (Settings::default(), None);
    for (name, field) in xml::fields(node, &order, READ_ONLY)? {
        let text = field.text().unwrap_or_default();
        match name {
            "DefaultRuleDescription" => default_rule = Some(rule::read(field, None)?),
            "AuthorizationRules" if field.first_element_child().is_some() => {
                return Err(invalid_value(
                    name,
                    "empty: the stand-in has keys only for the namespace",
                ));
            }
            "MaxMessageSizeInKilobytes" if text != max_kilobytes.to_string() => {
                return Err(invalid_value(name, &format!("{max_kilobytes} in this namespace")));
            }
            "AuthorizationRules" | "MaxMessageSizeInKilobytes" => {}
            _ => set_field(&mut settings, name, text)?,
        }
    }
    Ok(Description { kind, settings, default_rule })
}

fn set_field(settings: &mut Settings, name: &str, text: &str) -> Result<()> {
    let parse_flag = || text.parse::<bool>().map_err(|_| invalid_value(name, "true or false"));
    let parse_number = |valid: fn(&i64) -> bool, expected| {
        text.parse().ok().filter(valid).ok_or_else(|| invalid_value(name, expected))
    };
    let parse_duration = |range: RangeInclusive<Millis>| {
        duration::parse(text).filter(|duration| range.contains(duration)).ok_or_else(|| {
            let [min, max] = [*range.start(), *range.end()].map(duration::format);
            invalid_value(name, &format!("a duration from {min} to {max}"))
        })
    };
    let target = || (!text.is_empty()).then(|| normalize_path(text));
    match name {
        "LockDuration" => settings.lock_duration = parse_duration(5 * SECOND..=5 * MINUTE)?,
        "DefaultMessageTimeToLive" => settings.time_to_live = parse_duration(SECOND..=MAX_MILLIS)?,
        "AutoDeleteOnIdle" => {
            settings.auto_delete_on_idle = parse_duration(5 * MINUTE..=MAX_MILLIS)?
        }
        "DuplicateDetectionHistoryTimeWindow" => {
            settings.duplicate_window = parse_duration(20 * SECOND..=7 * DAY)?;
        }
        "MaxSizeInMegabytes" => {
            let valid = |size: &i64| size % 1024 == 0 && (1024..=5120).contains(size);
            settings.max_megabytes = parse_number(valid, "1024, 2048, 3072, 4096 or 5120")?;
        }
        "MaxDeliveryCount" => {
            let valid = |count: &i64| (1..=i32::MAX.into()).contains(count);
            settings.max_deliveries = parse_number(valid, "from 1 to 2147483647")?;
        }
        "RequiresDuplicateDetection" => settings.detects_duplicates = parse_flag()?,
        "RequiresSession" => settings.requires_session = parse_flag()?,
        "DeadLetteringOnMessageExpiration" => settings.dead_letters_expired = parse_flag()?,
        "DeadLetteringOnFilterEvaluationExceptions" => {
            settings.dead_letters_filter_errors = parse_flag()?;
        }
        "EnableBatchedOperations" => settings.batched = parse_flag()?,
        "SupportOrdering" => settings.ordered = parse_flag()?,
        "EnablePartitioning" => settings.partitioned = parse_flag()?,
        "EnableExpress" => settings.express = parse_flag()?,
        "FilteringMessagesBeforePublishing" => settings.filters_before_publishing = parse_flag()?,
        "ForwardTo" => settings.forward_to = target(),
        "ForwardDeadLetteredMessagesTo" => settings.forward_dead_letters_to = target(),
        "UserMetadata" => {
            check_max_length(1024, name, text)?;
            settings.metadata = Some(text.to_owned());
        }
        "Status" => {
            let all =
                [Status::Active, Status::Disabled, Status::SendDisabled, Status::ReceiveDisabled];
            let status = all.into_iter().find(|status| format!("{status:?}") == text);
            settings.status =
                status.ok_or_else(|| invalid_value(name, &format!("one of {all:?}")))?;
        }
        _ if parse_flag()? => {
            return Err(invalid_value(name, "false: the stand-in does not support it"));
        }
        _ => {}
    }
    Ok(())
}

/// The values of a description that are not stored in the entity.
pub struct DescriptionContext<'a> {
    pub url: String,
    pub host: &'a str,
    pub subscriptions: usize,
    pub max_kilobytes: usize,
    pub has_counts: bool,
}

pub fn write(entity: &Entity, context: &DescriptionContext) -> String {
    let (root, order) = schema(entity.kind);
    let fields = order.into_iter().filter_map(|name| match name {
        "CountDetails" => context.has_counts.then(|| format_count_details(entity)),
        _ => Some(element(name, get_field(entity, context, name)?)),
    });
    let times = [entity.created, entity.updated];
    xml::entry(&context.url, &entity.name, times, root, &fields.collect::<String>())
}

fn get_field(entity: &Entity, context: &DescriptionContext, name: &str) -> Option<String> {
    let settings = &entity.settings;
    let url = |target: &Option<String>| Some(format!("sb://{}/{}", context.host, target.as_ref()?));
    Some(match name {
        "LockDuration" => duration::format(settings.lock_duration),
        "DefaultMessageTimeToLive" => duration::format(settings.time_to_live),
        "AutoDeleteOnIdle" => duration::format(settings.auto_delete_on_idle),
        "DuplicateDetectionHistoryTimeWindow" => duration::format(settings.duplicate_window),
        "MaxSizeInMegabytes" => settings.max_megabytes.to_string(),
        "MaxDeliveryCount" => settings.max_deliveries.to_string(),
        "RequiresDuplicateDetection" => settings.detects_duplicates.to_string(),
        "RequiresSession" => settings.requires_session.to_string(),
        "DeadLetteringOnMessageExpiration" => settings.dead_letters_expired.to_string(),
        "DeadLetteringOnFilterEvaluationExceptions" => {
            settings.dead_letters_filter_errors.to_string()
        }
        "EnableBatchedOperations" => settings.batched.to_string(),
        "SupportOrdering" => settings.ordered.to_string(),
        "EnablePartitioning" => settings.partitioned.to_string(),
        "EnableExpress" => settings.express.to_string(),
        "FilteringMessagesBeforePublishing" => settings.filters_before_publishing.to_string(),
        "ForwardTo" => url(&settings.forward_to)?,
        "ForwardDeadLetteredMessagesTo" => url(&settings.forward_dead_letters_to)?,
        "UserMetadata" => settings.metadata.clone()?,
        "Status" => format!("{:?}", settings.status),
        "SizeInBytes" if entity.is_full => (settings.max_megabytes << 20).to_string(),
        "SizeInBytes" => entity.bytes().to_string(),
        "MessageCount" => {
            let counts = entity.counts();
            (counts.active + counts.scheduled + counts.dead_letters + counts.transfer_dead_letters)
                .to_string()
        }
        "CreatedAt" => xml::time(entity.created),
        "UpdatedAt" => xml::time(entity.updated),
        "AccessedAt" => xml::time(entity.accessed),
        "SubscriptionCount" => context.subscriptions.to_string(),
        "MaxMessageSizeInKilobytes" => context.max_kilobytes.to_string(),
        "EntityAvailabilityStatus" => "Available".to_owned(),
        "AuthorizationRules" => String::new(),
        "DefaultRuleDescription" => return None,
        _ => false.to_string(),
    })
}

fn format_count_details(entity: &Entity) -> String {
    let counts = entity.counts();
    let details = [
        element("d2p1:ActiveMessageCount", counts.active),
        element("d2p1:DeadLetterMessageCount", counts.dead_letters),
        element("d2p1:ScheduledMessageCount", counts.scheduled),
        element("d2p1:TransferMessageCount", 0),
        element("d2p1:TransferDeadLetterMessageCount", counts.transfer_dead_letters),
    ];
    format!("<CountDetails xmlns:d2p1=\"{COUNTS_NAMESPACE}\">{}</CountDetails>", details.concat())
}
