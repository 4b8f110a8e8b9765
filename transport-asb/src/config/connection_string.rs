//! Parses an `sb://` URL or a connection string into the same list of settings.

use percent_encoding::percent_decode_str;
use surebus_core::{
    Error,
    transport::{BrokerUrl, Settings},
};

use crate::error::config_error;

/// The setting names of several words, which are also accepted in the portal's form: `LockDuration`.
const COMPOUND_NAMES: [&str; 15] = [
    "connection_timeout",
    "duplicate_detection",
    "entity_path",
    "idle_timeout",
    "lock_duration",
    "management_endpoint",
    "max_in_flight",
    "max_message_size",
    "max_size_in_megabytes",
    "reply_queue",
    "shared_access_key",
    "shared_access_key_name",
    "shared_access_signature",
    "transport_type",
    "use_development_emulator",
];

/// An error quotes an unknown setting name, and a longer name could be a misplaced key.
const MAX_SETTING_NAME_BYTES: usize = 32;

pub(crate) fn parse_settings(text: &str) -> Result<Settings, Error> {
    let pairs = match text.split_once("://") {
        Some((scheme, _)) if scheme.eq_ignore_ascii_case("sb") => parse_url(text)?,
        _ => parse_pairs(text, ';', str::to_owned)?,
    };
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    Settings::parse("Service Bus", &query)
}

/// Keys are Base64, so `+` is not decoded as a space, and a `/` does not end the key.
fn parse_url(text: &str) -> Result<Vec<(String, String)>, Error> {
    let url = BrokerUrl::split("Service Bus", text)?;
    let decode = |value: &str| percent_decode_str(value).decode_utf8_lossy().into_owned();
    let mut pairs = parse_pairs(url.query, '&', decode)?;
    pairs.push(("endpoint".into(), format!("sb://{}{}", url.host_list, url.path)));
    if let Some((key_name, key)) = url.decode_credentials() {
        pairs.push(("shared_access_key_name".into(), key_name));
        pairs.extend(key.map(|key| ("shared_access_key".into(), key)));
    }
    Ok(pairs)
}

fn parse_pairs(
    text: &str,
    separator: char,
    decode: impl Fn(&str) -> String,
) -> Result<Vec<(String, String)>, Error> {
    let parse_pair = |part: &str| {
        let (name, value) =
            part.split_once('=').filter(|(name, _)| name.len() <= MAX_SETTING_NAME_BYTES)?;
        let name = name.trim().to_ascii_lowercase();
        let known = COMPOUND_NAMES.into_iter().find(|known| known.replace('_', "") == name);
        Some((known.map_or(name, String::from), decode(value.trim())))
    };
    let parts = text.split(separator).map(str::trim).filter(|part| !part.is_empty());
    parts.map(parse_pair).collect::<Option<_>>().ok_or_else(|| {
        config_error(&format!(
            "has a part that is not `name=value`; separate them with `{separator}`"
        ))
    })
}
