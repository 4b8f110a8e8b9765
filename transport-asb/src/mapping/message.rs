//! Maps the fields of an envelope to the sections of an AMQP message, and back.

use std::{
    borrow::Cow,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use fe2o3_amqp::types::{
    messaging::{
        ApplicationProperties, Body, Header, Message, MessageAnnotations, MessageId, Properties,
        annotations::OwnedKey,
    },
    primitives::{SimpleValue, Symbol, Timestamp},
};
use serde_amqp::{Value, lazy::LazyValue};
use surebus_core::{
    HeaderValue,
    transport::{
        Envelope, Outgoing,
        header_names::{AMQP_BODY, AMQP_CONTENT_ENCODING, KEY, ORIGINAL_PREFIX},
    },
};
use uuid::Uuid;

use super::values::{
    build_typed_header, format_message_id, read_body, read_value, try_decode, write_body,
    write_value,
};

pub(crate) type AmqpMessage = Message<Body<LazyValue>>;

pub(crate) const ID_HEADER: &str = "surebus-id";

/// The prefix of headers that carry AMQP fields which neither the bus nor the service interprets. A
/// copy has them in their original fields again.
pub(crate) const AMQP_PREFIX: &str = "surebus-amqp-";
const AMQP_CORRELATION_ID: &str = "surebus-amqp-correlation-id";
const AMQP_REPLY_TO_GROUP_ID: &str = "surebus-amqp-reply-to-group-id";
const AMQP_TO: &str = "surebus-amqp-to";
const PASS_THROUGH_HEADERS: [&str; 5] =
    [AMQP_BODY, AMQP_CONTENT_ENCODING, AMQP_CORRELATION_ID, AMQP_REPLY_TO_GROUP_ID, AMQP_TO];

/// The maximum length of a message id or a session id.
const MAX_ID_BYTES: usize = 128;

/// The properties that the service assigns to a stored message.
#[derive(Clone, Copy, Default)]
pub(crate) struct BrokerProperties {
    pub(crate) sequence: i64,
    pub(crate) enqueued_at: Option<SystemTime>,
    pub(crate) locked_until: Option<SystemTime>,
    pub(crate) is_scheduled: bool,
    pub(crate) prior_deliveries: u32,
}

pub(crate) fn to_amqp_message(message: &Outgoing) -> AmqpMessage {
    let envelope = &*message.envelope;
    let generate_id = || Uuid::now_v7().to_string();
    let id = envelope.id.as_ref().map_or_else(generate_id, ToString::to_string);
    let application_headers =
        envelope.headers.iter().filter(|(name, _)| !PASS_THROUGH_HEADERS.contains(&name.as_str()));
    let mut headers = ApplicationProperties(
        application_headers.map(|(name, value)| (name.clone(), write_value(value))).collect(),
    );

    let key = envelope.key.as_deref().filter(|key| !key.is_empty());
    let session_id = to_session_id(key.unwrap_or(&id)).to_owned();
    if let Some(key) =
        envelope.key.as_ref().filter(|key| **key != session_id || session_id == to_session_id(&id))
    {
        headers.insert(KEY.into(), key.as_str().into());
    }
    // Duplicate detection would drop a copy that had the id of the original.
    let broker_id = if message.is_copy || id.len() > MAX_ID_BYTES {
        headers.insert(ID_HEADER.into(), id.into());
        generate_id()
    } else {
        id
    };
    let typed_correlation = match envelope.headers.get(AMQP_CORRELATION_ID) {
        Some(HeaderValue::Other { encoded, .. }) => try_decode(encoded),
        _ => None,
    };
    let properties = Properties {
        message_id: Some(MessageId::String(broker_id)),
        subject: envelope.message_type.as_deref().map(Into::into),
        content_type: envelope.content_type.as_deref().map(Symbol::from),
        correlation_id: typed_correlation
            .or(envelope.correlation_id.clone().map(MessageId::String)),
        reply_to: envelope.reply_to.clone(),
        group_id: Some(session_id),
        to: envelope.header(AMQP_TO).map(Into::into),
        content_encoding: envelope.header(AMQP_CONTENT_ENCODING).map(Symbol::from),
        reply_to_group_id: envelope.header(AMQP_REPLY_TO_GROUP_ID).map(Into::into),
        ..Properties::default()
    };
    // Rounded up to a millisecond, so that the message is never early.
    let to_enqueue_time =
        |delay| to_timestamp(SystemTime::now() + delay + Duration::from_micros(999));
    Message {
        header: Some(Header { durable: true, ..Header::default() }),
        delivery_annotations: None,
        message_annotations: message.delay.map(|delay| {
            MessageAnnotations::builder()
                .insert("x-opt-scheduled-enqueue-time", to_enqueue_time(delay))
                .build()
        }),
        properties: Some(properties),
        application_properties: Some(headers).filter(|headers| !headers.is_empty()),
        body: write_body(&envelope.body, envelope.header(AMQP_BODY)),
        footer: None,
    }
}

pub(crate) fn from_amqp_message(message: AmqpMessage) -> (Envelope, BrokerProperties) {
    let header = message.header.unwrap_or_default();
    let broker_properties = BrokerProperties {
        prior_deliveries: header.delivery_count,
        ..read_broker_properties(&message.message_annotations.unwrap_or_default())
    };
    let (properties, (body, body_type)) =
        (message.properties.unwrap_or_default(), read_body(message.body));
    let mut envelope = Envelope {
        id: properties.message_id.as_ref().map(|id| format_message_id(id).into()),
        message_type: properties.subject.map(Cow::Owned),
        content_type: properties.content_type.map(|symbol| symbol.into_inner().into()),
        correlation_id: properties.correlation_id.as_ref().map(format_message_id),
        reply_to: properties.reply_to,
        body,
        ..Envelope::default()
    };
    for (name, value) in message.application_properties.unwrap_or_default().0 {
        match (name.as_str(), value) {
            (ID_HEADER, SimpleValue::String(id)) if !id.is_empty() => envelope.id = Some(id.into()),
            (KEY, SimpleValue::String(key)) => envelope.key = Some(key),
            (ID_HEADER | KEY, _) => {}
            (name, _) if PASS_THROUGH_HEADERS.contains(&name) => {}
            (_, value) => drop(envelope.headers.insert(name, read_value(value))),
        }
    }
    let default_session_id = envelope.id.as_ref().map(|id| to_session_id(id.as_str()));
    let session_id =
        properties.group_id.filter(|id| !id.is_empty() && Some(&**id) != default_session_id);
    envelope.key = envelope.key.or(session_id);

    if let Some(id) = properties.correlation_id.filter(|id| !matches!(id, MessageId::String(_))) {
        envelope.headers.insert(AMQP_CORRELATION_ID.into(), build_typed_header(None, &id));
    }
    let optional_headers = [
        ("", AMQP_BODY, body_type.map(Into::into)),
        ("", AMQP_TO, properties.to),
        ("", AMQP_CONTENT_ENCODING, properties.content_encoding.map(Symbol::into_inner)),
        ("", AMQP_REPLY_TO_GROUP_ID, properties.reply_to_group_id),
        // The service sets the maximum value on a message that does not expire.
        (
            ORIGINAL_PREFIX,
            "ttl",
            header.ttl.filter(|ttl| *ttl < u32::MAX).map(|ttl| ttl.to_string()),
        ),
    ];
    for (prefix, name, value) in optional_headers {
        if let Some(value) = value {
            envelope.headers.insert(format!("{prefix}{name}"), value.into());
        }
    }
    (envelope, broker_properties)
}

pub(crate) fn read_broker_properties(annotations: &MessageAnnotations) -> BrokerProperties {
    const SCHEDULED: i32 = 2;
    let mut broker_properties = BrokerProperties::default();
    for (name, value) in annotations.iter() {
        let OwnedKey::Symbol(name) = name else { continue };
        match (name.as_str(), value) {
            ("x-opt-sequence-number", Value::Long(sequence)) => {
                broker_properties.sequence = *sequence
            }
            ("x-opt-enqueued-time", time) => broker_properties.enqueued_at = read_timestamp(time),
            ("x-opt-locked-until", time) => broker_properties.locked_until = read_timestamp(time),
            ("x-opt-message-state", Value::Int(state)) => {
                broker_properties.is_scheduled = *state == SCHEDULED
            }
            _ => {}
        }
    }
    broker_properties
}

pub(crate) fn to_timestamp(time: SystemTime) -> Timestamp {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    Timestamp::from_milliseconds(since_epoch.as_millis().try_into().unwrap_or(i64::MAX))
}

pub(crate) fn read_timestamp(value: &Value) -> Option<SystemTime> {
    let Value::Timestamp(time) = value else { return None };
    UNIX_EPOCH.checked_add(Duration::from_millis(time.milliseconds().try_into().ok()?))
}

fn to_session_id(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_ID_BYTES)]
}
