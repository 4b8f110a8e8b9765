use std::{sync::Arc, time::Duration};

use crate::{
    message::{Headers, MessageId},
    transport::ExchangeRoute,
};

/// The options of one send.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SendOptions {
    pub(super) id: Option<MessageId>,
    pub(crate) key: Option<String>,
    pub(crate) correlation_id: Option<String>,
    pub(super) delay: Duration,
    pub(crate) headers: Headers,
    pub(crate) exchange_route: Option<Arc<ExchangeRoute>>,
}

impl SendOptions {
    /// No options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `id` instead of a generated id: a business id, or the id of a send whose outcome is
    /// unknown. An empty id is ignored.
    pub fn id(mut self, id: impl Into<MessageId>) -> Self {
        self.id = Some(id.into()).filter(|id| !id.as_str().is_empty());
        self
    }

    /// Sets the key, which identifies the entity that the message is about. An empty key is
    /// ignored.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into()).filter(|key| !key.is_empty());
        self
    }

    /// Sets the correlation id, which identifies the conversation that the message belongs to.
    pub fn correlation_id(mut self, id: impl Into<String>) -> Self {
        self.correlation_id = Some(id.into()).filter(|id| !id.is_empty());
        self
    }

    /// Delays the delivery by up to a year. The message is never early, and on an idle endpoint it
    /// is at most about a second late.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// Publishes to `exchange`, which another system owns, instead of the message's topic.
    ///
    /// It is refused if the exchange does not exist, or the transport lacks
    /// [`Capability::Exchanges`](crate::Capability::Exchanges). If no binding matches `routing_key`,
    /// it is a publish with no subscriber.
    pub fn exchange(mut self, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        self.exchange_route =
            Some(Arc::new(ExchangeRoute { exchange: exchange.into(), key: routing_key.into() }));
        self
    }

    /// Adds a header. Names that start with `surebus-` are the library's, and are refused.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into().into());
        self
    }
}
