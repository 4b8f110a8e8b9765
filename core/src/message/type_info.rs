//! A message type's names and operations, with the Rust type erased.

use std::borrow::Cow;

use super::{
    codec::{Codec, CodecError},
    definition::{
        Message, decode_redacted, encode_message, former_type_names_of, topic_of, topics_of,
        type_name_of,
    },
    envelope::Envelope,
    fault::Fault,
    name::{InvalidName, Name},
    redaction::Secrets,
};

/// Encodes a fault, with the content of the given message if that decodes.
type EncodeFaultFn = fn(&Fault<()>, Option<&Envelope>) -> Result<Envelope, CodecError>;

/// Returns a body without its `not_logged` fields, and their values, if it decodes.
pub(crate) type RedactFn = fn(&Envelope) -> Option<(Vec<u8>, Secrets)>;

pub(crate) struct MessageTypeInfo {
    pub(crate) name: Cow<'static, str>,
    /// Oldest first.
    pub(crate) former_names: Vec<Cow<'static, str>>,
    pub(crate) topic: Result<Name, InvalidName>,
    /// The current topic and the former ones.
    pub(crate) subscriptions: Vec<Result<Name, InvalidName>>,
    /// `None` for a fault, which never causes another fault.
    pub(crate) encode_fault: Option<EncodeFaultFn>,
    /// `None` if the type has no `not_logged` field.
    pub(crate) redact: Option<RedactFn>,
}

impl MessageTypeInfo {
    pub(crate) fn of<M: Message>() -> Self {
        let encode_fault: EncodeFaultFn = |fault, content| {
            let message = content.and_then(decode_redacted::<M>).map(|(message, _)| message);
            encode_message(&fault.with_content(message))
        };
        let redact: RedactFn = |envelope| {
            let (message, secrets) = decode_redacted::<M>(envelope)?;
            Some((M::Codec::encode(&message).unwrap_or_default(), secrets))
        };
        Self {
            name: type_name_of::<M>(),
            former_names: former_type_names_of::<M>().collect(),
            topic: topic_of::<M>(),
            subscriptions: topics_of::<M>().collect(),
            encode_fault: (!M::IS_FAULT).then_some(encode_fault),
            redact: M::HAS_SECRETS.then_some(redact),
        }
    }
}
