//! Describes why a JSON body did not decode. The description is logged, so it has no value of the body.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::field_names::{FieldNames, list_field_names};

const REDACTED: &str = "[redacted]";
const MAX_CAUSE_CHARS: usize = 300;
/// A shorter word occurs within a value by chance.
const MIN_SUBSTRING_BYTES: usize = 4;

/// Names the binary format that `body` starts with, if it is one that wraps JSON.
pub(super) fn describe_binary_format(body: &[u8]) -> Option<String> {
    let (format, fix) = match body {
        [0x1f, 0x8b, ..] => ("compressed with gzip", "decompress it"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("compressed with zstd", "decompress it"),
        [0, 0, _, _, _, ..] => ("a Schema Registry frame", "remove its first 5 bytes"),
        _ => return None,
    };
    Some(format!("the body is {format}, and not JSON text; {fix} in `Endpoint::translate`"))
}

/// Returns the path and the cause of `error`, with which `text` failed to decode as a `T`.
pub(super) fn describe_error<T: DeserializeOwned>(text: &str, error: &serde_json::Error) -> String {
    if !error.is_data() {
        return error.to_string();
    }
    // Tracking the path is slow, so only this second decoding does it.
    let tracked =
        serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(text));
    let path = tracked.err().map_or_else(Vec::new, |error| error.path().iter().cloned().collect());
    let field_names = list_field_names::<T>(&path);

    let (message, position) =
        (error.to_string(), format!(" at line {} column {}", error.line(), error.column()));
    let (message, position) = match message.strip_suffix(&position) {
        Some(message) => (message, position.as_str()),
        None => (message.as_str(), ""),
    };
    let cause = describe_standard_error(message).unwrap_or_else(|| {
        match serde_json::from_str::<Value>(text) {
            Ok(body) => redact_values(message, find_value(&body, &path), &field_names),
            Err(_) => "the type rejects the value".into(),
        }
    });
    match format_path(&path, &field_names) {
        path if path.is_empty() => format!("{cause}{position}"),
        path => format!("field `{path}`: {cause}{position}"),
    }
}

/// Keeps the part of one of serde's own messages that comes from the Rust type.
fn describe_standard_error(message: &str) -> Option<String> {
    if ["missing field `", "duplicate field `"].iter().any(|kind| message.starts_with(kind)) {
        return Some(message.to_owned());
    }
    let kinds =
        ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"];
    let kind = kinds.into_iter().find(|kind| message.starts_with(kind))?;
    let (_, expected) = message.rsplit_once(", expected ")?;
    let has_no_names = message.ends_with("no variants") || message.ends_with("no fields");
    Some(if has_no_names { kind.to_owned() } else { format!("{kind}, expected {expected}") })
}

/// A key of a map is data, and is shown as `*`.
fn format_path(path: &[Segment], field_names: &FieldNames) -> String {
    let segments = path.iter().map(|segment| match segment {
        Segment::Seq { index } => format!("[{index}]"),
        Segment::Map { key: name } | Segment::Enum { variant: name }
            if field_names.contains(name.as_str()) =>
        {
            format!(".{name}")
        }
        _ => ".*".to_owned(),
    });
    segments.collect::<String>().trim_start_matches('.').to_owned()
}

/// The innermost value of `body` that `path` leads to.
fn find_value<'a>(body: &'a Value, path: &[Segment]) -> &'a Value {
    let mut value = body;
    for segment in path {
        let inner = match segment {
            Segment::Seq { index } => value.get(index),
            Segment::Map { key } | Segment::Enum { variant: key } => value.get(key),
            Segment::Unknown => None,
        };
        let Some(inner) = inner else { break };
        value = inner;
    }
    value
}

/// Removes from a type's own error `message` each quoted word, and each word that `value` contains.
fn redact_values(message: &str, value: &Value, field_names: &FieldNames) -> String {
    let mut data = String::new();
    append_data(value, field_names, &mut data);
    let data = data.to_lowercase();
    let is_separator = |character: char| !character.is_alphanumeric();
    let data_words: BTreeSet<_> = data.split(is_separator).collect();

    let message: String = message.chars().take(MAX_CAUSE_CHARS).collect();
    let (mut redacted, mut open_quote) = (String::new(), None);
    for token in message.split_inclusive(is_separator) {
        let word = token.trim_end_matches(is_separator);
        let lowercase = word.to_lowercase();
        let is_data = open_quote.is_some() && !field_names.contains(word)
            || data_words.contains(lowercase.as_str())
            || word.len() >= MIN_SUBSTRING_BYTES && data.contains(&lowercase)
            || word.contains(|character: char| character.is_numeric());
        redacted.push_str(if is_data && !word.is_empty() { REDACTED } else { word });
        let separator = &token[word.len()..];
        redacted.push_str(separator);
        if open_quote == Some(separator) {
            open_quote = None;
        } else if open_quote.is_none() && word.is_empty() && ["\"", "'", "`"].contains(&separator) {
            open_quote = Some(separator);
        }
    }
    redacted
}

/// Appends the scalars of `value` and the keys of its maps to `data`, one on each line.
fn append_data(value: &Value, field_names: &FieldNames, data: &mut String) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| append_data(item, field_names, data)),
        Value::Object(entries) => {
            for (key, entry) in entries {
                if !field_names.contains(key.as_str()) {
                    data.extend([key, "\n"]);
                }
                append_data(entry, field_names, data);
            }
        }
        Value::String(text) => data.extend([text, "\n"]),
        scalar => data.extend([&scalar.to_string(), "\n"]),
    }
}
