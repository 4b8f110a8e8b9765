//! Converts between a message and an outbox row. Rows are stored, so the format is frozen.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use crate::{
    message::{Envelope, FAULT_SUFFIX, Name, generate_owner_id},
    store::{NewRow, OutboxRecord},
    transport::{ExchangeRoute, Outgoing, QueueKind, Route},
};

const VERSION: u32 = 1;

/// The fields of a message besides its id, key and body.
#[derive(Serialize, Deserialize)]
struct StoredEnvelope<'a> {
    version: u32,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    message_type: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    correlation_id: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<Cow<'a, str>, Cow<'a, str>>,
}

/// The token is random, so that one from a rolled-back transaction cancels nothing. It has 53 bits,
/// which every JSON parser preserves.
pub(crate) fn generate_cancellation_token() -> u64 {
    generate_owner_id().cast_unsigned() >> 11
}

pub(crate) fn build_row(message: &Outgoing, token: Option<u64>) -> NewRow {
    let envelope = &*message.envelope;
    let headers = envelope.headers.iter();
    let stored = StoredEnvelope {
        version: VERSION,
        message_type: envelope.message_type.as_deref().map(Cow::from),
        content_type: envelope.content_type.as_deref().map(Cow::from),
        correlation_id: envelope.correlation_id.as_deref().map(Cow::from),
        reply_to: envelope.reply_to.as_deref().map(Cow::from),
        headers: headers
            .filter_map(|(name, value)| Some((name.into(), value.as_str()?.into())))
            .collect(),
    };
    let record = OutboxRecord {
        message_id: message.id().into(),
        destination: match &message.route {
            Route::Endpoint(name, _) => format!("endpoint:{name}"),
            Route::Topic(name) => format!("topic:{name}"),
            Route::Reply(address) => format!("reply:{address}"),
            Route::Exchange(exchange) => format!("exchange:{}", exchange.to_text()),
        },
        key: envelope.key.clone(),
        envelope: serde_json::to_string(&stored).unwrap_or_default(),
        body: envelope.body.clone(),
    };
    NewRow { record, delay: message.delay.unwrap_or_default(), ticket: token.map(u64::cast_signed) }
}

impl OutboxRecord {
    /// Decodes the row's message. The error says why this version of the library cannot read it.
    pub fn read(&self) -> Result<Outgoing, String> {
        let describe_error = |cause: &dyn std::fmt::Display| {
            format!(
                "the outbox row cannot be read: {cause}; retry it with the version that wrote it"
            )
        };
        let stored: StoredEnvelope<'static> =
            serde_json::from_str(&self.envelope).map_err(|error| {
                describe_error(&format_args!(
                    "the envelope is malformed at column {}",
                    error.column()
                ))
            })?;
        if stored.version != VERSION {
            return Err(describe_error(&format_args!(
                "the envelope has version {}",
                stored.version
            )));
        }
        let route = parse_route(&self.destination).ok_or_else(|| {
            describe_error(&format_args!("{:?} is not a valid destination", self.destination))
        })?;
        let headers = stored.headers.into_iter().map(|(name, value)| (name.into(), value.into()));
        let envelope = Envelope {
            id: Some(self.message_id.as_str().into()),
            message_type: stored.message_type,
            content_type: stored.content_type,
            correlation_id: stored.correlation_id.map(Into::into),
            reply_to: stored.reply_to.map(Into::into),
            key: self.key.clone(),
            headers: headers.collect(),
            body: self.body.clone(),
        };
        Ok(Outgoing::new(route, envelope))
    }
}

fn parse_route(destination: &str) -> Option<Route> {
    match destination.split_once(':')? {
        ("endpoint", name) => Some(Route::Endpoint(Name::new(name).ok()?, QueueKind::Input)),
        ("topic", name) => Some(Route::Topic(match name.strip_suffix(FAULT_SUFFIX) {
            Some(base_name) => Name::new(base_name).ok()?.with_suffix(FAULT_SUFFIX),
            None => Name::new(name).ok()?,
        })),
        ("exchange", exchange) => Some(Route::Exchange(ExchangeRoute::from_text(exchange)?.into())),
        _ => None,
    }
}
