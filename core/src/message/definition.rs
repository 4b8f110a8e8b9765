//! The traits of message types, and the names and topics that are derived from them.

use std::borrow::Cow;

use serde::{Serialize, de::DeserializeOwned};

use super::{
    codec::{Codec, CodecError},
    envelope::Envelope,
    name::{FAULT_SUFFIX, InvalidName, Name},
    redaction::Secrets,
};

/// A type that can be sent, published and handled. Implement it with `#[derive(Message)]`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a message",
    note = "add `#[derive(Serialize, Deserialize, Message)]` and `#[message(name = \"…\")]` to it"
)]
pub trait Message: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The type's name on the wire. Queued and parked messages carry it, so it must not change when
    /// the Rust type is renamed.
    const NAME: &'static str;

    /// The topic that it is published on. Several types can share one.
    const TOPIC: &'static str = Self::NAME;

    /// The type's former names, oldest first. Messages that carry them are still handled.
    const FORMER_NAMES: &'static [&'static str] = &[];

    /// The topics that it was published on before. An endpoint that handles it subscribes to them too.
    const FORMER_TOPICS: &'static [&'static str] = &[];

    #[doc(hidden)]
    const IS_FAULT: bool = false;

    #[doc(hidden)]
    const HAS_SECRETS: bool = false;

    /// The codec of its body.
    type Codec: Codec;

    /// The default key, which identifies the entity that the message is about. The sender can override
    /// it. Mark a field with `#[message(key)]` to set it.
    fn key(&self) -> Option<String> {
        None
    }

    #[doc(hidden)]
    fn redact(&mut self, _: &mut Secrets) {}
}

/// A message that has a response. Implement it with `#[message(response = TheResponse)]`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a request",
    note = "name the type of its response: `#[message(name = \"…\", response = TheResponse)]`"
)]
pub trait Request: Message {
    /// The type of the response.
    type Response: Message;
}

pub(crate) fn encode_message<M: Message>(message: &M) -> Result<Envelope, CodecError> {
    Ok(Envelope {
        message_type: Some(type_name_of::<M>()),
        content_type: Some(M::Codec::CONTENT_TYPE.into()),
        key: message.key().filter(|key| !key.is_empty()),
        body: M::Codec::encode(message)?.into(),
        ..Envelope::default()
    })
}

/// Decodes a message, and moves the values of its `not_logged` fields to the returned `Secrets`.
pub(crate) fn decode_redacted<M: Message>(envelope: &Envelope) -> Option<(M, Secrets)> {
    let mut message: M = envelope.decode::<M::Codec, M>().ok()?;
    let mut secrets = Secrets::default();
    message.redact(&mut secrets);
    Some((message, secrets))
}

pub(crate) fn type_name_of<M: Message>() -> Cow<'static, str> {
    build_wire_name::<M>(M::NAME)
}

/// Oldest first.
pub(crate) fn former_type_names_of<M: Message>() -> impl Iterator<Item = Cow<'static, str>> {
    M::FORMER_NAMES.iter().map(|name| build_wire_name::<M>(name))
}

pub(crate) fn topic_of<M: Message>() -> Result<Name, InvalidName> {
    build_topic_name::<M>(M::TOPIC)
}

/// Every topic that an `M` may arrive on.
pub(crate) fn topics_of<M: Message>() -> impl Iterator<Item = Result<Name, InvalidName>> {
    M::FORMER_TOPICS.iter().chain([&M::TOPIC]).map(|name| build_topic_name::<M>(name))
}

fn build_wire_name<M: Message>(name: &'static str) -> Cow<'static, str> {
    if M::IS_FAULT { format!("{name}{FAULT_SUFFIX}").into() } else { name.into() }
}

fn build_topic_name<M: Message>(name: &str) -> Result<Name, InvalidName> {
    let topic = Name::new(name)?;
    Ok(if M::IS_FAULT { topic.with_suffix(FAULT_SUFFIX) } else { topic })
}
