//! Converts AMQP values and bodies to text and bytes, and losslessly back for a copy.

use fe2o3_amqp::types::{
    messaging::{AmqpSequence, AmqpValue, Batch, Body, Data, MessageId},
    primitives::SimpleValue,
};
use serde::{Deserialize, Serialize};
use serde_amqp::{
    Value,
    lazy::{LazyValue, to_lazy_value},
};
use surebus_core::{HeaderValue, transport::Bytes};

/// Decodes bytes from the wire. Where overflow is checked, as in a debug build, `serde_amqp` panics on
/// a list or a map whose size is too small for its own count.
pub(crate) fn try_decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    std::panic::catch_unwind(|| serde_amqp::from_slice(bytes).ok()).ok().flatten()
}

pub(crate) fn format_value(value: &SimpleValue) -> Option<String> {
    Some(match value {
        SimpleValue::String(value) => value.clone(),
        SimpleValue::Symbol(value) => value.as_str().into(),
        SimpleValue::Binary(value) => str::from_utf8(value).ok()?.into(),
        SimpleValue::Bool(value) => value.to_string(),
        SimpleValue::Ubyte(value) => value.to_string(),
        SimpleValue::Ushort(value) => value.to_string(),
        SimpleValue::Uint(value) => value.to_string(),
        SimpleValue::Ulong(value) => value.to_string(),
        SimpleValue::Byte(value) => value.to_string(),
        SimpleValue::Short(value) => value.to_string(),
        SimpleValue::Int(value) => value.to_string(),
        SimpleValue::Long(value) => value.to_string(),
        SimpleValue::Float(value) => value.to_string(),
        SimpleValue::Double(value) => value.to_string(),
        SimpleValue::Char(value) => value.to_string(),
        SimpleValue::Timestamp(value) => value.milliseconds().to_string(),
        SimpleValue::Uuid(value) => uuid::Uuid::from_bytes(*value.as_inner()).to_string(),
        _ => return None,
    })
}

pub(crate) fn format_message_id(id: &MessageId) -> String {
    match id {
        MessageId::String(value) => value.clone(),
        MessageId::Ulong(value) => value.to_string(),
        MessageId::Uuid(value) => uuid::Uuid::from_bytes(*value.as_inner()).to_string(),
        MessageId::Binary(value) => {
            str::from_utf8(value).map_or_else(|_| hex::encode(value), str::to_owned)
        }
    }
}

pub(crate) fn read_value(value: SimpleValue) -> HeaderValue {
    match value {
        SimpleValue::String(text) => text.into(),
        other => build_typed_header(format_value(&other), &other),
    }
}

pub(crate) fn build_typed_header(text: Option<String>, value: &impl Serialize) -> HeaderValue {
    HeaderValue::Other { text, encoded: serde_amqp::to_vec(value).unwrap_or_default().into() }
}

pub(crate) fn write_value(value: &HeaderValue) -> SimpleValue {
    match value {
        HeaderValue::Text(text) => SimpleValue::String(text.clone()),
        HeaderValue::Other { encoded, .. } => {
            try_decode(encoded).unwrap_or_else(|| SimpleValue::Binary(encoded.to_vec().into()))
        }
    }
}

/// Returns the bytes that a codec reads, and the type of a body that is not made of data sections.
///
/// Values stay encoded, so that deep nesting cannot cause deep recursion.
pub(crate) fn read_body(body: Body<LazyValue>) -> (Bytes, Option<&'static str>) {
    const STRING_CODES: [u8; 2] = [0xa1, 0xb1];
    const BINARY_CODES: [u8; 2] = [0xa0, 0xb0];
    match body {
        Body::Data(sections) => {
            let parts = sections.into_iter().map(|Data(part)| part.into_vec());
            (parts.reduce(|all, part| [all, part].concat()).unwrap_or_default().into(), None)
        }
        Body::Value(AmqpValue(value)) => {
            let encoded = value.into_bytes();
            let code = encoded.first().copied().unwrap_or_default();
            let content = || encoded.slice(encoded.len().min(if code < 0xb0 { 2 } else { 5 })..);
            match code {
                _ if STRING_CODES.contains(&code) => (content(), Some("string")),
                _ if BINARY_CODES.contains(&code) => (content(), Some("binary")),
                _ => (encoded, Some("value")),
            }
        }
        Body::Sequence(sections) => {
            let lists: Vec<_> = sections.into_iter().map(|AmqpSequence(items)| items).collect();
            (serde_amqp::to_vec(&lists).unwrap_or_default().into(), Some("sequence"))
        }
        Body::Empty => (Bytes::new(), None),
    }
}

/// `body_type` is untrusted input, so `bytes` that are not valid for it are sent as a data section.
pub(crate) fn write_body(bytes: &[u8], body_type: Option<&str>) -> Body<LazyValue> {
    let build_body =
        |value: Value| to_lazy_value(&value).ok().map(|lazy| Body::Value(AmqpValue(lazy)));
    let typed_body = match body_type {
        Some("string") => str::from_utf8(bytes).ok().and_then(|text| build_body(text.into())),
        Some("binary") => build_body(Value::Binary(bytes.to_vec().into())),
        Some("value") => decode_single_value(bytes).map(|lazy| Body::Value(AmqpValue(lazy))),
        Some("sequence") => decode_single_value(bytes)
            .and_then(|_| try_decode::<Vec<Vec<LazyValue>>>(bytes))
            .filter(|lists| !lists.is_empty())
            .map(|lists| Body::Sequence(lists.into_iter().map(AmqpSequence).collect())),
        _ => None,
    };
    typed_body.unwrap_or_else(|| Body::Data(Batch::new(vec![Data(bytes.to_vec().into())])))
}

fn decode_single_value(bytes: &[u8]) -> Option<LazyValue> {
    try_decode::<LazyValue>(bytes).filter(|value| value.as_slice() == bytes)
}
