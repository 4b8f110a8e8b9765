//! Subscription rules, which filter the messages of a topic.

use crate::clock::Millis;
use crate::message::{Message, format_id};

/// The system properties that a correlation filter can test, in the order of its XML.
pub const CORRELATION_PROPERTIES: [&str; 8] = [
    "CorrelationId",
    "MessageId",
    "To",
    "ReplyTo",
    "Label",
    "SessionId",
    "ReplyToSessionId",
    "ContentType",
];

pub struct Rule {
    pub name: String,
    pub filter: Filter,
    pub created: Millis,
}

pub enum Filter {
    Constant(bool),
    Correlation { system: Vec<Option<String>>, application: Vec<(String, String)> },
}

impl Filter {
    pub(super) fn matches(&self, message: &Message) -> bool {
        let (system, application) = match self {
            Self::Constant(result) => return *result,
            Self::Correlation { system, application } => (system, application),
        };
        let properties = &message.properties;
        let actual = [
            properties.correlation_id.as_ref().map(format_id),
            message.id(),
            properties.to.clone(),
            properties.reply_to.clone(),
            properties.subject.clone(),
            properties.group_id.clone(),
            properties.reply_to_group_id.clone(),
            properties.content_type.clone().map(|symbol| symbol.0),
        ];
        system
            .iter()
            .zip(&actual)
            .all(|(expected, actual)| expected.is_none() || expected == actual)
            && application
                .iter()
                .all(|(name, expected)| message.text_property(name) == Some(expected))
    }
}
