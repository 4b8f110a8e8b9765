//! Fuzz tests: each parser of this crate is run on mutations of valid input.

use serde_json::Value;
use test_kit::fuzz;

use crate::{
    claim_check::{Pin, reference},
    message::{Codec, Envelope, Json, Name, header_names},
    policy::delay,
    store::OutboxRecord,
    transport::Settings,
};

#[test]
fn fuzz_headers() {
    let endpoint = Name::new("billing").unwrap();
    let samples =
        ["9999-12-31T23:59:59.999999Z", "12", r#"{"endpoint":"billing","handlers":["a"]}"#];
    fuzz(&samples, |bytes| {
        let (text, mut envelope) = (String::from_utf8_lossy(bytes), Envelope::default());
        for header in [
            header_names::DUE,
            header_names::EXPIRES,
            header_names::PENDING,
            header_names::REDELIVERIES,
        ] {
            envelope.set_header(header, &*text);
        }
        let _ = (delay::time_until_due(&envelope), envelope.has_expired());
        let _ =
            (envelope.counter_header(header_names::REDELIVERIES), header_names::is_reserved(&text));
        assert!(envelope.pending_handlers(&endpoint).is_none_or(|names| !names.is_empty()));
    });
}

#[test]
fn fuzz_json() {
    let samples: [&[u8]; 2] = [
        b"text/json; charset=\"utf-16\"|\xff\xfe[\x001\x00]\x00",
        b"application/json;charset=latin1|{\"a\":[1.5e3,\"\\u00e9\xe9\",null]}",
    ];
    fuzz(&samples, |bytes| {
        let index = bytes.iter().position(|byte| *byte == b'|').map_or(0, |index| index + 1);
        let (content_type, body) =
            (String::from_utf8_lossy(&bytes[..index.max(1) - 1]), &bytes[index..]);
        let _ = Json::decode::<Value>(body, Some(&content_type));
        let _ = Json::decode::<(u8, String)>(body, Some(&content_type));
    });
}

#[test]
fn fuzz_settings() {
    fuzz(&["wait=1m%2030s&count=7&name=a+b", "WAIT=30"], |bytes| {
        let query = String::from_utf8_lossy(bytes);
        let Ok(mut settings) = Settings::parse("test", &query) else { return };
        assert!(settings.take_duration("wait").ok().flatten().is_none_or(|wait| !wait.is_zero()));
        assert!(settings.take_number("count", 1..=9).ok().flatten().is_none_or(|count| count <= 9));
        let _ = (settings.take_text("name"), settings.finish());
    });
}

#[test]
fn fuzz_outbox_rows() {
    let samples = [
        r#"endpoint:billing|{"version":1,"type":"a","headers":{"b":"c"}}"#,
        r#"topic:orders_fault|{"version":1,"reply_to":"a_reply"}"#,
    ];
    fuzz(&samples, |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let (destination, envelope) = text.split_once('|').unwrap_or((&text, ""));
        let (destination, envelope) = (destination.into(), envelope.into());
        let record = OutboxRecord {
            message_id: "7".into(),
            destination,
            key: None,
            envelope,
            body: "".into(),
        };
        assert!(record.read().ok().is_none_or(|message| message.id().as_str() == "7"));
    });
}

#[test]
fn fuzz_claim_references() {
    const UUID: &str = "0b9f6c1e-5d3a-4c7b-9e21-7a4d8f0c2b65";
    let samples = [
        format!("claim-checks/{UUID}.bin"),
        format!("claim-checks/pins/{UUID}.{UUID}"),
        format!("claim-checks/pins/{UUID}.due-1800000000"),
    ];
    fuzz(&samples, |bytes| {
        let (text, mut envelope) = (String::from_utf8_lossy(bytes), Envelope::default());
        envelope.set_header(header_names::CLAIM_CHECK, &*text);
        envelope.set_header(header_names::CLAIM_SIZE, &*text);
        envelope.set_header(header_names::CLAIM_PIN, UUID);
        let _ = reference::read_size(&envelope);
        for pin in reference::read_pin(&envelope).into_iter().chain(Pin::parse(&text)) {
            assert_eq!(Pin::parse(&pin.key()), Some(pin));
        }
    });
}

/// Uses a fixed seed, so that property tests generate the same cases on every run.
pub(crate) fn build_proptest_config() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
