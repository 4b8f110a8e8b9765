//! Reads a file or standard input.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Read},
    path::Path,
};

use bytes::Bytes;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::error::{CliError, CliResult, Exit};

/// The maximum input size. Input is held in memory, because all of it is validated before use.
pub(crate) const MAX_INPUT_MEBIBYTES: u64 = 256;
const MAX_VALUES: usize = 1_000_000;

pub(crate) struct Input {
    name: String,
    pub(crate) bytes: Bytes,
}

/// One JSON value with its original bytes, and the input line on which it starts.
pub(crate) struct JsonValue {
    pub(crate) line: usize,
    pub(crate) json: Bytes,
}

impl Input {
    /// Reads the file at `path`, or standard input if `path` is `-`.
    pub(crate) fn read(path: &Path) -> CliResult<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let (mut bytes, max_bytes) = (Vec::new(), MAX_INPUT_MEBIBYTES << 20);
        let read_result = match is_stdin {
            true => io::stdin().take(max_bytes + 1).read_to_end(&mut bytes),
            false => {
                File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
            }
        };
        let input = Self { name, bytes: bytes.into() };
        match read_result {
            Err(error) => Err(input.usage_error(format_args!("cannot read the input: {error}"))),
            Ok(length) if length as u64 > max_bytes => Err(input.usage_error(format_args!(
                "the input is over the limit of {MAX_INPUT_MEBIBYTES} MiB; split it"
            ))),
            Ok(_) => Ok(input),
        }
    }

    pub(crate) fn decode_text(&self) -> CliResult<String> {
        match encoding_rs::UTF_8.decode(&self.bytes) {
            (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
            _ => Err(self.usage_error(
                "the input is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8",
            )),
        }
    }

    /// Parses JSON or JSON Lines. With `split`, the input must be one array, and its elements are
    /// returned.
    pub(crate) fn parse_values(&self, split: bool) -> CliResult<Vec<JsonValue>> {
        let text = Bytes::from(self.decode_text()?);
        let values = self.slice_values(&text, false)?;
        let values = match &values[..] {
            [only] if split && only.json.starts_with(b"[") => self.slice_values(&text, true)?,
            _ if split => {
                return Err(self.usage_error("the input is not one array; omit --array split"));
            }
            _ => values,
        };
        if values.is_empty() {
            Err(self.usage_error("the input has no messages"))
        } else {
            Ok(values)
        }
    }

    pub(crate) fn usage_error(&self, cause: impl Display) -> CliError {
        Exit::Usage.with_message(format_args!("{}: {cause}", self.name))
    }

    /// Returns each value as a slice of `text`, because parsing and reserializing could round its
    /// numbers.
    fn slice_values(&self, text: &Bytes, in_array: bool) -> CliResult<Vec<JsonValue>> {
        let (mut values, mut line, mut counted_offset) = (Vec::new(), 1, 0);
        let mut record_value = |json: &RawValue| {
            let json = text.slice_ref(json.get().as_bytes());
            let start = json.as_ptr().addr() - text.as_ptr().addr();
            line += text[counted_offset..start].iter().filter(|byte| **byte == b'\n').count();
            counted_offset = start;
            values.push(JsonValue { line, json });
            values.len() <= MAX_VALUES
        };
        let mut parser = serde_json::Deserializer::from_slice(text);
        let parsed = if in_array {
            parser.deserialize_seq(ElementVisitor(&mut record_value))
        } else {
            let mut results = parser.into_iter().map(|value| value.map(&mut record_value));
            results
                .find(|should_continue| !matches!(should_continue, Ok(true)))
                .transpose()
                .map(drop)
        };
        if values.len() > MAX_VALUES {
            return Err(self
                .usage_error(format_args!("the input has over {MAX_VALUES} messages; split it")));
        }
        parsed.map_err(|error| {
            self.usage_error(format_args!("the input is not JSON or JSON Lines: {error}"))
        })?;
        Ok(values)
    }
}

/// Calls a function with each element of an array, until the function returns `false`.
struct ElementVisitor<F>(F);

impl<'de, F: FnMut(&RawValue) -> bool> Visitor<'de> for ElementVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while elements.next_element()?.is_some_and(&mut self.0) {}
        Ok(())
    }
}
