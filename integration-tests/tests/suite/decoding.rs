//! The JSON codec's errors for a body that it cannot decode.

use std::collections::HashMap;

use serde::Deserialize;
use surebus::{Codec, Json};
use surebus_integration_tests::assert_contains_all;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "only the decoding errors are read")]
struct Order {
    lines: Option<Vec<Line>>,
    accounts: Option<HashMap<String, Line>>,
    payment: Option<Payment>,
}

#[derive(Debug, Deserialize)]
#[expect(dead_code, reason = "only the decoding errors are read")]
struct Line {
    cents: Option<u64>,
    iban: Option<Iban>,
}

#[derive(Debug, Deserialize)]
#[expect(dead_code, reason = "only the decoding errors are read")]
enum Payment {
    Card { number: u64 },
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
struct Iban;

impl TryFrom<String> for Iban {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (upper, start) = (text.to_uppercase(), &text[..2]);
        Err(format!("{text} has a wrong checksum ({upper}, country '{start}')"))
    }
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "Line")]
struct Refund;

impl TryFrom<Line> for Refund {
    type Error = String;

    fn try_from(line: Line) -> Result<Self, String> {
        Err(format!("cents must be under the limit, got {}", line.cents.unwrap()))
    }
}

#[test]
fn an_error_names_the_path_and_the_cause_and_no_value() {
    let cases = [
        (r#"{"lines":[{},{"cents":"secret"}]}"#, "`lines[1].cents`", "expected u64"),
        (r#"{"lines":[{"iban":"secret 77"}]}"#, "`lines[0].iban`", "has a wrong checksum"),
        (r#"{"accounts":{"secret":{"cents":-77}}}"#, "`accounts.*.cents`", "expected u64"),
        (r#"{"payment":{"Card":{"number":"secret"}}}"#, "`payment.Card.number`", "expected u64"),
        (r#"{"secret":77}"#, "unknown field", "`lines`"),
    ];
    for (body, path, cause) in cases {
        let error = Json::decode::<Order>(body.as_bytes(), None).unwrap_err().to_string();
        assert_contains_all(&error, &[path, cause]);
        let leaks = ["secret", "SECRET", "77", "'se'"];
        assert!(!leaks.iter().any(|value| error.contains(value)), "{error}");
    }
    let error = Json::decode::<Refund>(br#"{"cents":77}"#, None).unwrap_err().to_string();
    assert_eq!(error, "cents must be under the limit, got [redacted]");
}

#[test]
fn a_compressed_or_framed_body_is_identified_and_not_reported_as_a_charset_error() {
    let cases: [(&[u8], &str); 4] = [
        (b"\x1f\x8b\x08\0\0\0\0\0", "gzip"),
        (b"\x28\xb5\x2f\xfd\0\0", "zstd"),
        (b"\0\0\0\0\x07{}", "Schema Registry"),
        (b"\0\0\x01\x86\xa1{}", "Schema Registry"),
    ];
    for (body, format) in cases {
        for content_type in [None, Some("application/json; charset=iso-8859-1")] {
            let error = Json::decode::<Order>(body, content_type).unwrap_err().to_string();
            assert_contains_all(&error, &[format, "translate"]);
            assert!(!error.contains("charset"), "{error}");
        }
    }
}
