//! An encoded message with its route, before it is prepared.

use std::{borrow::Cow, fmt::Display};

use super::{error::SendError, options::SendOptions, validate::validate_header_names};
use crate::{
    message::{
        Envelope, InvalidName, Message, MessageTypeInfo, Name, encode_message,
        former_type_names_of, topic_of, type_name_of,
    },
    transport::{QueueKind, Route},
};

/// The destination of a typed message.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Endpoint(&'a str),
    /// The topic of the message's type, or the exchange in its options.
    Subscribers,
}

/// The input of [`MessagePreparer::prepare`](super::MessagePreparer::prepare).
pub(crate) struct Draft {
    pub(super) route: Route,
    pub(super) envelope: Envelope,
    pub(super) options: SendOptions,
    /// The first name that the type had, if it has been renamed.
    pub(super) oldest_type_name: Option<Cow<'static, str>>,
    /// Set for a type that has `not_logged` fields.
    pub(super) describe_sensitive_type: Option<fn() -> MessageTypeInfo>,
}

impl Draft {
    /// A message that is already encoded and routed.
    pub(crate) fn new(route: Route, envelope: Envelope) -> Self {
        let options = SendOptions::new();
        Self { route, envelope, options, oldest_type_name: None, describe_sensitive_type: None }
    }

    /// Fails if `options` has a header name that the application may not use.
    pub(crate) fn with_options(self, options: SendOptions) -> Result<Self, SendError> {
        let message_type = self.envelope.message_type.as_deref().unwrap_or_default();
        validate_header_names(&options.headers)
            .map_err(|cause| SendError::refused(message_type, cause))?;
        Ok(Self { options, ..self })
    }

    /// Routes and encodes `message`.
    pub(crate) fn encode<M: Message>(
        target: Target<'_>,
        message: &M,
        options: SendOptions,
    ) -> Result<Self, SendError> {
        let refuse = |cause: &dyn Display| SendError::refused(&type_name_of::<M>(), cause);
        let route =
            resolve_route(target, topic_of::<M>, &options).map_err(|cause| refuse(&cause))?;
        let envelope = encode_message(message)
            .map_err(|error| refuse(&format_args!("the message does not encode: {error}")))?;
        Ok(Self {
            oldest_type_name: former_type_names_of::<M>().next(),
            describe_sensitive_type: M::HAS_SECRETS.then_some(MessageTypeInfo::of::<M>),
            ..Self::new(route, envelope).with_options(options)?
        })
    }
}

/// Returns the route of a message. `get_topic` is called only for a publish with no exchange.
pub(crate) fn resolve_route(
    target: Target<'_>,
    get_topic: impl FnOnce() -> Result<Name, InvalidName>,
    options: &SendOptions,
) -> Result<Route, String> {
    let route = match (target, options.exchange_route.clone()) {
        (Target::Endpoint(name), None) => {
            Name::new(name).map(|name| Route::Endpoint(name, QueueKind::Input))
        }
        (Target::Subscribers, None) => get_topic().map(Route::Topic),
        (Target::Subscribers, Some(exchange)) => Ok(Route::Exchange(exchange)),
        (Target::Endpoint(name), Some(route)) => {
            return Err(format!(
                "the send names both an endpoint and an exchange, {name:?} and {:?}; publish it \
                 instead, or remove `SendOptions::exchange`",
                route.exchange
            ));
        }
    };
    route.map_err(|error| error.to_string())
}
