//! The sections of a message, and their size limits. The body keeps its original encoding.

use bytes::Bytes;
use fe2o3_amqp_types::messaging::annotations::OwnedKey;
use fe2o3_amqp_types::messaging::{
    AmqpValue, ApplicationProperties, Data, Header, MessageAnnotations, MessageId, Properties,
};
use fe2o3_amqp_types::primitives::{LazyValue, SimpleValue, Value};
use serde::Serialize;
use serde_amqp::read::SliceReader;
use serde_amqp::{from_slice, serialized_size};

use crate::clock::Millis;
use crate::error::{ARGUMENT, DECODE, NOT_ALLOWED, OUT_OF_RANGE, Result, check_max_length};

const MAX_ID_CHARS: usize = 128;
const MAX_PROPERTY_BYTES: usize = 32 * 1024;
const MAX_TOTAL_PROPERTY_BYTES: usize = 64 * 1024;

#[derive(Clone, Default)]
pub struct Message {
    pub header: Header,
    pub annotations: MessageAnnotations,
    pub properties: Properties,
    pub application: ApplicationProperties,
    /// The body's sections, and the footer.
    pub body: Bytes,
    /// The encoded size in bytes, as received.
    pub size: usize,
}

impl Message {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut message = Self { size: bytes.len(), ..Self::default() };
        let (mut body_offset, mut previous_code) = (0, 0);
        for (code, section) in split_sections(bytes)? {
            let in_order =
                code > previous_code || (code == previous_code && matches!(code, 0x75 | 0x76));
            DECODE.ensure(in_order, "The message's sections are out of order.")?;
            previous_code = code;
            match code {
                0x70 => message.header = from_slice(section)?,
                0x71 => {}
                0x72 => message.annotations = from_slice(section)?,
                0x73 => message.properties = from_slice(section)?,
                0x74 => message.application = from_slice(section)?,
                _ => continue,
            }
            body_offset += section.len();
        }
        message.body = Bytes::copy_from_slice(&bytes[body_offset..]);
        Ok(message)
    }

    /// The messages in the data sections of a batch.
    pub fn unbatch(&self) -> Result<Vec<Self>> {
        let parts = split_sections(&self.body)?.into_iter();
        parts.map(|(_, section)| Self::decode(&from_slice::<Data>(section)?.0)).collect()
    }

    pub fn value(&self) -> Result<Value> {
        Ok(from_slice::<AmqpValue<Value>>(&self.body)?.0)
    }

    pub fn id(&self) -> Option<String> {
        self.properties.message_id.as_ref().map(format_id)
    }

    pub fn text_property(&self, property: &str) -> Option<&str> {
        match self.application.0.get(property)? {
            SimpleValue::String(text) => Some(text),
            _ => None,
        }
    }

    fn annotation(&self, name: &str) -> Option<&Value> {
        self.annotations.0.get(&OwnedKey::from(name))
    }

    pub fn annotate(&mut self, name: &str, value: Value) {
        self.annotations.0.insert(name.into(), value);
    }

    pub fn scheduled_for(&self) -> Result<Option<Millis>> {
        match self.annotation("x-opt-scheduled-enqueue-time") {
            None => Ok(None),
            Some(Value::Timestamp(time)) => Ok(Some(time.milliseconds())),
            Some(_) => Err(ARGUMENT.error("x-opt-scheduled-enqueue-time is not a timestamp.")),
        }
    }

    pub fn check_limits(&self) -> Result<()> {
        let session = self.properties.group_id.as_deref();
        check_max_length(MAX_ID_CHARS, "The message id", &self.id().unwrap_or_default())?;
        check_max_length(MAX_ID_CHARS, "The session id", session.unwrap_or_default())?;
        let reply_session = self.properties.reply_to_group_id.as_deref();
        check_max_length(MAX_ID_CHARS, "The reply session id", reply_session.unwrap_or_default())?;
        if let Some(Value::String(key)) = self.annotation("x-opt-partition-key") {
            check_max_length(MAX_ID_CHARS, "The partition key", key)?;
            let matches_session = session.is_none_or(|session| session == key);
            NOT_ALLOWED
                .ensure(matches_session, "The partition key differs from the session id.")?;
        }
        OUT_OF_RANGE.ensure(self.header.ttl != Some(0), "The time to live must be positive.")?;

        let mut total = serialized_size(&self.properties)? + serialized_size(&self.annotations)?;
        for (name, value) in &self.application.0 {
            let size = name.len() + serialized_size(value)?;
            if size > MAX_PROPERTY_BYTES {
                let text =
                    format!("The property '{name}' is larger than {MAX_PROPERTY_BYTES} bytes.");
                return Err(OUT_OF_RANGE.error(text));
            }
            total += size;
        }
        OUT_OF_RANGE.ensure(
            total <= MAX_TOTAL_PROPERTY_BYTES,
            "The properties are larger than 65536 bytes.",
        )
    }
}

pub fn format_id(id: &MessageId) -> String {
    match id {
        MessageId::String(text) => text.clone(),
        MessageId::Ulong(number) => number.to_string(),
        MessageId::Uuid(uuid) => format!("{uuid:x}"),
        MessageId::Binary(bytes) => hex::encode(&bytes[..]),
    }
}

/// Appends the AMQP encoding of a value that the stand-in has built.
pub fn encode(out: &mut Vec<u8>, value: &impl Serialize) {
    let mut serializer = serde_amqp::ser::Serializer::new(out);
    value.serialize(&mut serializer).expect("AMQP's own types can be written to memory");
}

/// Splits `bytes` into sections, each with its descriptor code.
fn split_sections(mut bytes: &[u8]) -> Result<Vec<(u8, &[u8])>> {
    let mut sections = Vec::new();
    while !bytes.is_empty() {
        let ([0, 0x53, code @ 0x70..=0x78, ..]
        | [0, 0x80, 0, 0, 0, 0, 0, 0, 0, code @ 0x70..=0x78, ..]) = *bytes
        else {
            return Err(DECODE.error("The message has an unknown section."));
        };
        let section;
        (section, bytes) = split_value(bytes)?;
        sections.push((code, section));
    }
    Ok(sections)
}

/// Splits `bytes` into the first encoded value and the remainder.
pub fn split_value(bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    let value = LazyValue::from_reader(&mut SliceReader::new(bytes))?;
    Ok(bytes.split_at(value.as_slice().len()))
}
