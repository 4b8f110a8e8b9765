//! Formats one message as labelled lines.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use super::escape::escape;

#[derive(Default)]
pub(crate) struct Fields(String);

impl Fields {
    /// Adds a line, unless `value` is `None` or empty.
    pub(crate) fn add<'a>(&mut self, name: &str, value: impl Into<Option<&'a str>>) {
        if let Some(value) = value.into().filter(|value| !value.is_empty()) {
            let _ = writeln!(self.0, "{name:16}{}", escape(value));
        }
    }

    pub(crate) fn text(&self) -> &str {
        &self.0
    }
}

#[derive(Serialize)]
pub(crate) enum Body<'a> {
    #[serde(rename = "body")]
    Text(&'a str),
    #[serde(rename = "body_base64")]
    Binary(String),
}

impl<'a> Body<'a> {
    pub(crate) fn from_bytes(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes)
            .map_or_else(|_| Self::Binary(BASE64_STANDARD.encode(bytes)), Self::Text)
    }

    /// Labels every line, so that body text cannot be mistaken for a field of the next message.
    pub(crate) fn append_to(&self, fields: &mut Fields) {
        match self {
            Self::Text("") => fields.add("body", "(empty)"),
            Self::Text(text) => text.lines().for_each(|line| fields.add("body", line)),
            Self::Binary(base64) => fields.add("body (base64)", base64.as_str()),
        }
    }
}
