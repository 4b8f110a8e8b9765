//! Reads the XML that describes a queue, a topic, a subscription or a rule.

use std::collections::BTreeMap;

use surebus_core::transport::Name;

use crate::error::{Cause, ClientError};

pub(super) const ATOM_NAMESPACE: &str = "http://www.w3.org/2005/Atom";

pub(crate) const ACTIVE_COUNT: &str = "ActiveMessageCount";
pub(crate) const SCHEDULED_COUNT: &str = "ScheduledMessageCount";
pub(crate) const DEAD_LETTER_COUNT: &str = "DeadLetterMessageCount";
const TRANSFER_COUNT: &str = "TransferMessageCount";
pub(crate) const TRANSFER_DEAD_LETTER_COUNT: &str = "TransferDeadLetterMessageCount";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EntityKind {
    Queue,
    Topic,
    Subscription,
    Rule,
}

impl EntityKind {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Topic => "topic",
            Self::Subscription => "subscription",
            Self::Rule => "rule",
        }
    }

    pub(super) fn element_name(self) -> &'static str {
        match self {
            Self::Queue => "QueueDescription",
            Self::Topic => "TopicDescription",
            Self::Subscription => "SubscriptionDescription",
            Self::Rule => "RuleDescription",
        }
    }
}

/// The description of an existing entity.
#[derive(Debug)]
pub(crate) struct EntityDescription {
    pub(crate) kind: EntityKind,
    pub(crate) name: String,
    fields: BTreeMap<String, String>,
    /// The name and the XML of each child of the description, in order.
    pub(super) elements: Vec<(String, String)>,
}

/// The settings that an update replaces.
#[derive(Clone, Copy)]
pub(crate) struct MutableSettings<'a> {
    pub(crate) status: &'a str,
    pub(crate) forward_to: Option<&'a str>,
    pub(crate) metadata: Option<&'a str>,
}

impl EntityDescription {
    /// Parses every entity in an Atom entry or feed. For a missing entity, the service sends an
    /// empty feed.
    pub(crate) fn parse_all(xml: &str) -> Result<Vec<Self>, ClientError> {
        let document = roxmltree::Document::parse(xml).map_err(|error| {
            ClientError::other(format_args!("the management response is not XML: {error}"))
        })?;
        let parse_entry = |entry: roxmltree::Node<'_, '_>| {
            let find_child =
                |name| entry.children().find(|node| node.has_tag_name((ATOM_NAMESPACE, name)));
            let description = find_child("content")?.first_element_child()?;
            let kinds =
                [EntityKind::Queue, EntityKind::Topic, EntityKind::Subscription, EntityKind::Rule];
            let kind = kinds
                .into_iter()
                .find(|kind| kind.element_name() == description.tag_name().name())?;
            let descendants = description.descendants().filter(|node| node.is_element());
            let fields = descendants.filter_map(|node| {
                Some((node.tag_name().name().to_owned(), node.text()?.trim().to_owned()))
            });
            let name =
                find_child("title").and_then(|node| node.text()).unwrap_or_default().to_owned();
            let elements =
                description.children().filter(|node| node.is_element()).filter_map(|node| {
                    Some((node.tag_name().name().to_owned(), xml.get(node.range())?.to_owned()))
                });
            Some(Self { kind, name, fields: fields.collect(), elements: elements.collect() })
        };
        let entries =
            document.descendants().filter(|node| node.has_tag_name((ATOM_NAMESPACE, "entry")));
        Ok(entries.filter_map(parse_entry).collect())
    }

    pub(crate) fn text(&self, field: &str) -> Option<&str> {
        self.fields.get(field).map(String::as_str).filter(|text| !text.is_empty())
    }

    /// Fails if the description has no valid count `field`. A missing count must never be read as 0.
    pub(crate) fn get_count(&self, field: &str) -> Result<u64, ClientError> {
        let count = match self.text("EntityAvailabilityStatus") {
            None | Some("Available") => self.text(field).and_then(|count| count.parse().ok()),
            Some(status) => {
                let text = format!("{field} is partial: `EntityAvailabilityStatus` is `{status}`");
                return Err(ClientError::new(Cause::UnknownCount, text));
            }
        };
        let text = || format!("the description from the service has no valid {field}");
        count.ok_or_else(|| ClientError::new(Cause::UnknownCount, text()))
    }

    /// The number of messages that would be deleted with this queue or subscription.
    pub(crate) fn get_total_count(&self) -> Result<u64, ClientError> {
        [ACTIVE_COUNT, DEAD_LETTER_COUNT, TRANSFER_COUNT, TRANSFER_DEAD_LETTER_COUNT]
            .into_iter()
            .chain((self.kind == EntityKind::Queue).then_some(SCHEDULED_COUNT))
            .try_fold(0_u64, |total, field| Ok(total.saturating_add(self.get_count(field)?)))
    }

    pub(crate) fn settings(&self) -> MutableSettings<'_> {
        MutableSettings {
            status: self.text("Status").unwrap_or("Active"),
            forward_to: self.text("ForwardTo"),
            metadata: self.text("UserMetadata"),
        }
    }

    pub(crate) fn is_true(&self, field: &str) -> bool {
        self.text(field) == Some("true")
    }

    /// Whether `field` is a duration other than the service's "never", which is 10,675,199 days.
    pub(crate) fn is_finite(&self, field: &str) -> bool {
        let days = |text: &str| text.strip_prefix('P')?.split_once('D')?.0.parse::<u64>().ok();
        self.text(field).is_some_and(|text| days(text).is_none_or(|days| days < 1_000_000))
    }

    pub(crate) fn forwards_to(&self, endpoint: &Name) -> bool {
        let target = self.text("ForwardTo").unwrap_or_default();
        let path = target.split_once("://").and_then(|(_, rest)| rest.split_once('/'));
        path.map_or(target, |(_, path)| path)
            .trim_matches('/')
            .eq_ignore_ascii_case(endpoint.as_str())
    }
}
