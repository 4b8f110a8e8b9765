//! Converts envelopes to Kafka records and back.

use std::{
    borrow::Cow,
    panic::AssertUnwindSafe,
    time::{SystemTime, UNIX_EPOCH},
};

use rdkafka::{
    Message,
    message::{Header, Headers, OwnedHeaders},
};
use surebus_core::{
    Codec, HeaderValue, Json,
    transport::{Bytes, Envelope, TransportError},
};

const PROPERTY_HEADERS: [&str; 5] =
    ["message-id", "message-type", "content-type", "correlation-id", "reply-to"];

/// Holds a key that is not UTF-8, or the original key of a parked record.
const KEY_HEADER: &str = "surebus-kafka-key";
/// Marks a null value, which a compacted topic would treat as a tombstone.
const NULL_VALUE_HEADER: &str = "surebus-kafka-null-value";
/// The number of headers that were dropped because their names are not UTF-8.
const UNREADABLE_COUNT_HEADER: &str = "surebus-kafka-unreadable-headers";

/// The maximum framing overhead of one header.
const FRAMING_BYTES: usize = 10;

/// Whether a record's key is the message's key, or a generated id that identifies the parked
/// record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeySource {
    Message,
    ParkId,
}

#[derive(Default)]
pub(crate) struct Record<'a> {
    pub(crate) key: Option<Cow<'a, [u8]>>,
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) headers: Option<OwnedHeaders>,
    /// An upper bound of the record's size on the wire.
    pub(crate) bytes: usize,
}

impl Record<'_> {
    fn add_header(&mut self, name: &str, value: Option<&[u8]>) {
        self.bytes += name.len() + value.map_or(0, <[u8]>::len) + FRAMING_BYTES;
        let headers = self.headers.take().unwrap_or_default();
        self.headers = Some(headers.insert(Header { key: name, value }));
    }
}

pub(crate) fn encode_record(
    envelope: &Envelope,
    key_source: KeySource,
) -> Result<Record<'_>, TransportError> {
    let mut record = Record { value: Some(&envelope.body), ..Record::default() };
    let mut key = envelope.key.as_deref().filter(|key| !key.is_empty()).map(str::as_bytes);
    for (name, value) in &envelope.headers {
        let is_reserved =
            matches!(value, HeaderValue::Text(_)) && PROPERTY_HEADERS.contains(&name.as_str());
        if is_reserved || name.contains('\0') {
            return Err(TransportError::refused(format!(
                "{name:?} cannot name a header on Kafka; use another name"
            )));
        }
        match name.as_str() {
            KEY_HEADER => key = split_header_values(value).last().flatten().or(key),
            NULL_VALUE_HEADER if key_source == KeySource::Message => {
                record.value.take_if(|body| body.is_empty());
            }
            name => split_header_values(value).for_each(|value| record.add_header(name, value)),
        }
    }
    let properties = [
        envelope.id.as_ref().map(|id| id.as_str()),
        envelope.message_type.as_deref(),
        envelope.content_type.as_deref(),
        envelope.correlation_id.as_deref(),
        envelope.reply_to.as_deref(),
    ];
    for (name, text) in PROPERTY_HEADERS.into_iter().zip(properties) {
        if text.is_some() && text != envelope.header(name) {
            record.add_header(name, text.map(str::as_bytes));
        }
    }
    match key_source {
        KeySource::Message => record.key = key.map(Cow::Borrowed),
        KeySource::ParkId => {
            if key.is_some() {
                record.add_header(KEY_HEADER, key);
            }
            record.key = Some(String::from(surebus_core::MessageId::fresh()).into_bytes().into());
        }
    }
    record.bytes += envelope.body.len() + record.key.as_ref().map_or(0, |key| key.len());
    Ok(record)
}

pub(crate) fn decode_record(record: &impl Message, key_source: KeySource) -> Envelope {
    let body = Bytes::copy_from_slice(record.payload().unwrap_or_default());
    let mut envelope = Envelope { body, ..Envelope::default() };
    // A property nearly always has one UTF-8 value, which is borrowed. Any other is also kept as a
    // header.
    let mut properties: [Option<&str>; 5] = Default::default();
    let mut key = record.key().filter(|_| key_source == KeySource::Message);
    let mut unreadable_count = 0;
    let headers = record.headers();
    for index in 0..headers.map_or(0, Headers::count) {
        // rdkafka panics on a name that is not UTF-8, and has no fallible accessor.
        let header = std::panic::catch_unwind(AssertUnwindSafe(|| headers?.try_get(index)));
        let Ok(Some(Header { key: name, value })) = header else {
            unreadable_count += 1;
            continue;
        };
        if name == KEY_HEADER {
            key = if key_source == KeySource::ParkId { value } else { key };
            continue;
        }
        let mut previous = envelope.headers.remove(name);
        if let Some(index) = PROPERTY_HEADERS.iter().position(|property| *property == name) {
            let text = value.and_then(|value| str::from_utf8(value).ok());
            let previous_text = std::mem::replace(&mut properties[index], text);
            previous = previous.or(previous_text.map(Into::into));
            if text.is_some() && previous.is_none() {
                continue;
            }
        }
        envelope.headers.insert(name.to_owned(), append_header_value(previous, value));
    }

    let [id, message_type, content_type, correlation_id, reply_to] = properties;
    envelope.id = id.map(Into::into);
    envelope.message_type = message_type.map(|name| name.to_owned().into());
    envelope.content_type = content_type.map(|name| match name {
        Json::CONTENT_TYPE => Json::CONTENT_TYPE.into(),
        other => other.to_owned().into(),
    });
    envelope.correlation_id = correlation_id.map(Into::into);
    envelope.reply_to = reply_to.map(Into::into);

    match key.map(|bytes| (append_header_value(None, Some(bytes)), bytes)) {
        Some((HeaderValue::Text(key), _)) if !key.is_empty() => envelope.key = Some(key),
        Some((other, bytes)) => {
            // Ordering uses the escaped text, and a copy uses the original bytes.
            envelope.key = (!bytes.is_empty()).then(|| bytes.escape_ascii().to_string());
            envelope.headers.insert(KEY_HEADER.into(), other);
        }
        None => {}
    }
    if record.payload().is_none() {
        envelope.headers.insert(NULL_VALUE_HEADER.into(), "true".into());
    } else if key_source == KeySource::Message && !envelope.headers.is_empty() {
        envelope.headers.remove(NULL_VALUE_HEADER);
    }
    if unreadable_count > 0 {
        envelope
            .headers
            .insert(UNREADABLE_COUNT_HEADER.into(), unreadable_count.to_string().into());
    }
    envelope
}

/// Appends `value` to a header. As in Kafka's Java client, the last value is the header's text.
///
/// Anything except a single UTF-8 value is encoded as its values in order, each prefixed by its
/// length, which is -1 for null.
fn append_header_value(previous: Option<HeaderValue>, value: Option<&[u8]>) -> HeaderValue {
    let text = value.and_then(|value| str::from_utf8(value).ok()).map(str::to_owned);
    let push = |mut encoded: Vec<u8>, value: Option<&[u8]>| {
        let length = value.and_then(|value| i32::try_from(value.len()).ok()).unwrap_or(-1);
        encoded.extend(length.to_be_bytes().iter().chain(value.unwrap_or_default()));
        encoded
    };
    let (encoded, text) = match (previous, text) {
        (None, Some(text)) => return HeaderValue::Text(text),
        (None, None) => (Vec::new(), None),
        (Some(HeaderValue::Text(first)), text) => (push(Vec::new(), Some(first.as_bytes())), text),
        (Some(HeaderValue::Other { encoded, .. }), text) => (encoded.into(), text),
    };
    HeaderValue::Other { text, encoded: push(encoded, value).into() }
}

fn split_header_values(header: &HeaderValue) -> impl Iterator<Item = Option<&[u8]>> {
    let (single, mut rest) = match header {
        HeaderValue::Text(text) => (Some(Some(text.as_bytes())), &[][..]),
        HeaderValue::Other { encoded, .. } => (None, &encoded[..]),
    };
    single.into_iter().chain(std::iter::from_fn(move || {
        let remaining = std::mem::take(&mut rest);
        let split = remaining.split_first_chunk().and_then(|(length, after)| {
            match i32::from_be_bytes(*length) {
                -1 => Some((None, after)),
                length => after
                    .split_at_checked(length.try_into().ok()?)
                    .map(|(value, after)| (Some(value), after)),
            }
        });
        // A value that another transport encoded is passed through unchanged.
        let (value, after) = split.or((!remaining.is_empty()).then_some((Some(remaining), &[])))?;
        rest = after;
        Some(value)
    }))
}

/// Converts `time` to a Kafka timestamp: milliseconds since the Unix epoch.
pub(crate) fn to_epoch_millis(time: SystemTime) -> i64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, sample::select};
    use rdkafka::{Timestamp, message::OwnedMessage};

    use super::*;

    fn to_message(record: Record<'_>) -> OwnedMessage {
        let (value, key) = (record.value.map(Into::into), record.key.map(Into::into));
        OwnedMessage::new(value, key, "t".into(), Timestamp::NotAvailable, 0, 0, record.headers)
    }

    fn sort_headers(message: &OwnedMessage) -> Vec<Header<'_, &[u8]>> {
        let mut headers: Vec<_> = message.headers().into_iter().flat_map(Headers::iter).collect();
        headers.sort_by_key(|header| header.key);
        headers
    }

    fn arbitrary_bytes() -> impl Strategy<Value = Option<Vec<u8>>> {
        option::of(prop_oneof![vec(any::<u8>(), 0..6), "[a-c]{0,2}".prop_map(Into::into)])
    }

    proptest! {
        #![proptest_config(crate::fuzz::build_seeded_config())]

        #[test]
        fn any_record_is_unchanged_by_parking_and_replay(
            key in arbitrary_bytes(),
            value in arbitrary_bytes(),
            header_values in vec((select(vec!["a", "b", "", "message-id", "reply-to"]), arbitrary_bytes()), 0..8),
        ) {
            let key = key.map(Cow::Owned);
            let mut original = Record { key, value: value.as_deref(), ..Record::default() };
            header_values.iter().for_each(|(name, value)| original.add_header(name, value.as_deref()));
            let original = to_message(original);

            let parked = to_message(encode_record(&decode_record(&original, KeySource::Message), KeySource::ParkId).unwrap());
            prop_assert!(parked.payload().is_some() && parked.key().unwrap().len() == 36);
            let replayed = to_message(encode_record(&decode_record(&parked, KeySource::ParkId), KeySource::Message).unwrap());
            prop_assert_eq!((replayed.key(), replayed.payload()), (original.key(), original.payload()));
            prop_assert_eq!(sort_headers(&replayed), sort_headers(&original));
        }
    }

    #[test]
    fn a_header_with_the_name_of_a_property_is_refused() {
        let headers = [("message-id".to_owned(), "forged".into())].into();
        let error =
            encode_record(&Envelope { headers, ..Envelope::default() }, KeySource::Message).err();
        assert!(error.unwrap().to_string().contains("\"message-id\" cannot name a header"));
    }
}
