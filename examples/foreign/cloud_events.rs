//! CloudEvents 1.0, in binary mode and in structured mode with the JSON format.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::value::RawValue;
use surebus::{Codec, CodecError, Json, Translation, transport::Envelope};

/// Attribute name prefixes: for Kafka, for RabbitMQ, and the two for AMQP 1.0.
const PREFIXES: [&str; 4] = ["ce_", "ce-", "cloudEvents_", "cloudEvents:"];

#[derive(Deserialize)]
struct Structured {
    id: String,
    source: String,
    r#type: String,
    datacontenttype: Option<String>,
    /// Unparsed, so that numbers reach the handler without loss of precision.
    data: Option<Box<RawValue>>,
    data_base64: Option<String>,
}

/// The `translate` hook. A message that is not a CloudEvent is left unchanged.
pub fn translate(message: &Envelope) -> Result<Translation, CodecError> {
    let content_type = message.content_type.as_deref().unwrap_or_default();
    if content_type.to_ascii_lowercase().starts_with("application/cloudevents") {
        return translate_structured(Json::decode(&message.body, Some(content_type))?);
    }
    let attribute =
        |name| PREFIXES.iter().find_map(|prefix| message.header(&format!("{prefix}{name}")));
    match ["specversion", "id", "source", "type"].map(attribute) {
        [None, ..] => Ok(Translation::new()),
        [_, Some(id), Some(source), Some(message_type)] => {
            Ok(build_translation(id, source, message_type))
        }
        _ => {
            Err(CodecError::new("the CloudEvent is missing its `id`, `source` or `type` attribute"))
        }
    }
}

fn translate_structured(event: Structured) -> Result<Translation, CodecError> {
    let body = match (event.data, event.data_base64) {
        (_, Some(encoded)) => BASE64_STANDARD
            .decode(encoded)
            .map_err(|_| CodecError::new("the CloudEvent's `data_base64` is not Base64"))?,
        (data, None) => data.as_deref().map_or("null", RawValue::get).into(),
    };
    let content_type = event.datacontenttype.unwrap_or_else(|| Json::CONTENT_TYPE.into());
    Ok(build_translation(&event.id, &event.source, &event.r#type)
        .content_type(content_type)
        .body(body))
}

/// An event id is unique only within its source. The source is a URI, so a space is a safe
/// separator.
fn build_translation(id: &str, source: &str, message_type: &str) -> Translation {
    Translation::new().id(format!("{source} {id}")).message_type(message_type)
}
