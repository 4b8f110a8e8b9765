//! Converts between envelopes and AMQP properties.

use std::borrow::Cow;

use amq_protocol_types::{generation::gen_value, parsing::parse_value};
use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable, ShortString},
};
use surebus_core::{
    HeaderValue,
    transport::{
        Envelope, TransportError,
        header_names::{AMQP_CONTENT_ENCODING, KEY, ORIGINAL_PREFIX},
    },
};

use crate::client::to_short_string;

const PERSISTENT: u8 = 2;
const DELIVERY_COUNT: &str = "x-delivery-count";

/// Properties that neither the bus nor the broker interprets become headers on receipt, and
/// properties again on a copy. `AMQP_CONTENT_ENCODING` is one too.
const AMQP_TIMESTAMP: &str = "surebus-amqp-timestamp";
const AMQP_APP_ID: &str = "surebus-amqp-app-id";

/// Whether RabbitMQ routes, counts or delays by this header.
fn is_broker_header(header: &str) -> bool {
    matches!(header, "CC" | "BCC" | "x-death" | "x-delay" | "x-acquired-count" | DELIVERY_COUNT)
        || header == "x-opt-delivery-time"
        || header.starts_with("x-first-death-")
        || header.starts_with("x-last-death-")
}

/// The broker also routes the message to `bcc_queue`, if that exists, and strips the header.
pub(crate) fn to_properties(
    envelope: &Envelope,
    bcc_queue: Option<String>,
) -> Result<BasicProperties, TransportError> {
    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let string_properties: [(Option<&str>, Setter); 5] = [
        (envelope.id.as_ref().map(|id| id.as_str()), BasicProperties::with_message_id),
        (envelope.message_type.as_deref(), BasicProperties::with_type),
        (envelope.content_type.as_deref(), BasicProperties::with_content_type),
        (envelope.correlation_id.as_deref(), BasicProperties::with_correlation_id),
        (envelope.reply_to.as_deref(), BasicProperties::with_reply_to),
    ];
    let mut properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
    for (text, set) in string_properties {
        if let Some(text) = text {
            properties = set(properties, to_short_string(text)?);
        }
    }

    let mut table = FieldTable::default();
    for (name, value) in &envelope.headers {
        if is_broker_header(name) {
            return Err(TransportError::refused(format!(
                "RabbitMQ acts on the header {name:?}; use another name"
            )));
        }
        // An external producer may have set these headers to values that the property cannot hold.
        properties = match (name.as_str(), value.as_str()) {
            (AMQP_CONTENT_ENCODING, Some(text)) if text.len() <= 255 => {
                properties.with_content_encoding(to_short_string(text)?)
            }
            (AMQP_APP_ID, Some(text)) if text.len() <= 255 => {
                properties.with_app_id(to_short_string(text)?)
            }
            (name, text) => {
                match text.filter(|_| name == AMQP_TIMESTAMP).and_then(|text| text.parse().ok()) {
                    Some(timestamp) => properties.with_timestamp(timestamp),
                    None => {
                        table.insert(to_short_string(name)?, write_value(value));
                        properties
                    }
                }
            }
        };
    }
    if let Some(key) = &envelope.key {
        table.insert(KEY.into(), AMQPValue::LongString(key.as_str().into()));
    }
    if let Some(queue) = bcc_queue {
        let queues = vec![AMQPValue::LongString(queue.into())];
        table.insert("BCC".into(), AMQPValue::FieldArray(queues.into()));
    }
    Ok(if table.inner().is_empty() { properties } else { properties.with_headers(table) })
}

/// Returns the envelope, and the number of prior deliveries according to `x-delivery-count`.
pub(crate) fn to_envelope(properties: &BasicProperties, body: Vec<u8>) -> (Envelope, u32) {
    let text =
        |property: &Option<ShortString>| property.as_ref().map(|text| text.as_str().to_owned());
    let mut envelope = Envelope {
        id: properties.message_id().as_ref().map(|id| id.as_str().into()),
        message_type: text(properties.kind()).map(Cow::Owned),
        content_type: text(properties.content_type()).map(Cow::Owned),
        correlation_id: text(properties.correlation_id()),
        reply_to: text(properties.reply_to()),
        body: body.into(),
        ..Envelope::default()
    };

    let (mut delivery_count, mut renamed_headers) = (0, Vec::new());
    for (name, value) in properties.headers().iter().flatten() {
        match (name.as_str(), read_value(value)) {
            (KEY, HeaderValue::Text(key)) => envelope.key = Some(key),
            (name, value) if is_broker_header(name) => {
                if name == DELIVERY_COUNT {
                    delivery_count =
                        value.as_str().and_then(|count| count.parse().ok()).unwrap_or(0);
                }
                renamed_headers.push((
                    ShortString::truncated(format!("{ORIGINAL_PREFIX}{name}")).into(),
                    value,
                ));
            }
            (name, value) => drop(envelope.headers.insert(name.to_owned(), value)),
        }
    }
    // Inserted last, to replace the older values that an earlier copy stored under the same names.
    envelope.headers.extend(renamed_headers);

    let property_headers = [
        ("", AMQP_CONTENT_ENCODING, text(properties.content_encoding())),
        ("", AMQP_APP_ID, text(properties.app_id())),
        ("", AMQP_TIMESTAMP, properties.timestamp().map(|seconds| seconds.to_string())),
        (ORIGINAL_PREFIX, "expiration", text(properties.expiration())),
        (ORIGINAL_PREFIX, "user-id", text(properties.user_id())),
        (ORIGINAL_PREFIX, "priority", properties.priority().map(|priority| priority.to_string())),
    ];
    for (prefix, name, value) in property_headers {
        if let Some(value) = value {
            envelope.headers.insert(format!("{prefix}{name}"), value.into());
        }
    }
    (envelope, delivery_count)
}

/// Records the original exchange and routing key in headers, because a copy is sent directly to a
/// queue. For the bus's own messages one of the two is empty, and nothing is recorded.
pub(crate) fn add_routing_headers(envelope: &mut Envelope, exchange: &str, key: &str) {
    if !exchange.is_empty() && !key.is_empty() {
        for (name, value) in [("exchange", exchange), ("routing-key", key)] {
            envelope.headers.insert(format!("{ORIGINAL_PREFIX}{name}"), value.into());
        }
    }
}

fn read_value(value: &AMQPValue) -> HeaderValue {
    let text = match value {
        AMQPValue::LongString(bytes) => match str::from_utf8(bytes.as_bytes()) {
            Ok(text) => return text.into(),
            Err(_) => None,
        },
        AMQPValue::ShortString(text) => return text.as_str().into(),
        AMQPValue::ByteArray(bytes) => str::from_utf8(bytes.as_slice()).ok().map(str::to_owned),
        AMQPValue::Boolean(scalar) => Some(scalar.to_string()),
        AMQPValue::ShortShortInt(scalar) => Some(scalar.to_string()),
        AMQPValue::ShortShortUInt(scalar) => Some(scalar.to_string()),
        AMQPValue::ShortInt(scalar) => Some(scalar.to_string()),
        AMQPValue::ShortUInt(scalar) => Some(scalar.to_string()),
        AMQPValue::LongInt(scalar) => Some(scalar.to_string()),
        AMQPValue::LongUInt(scalar) => Some(scalar.to_string()),
        AMQPValue::LongLongInt(scalar) => Some(scalar.to_string()),
        AMQPValue::Timestamp(scalar) => Some(scalar.to_string()),
        AMQPValue::Float(scalar) => Some(scalar.to_string()),
        AMQPValue::Double(scalar) => Some(scalar.to_string()),
        AMQPValue::DecimalValue(_)
        | AMQPValue::FieldArray(_)
        | AMQPValue::FieldTable(_)
        | AMQPValue::Void => None,
    };
    let encoded =
        gen_value(value)(Vec::new().into()).map(|written| written.write).unwrap_or_default();
    HeaderValue::Other { text, encoded: encoded.into() }
}

fn write_value(value: &HeaderValue) -> AMQPValue {
    match value {
        HeaderValue::Text(text) => AMQPValue::LongString(text.as_str().into()),
        HeaderValue::Other { encoded, .. } => match parse_value(&encoded[..]) {
            Ok(([], value)) => value,
            _ => AMQPValue::ByteArray(encoded[..].into()),
        },
    }
}
