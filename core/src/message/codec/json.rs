use std::cell::Cell;

use encoding_rs::UTF_8;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    charset,
    definition::{Codec, CodecError},
    json_error::{describe_binary_format, describe_error},
};

const MAX_BUFFER_BYTES: usize = 64 << 10;

thread_local! {
    /// Serializing into this buffer first gives each body one allocation, of its exact size.
    static ENCODE_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// The default codec. It writes UTF-8, and reads the charset that the content type names.
#[derive(Clone, Copy, Debug)]
pub struct Json;

impl Codec for Json {
    const CONTENT_TYPE: &'static str = "application/json";

    fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError> {
        let mut buffer = ENCODE_BUFFER.take();
        serde_json::to_writer(&mut buffer, value)
            .map_err(|error| CodecError::new(error.to_string()))?;
        if buffer.len() > MAX_BUFFER_BYTES {
            buffer.shrink_to_fit();
            return Ok(buffer);
        }
        let body = buffer.clone();
        buffer.clear();
        ENCODE_BUFFER.set(buffer);
        Ok(body)
    }

    fn decode<T: DeserializeOwned>(
        body: &[u8],
        content_type: Option<&str>,
    ) -> Result<T, CodecError> {
        let (text, charset, is_malformed) =
            content_type.and_then(charset::parse_content_type).unwrap_or(UTF_8).decode(body);
        let cause = if is_malformed {
            format!("the body is not {} text; name its charset in the content type", charset.name())
        } else {
            match serde_json::from_str(&text) {
                Ok(value) => return Ok(value),
                Err(error) => describe_error::<T>(&text, &error),
            }
        };
        Err(CodecError::new(describe_binary_format(body).unwrap_or(cause)))
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    struct Order {
        name: String,
        cents: u64,
        kind: Option<Kind>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    enum Kind {
        Gift,
    }

    const UTF8_BODY: &str = r#"{"name":"Zoë","cents":1,"extra":[{}]}"#;

    #[test]
    fn a_body_with_a_byte_order_mark_or_a_named_charset_decodes_like_utf8() {
        let utf16: Vec<u8> = UTF8_BODY.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1: Vec<u8> = UTF8_BODY.chars().map(|character| character as u8).collect();
        let bodies = [
            (UTF8_BODY.into(), None),
            (format!("\u{feff}{UTF8_BODY}\r\n").into(), Some("application/json")),
            (UTF8_BODY.into(), Some("Application/JSON; Charset=\"UTF-8\"")),
            (UTF8_BODY.into(), Some("not a content type")),
            ([&[0xff, 0xfe], &utf16[..]].concat(), None),
            (utf16, Some("application/json; charset=utf-16")),
            (latin1, Some("text/plain;charset=ISO-8859-1")),
        ];
        for (body, content_type) in bodies {
            let order: Order = Json::decode(&body, content_type).unwrap();
            assert_eq!(order, Order { name: "Zoë".into(), cents: 1, kind: None });
        }
    }

    #[test]
    fn an_error_names_the_cause_and_never_a_value() {
        let bodies: [(&[u8], &str); 6] = [
            (br#"{"name":"a","cents":"SECRET"}"#, "expected u64 at line 1"),
            (br#"{"name":"a","cents":"x, expected SECRET"}"#, "expected u64"),
            (br#"{"name":"a","cents":1,"kind":"SECRET"}"#, "expected `Gift`"),
            (br#"{"name":"SECRET"}"#, "missing field `cents`"),
            (br#"{"name":"SECRET"#, "EOF"),
            (b"{\"name\":\"SECRET\xeb\"}", "not UTF-8"),
        ];
        for (body, cause) in bodies {
            let error = Json::decode::<Order>(body, None).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("SECRET"), "{error}");
        }
    }

    #[test]
    fn deep_nesting_is_an_error_and_not_a_stack_overflow() {
        let error = Json::decode::<serde_json::Value>(&b"[".repeat(100_000), None).unwrap_err();
        assert!(error.to_string().contains("recursion limit"));
    }
}
