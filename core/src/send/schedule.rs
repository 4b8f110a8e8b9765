//! The handle of a delayed message that can be cancelled. Applications store it, so its serialized form
//! is frozen.

use serde::{Deserialize, Serialize};

use super::error::SendError;
use crate::{
    message::{InvalidName, MessageId, Name},
    transport::{ExchangeRoute, Outgoing, QueueKind, Route},
};

/// A delayed message, as [`Bus::cancel`](crate::Bus::cancel) identifies it.
///
/// It can be stored, and used by any bus on the same broker that has the same outbox, if any.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    id: MessageId,
    #[serde(flatten)]
    to: StoredRoute,
    /// The cancellation token. `None` for a publish that had no subscriber.
    pub(crate) ticket: Option<u64>,
    /// Whether `ticket` identifies an outbox row, and not a message on the broker.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) outbox: bool,
    /// The key of the pin that keeps its body in the claim check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pin: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredRoute {
    Endpoint(String),
    Topic(String),
    Exchange(String, String),
}

impl Schedule {
    /// The id of the message.
    pub fn id(&self) -> &MessageId {
        &self.id
    }

    pub(crate) fn new(message: &Outgoing, token: Option<u64>, is_in_outbox: bool) -> Self {
        let to = match &message.route {
            Route::Topic(name) => StoredRoute::Topic(name.to_string()),
            Route::Endpoint(name, _) => StoredRoute::Endpoint(name.to_string()),
            // A reply is never scheduled.
            Route::Reply(address) => StoredRoute::Endpoint(address.clone()),
            Route::Exchange(route) => {
                StoredRoute::Exchange(route.exchange.clone(), route.key.clone())
            }
        };
        Self { id: message.id(), to, ticket: token, outbox: is_in_outbox, pin: None }
    }

    pub(crate) fn require_delay(message: &Outgoing) -> Result<(), SendError> {
        let message_type = message.envelope.message_type.as_deref().unwrap_or_default();
        let cause =
            "the message has no delay to be cancelled in; give it one with `SendOptions::delay`";
        message.delay.map(drop).ok_or_else(|| SendError::refused(message_type, cause))
    }

    pub(crate) fn parse_route(&self) -> Result<Route, InvalidName> {
        Ok(match &self.to {
            StoredRoute::Endpoint(name) => Route::Endpoint(Name::new(name)?, QueueKind::Input),
            StoredRoute::Topic(name) => Route::Topic(Name::new(name)?),
            StoredRoute::Exchange(exchange, key) => Route::Exchange(
                ExchangeRoute { exchange: exchange.clone(), key: key.clone() }.into(),
            ),
        })
    }
}
