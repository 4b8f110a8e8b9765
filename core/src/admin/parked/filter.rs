use std::{fmt, sync::Arc};

use super::message::ParkedMessage;
use crate::message::{MessageId, Reason};

type Condition = Arc<dyn Fn(&ParkedMessage) -> bool + Send + Sync>;

/// Which parked messages an operation applies to: those that meet every condition, oldest first.
#[derive(Clone)]
#[must_use]
pub struct Filter {
    conditions: Vec<Condition>,
    pub(super) limit: u64,
}

impl Filter {
    /// Every message, until conditions are added.
    pub fn all() -> Self {
        Self { conditions: Vec::new(), limit: u64::MAX }
    }

    /// Only messages with this id.
    pub fn id(self, id: impl Into<MessageId>) -> Self {
        let id = id.into();
        self.matching(move |message| message.id() == Some(&id))
    }

    /// Only messages of this type.
    pub fn message_type(self, name: impl Into<String>) -> Self {
        let name = name.into();
        self.matching(move |message| message.message_type() == Some(&name))
    }

    /// Only messages that this handler failed on.
    pub fn handler(self, name: impl Into<String>) -> Self {
        let name = name.into();
        self.matching(move |message| message.handlers().any(|handler| handler == name))
    }

    /// Only messages parked for this reason.
    pub fn reason(self, reason: Reason) -> Self {
        self.matching(move |message| message.reason() == reason)
    }

    /// Only messages whose error text contains `text`.
    pub fn error_contains(self, text: impl Into<String>) -> Self {
        let text = text.into();
        self.matching(move |message| message.error().is_some_and(|error| error.contains(&text)))
    }

    /// Only messages for which `condition` returns `true`.
    pub fn matching(
        mut self,
        condition: impl Fn(&ParkedMessage) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.conditions.push(Arc::new(condition));
        self
    }

    /// No more than `limit` messages.
    pub fn limit(mut self, limit: u64) -> Self {
        self.limit = limit;
        self
    }

    pub(super) fn accepts(&self, message: &ParkedMessage) -> bool {
        self.conditions.iter().all(|condition| condition(message))
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter")
            .field("conditions", &self.conditions.len())
            .field("limit", &self.limit)
            .finish()
    }
}
