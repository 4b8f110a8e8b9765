//! Fuzzes the parsers with mutations of valid input. `client::socket` has its own fuzz test.

use lapin::protocol::basic::parse_properties;
use test_kit::fuzz;

use crate::{client::frame_sanitizer, config::Config, mapping};

#[test]
fn fuzz_url() {
    let samples = [
        "amqp://user:pass%40word@one,[::1]:5673/v%2fhost?queue_type=classic&heartbeat=15s",
        "amqps://host?frame_max=131072&max_in_flight=9&max_message_size=99&consumer_timeout=30m",
    ];
    fuzz(&samples, |bytes| {
        let parsed = Config::parse(&String::from_utf8_lossy(bytes));
        assert!(parsed.ok().is_none_or(|config| !config.hosts.is_empty()));
    });
}

#[test]
fn fuzz_properties() {
    let table = b"\x01aS\0\0\0\x01b\x10x-delivery-countI\0\0\0\x02\x01nF\0\0\0\x04\x01\xfft\x01\
                  \x0bsurebus-keyS\0\0\0\x01k\x01lA\0\0\0\x02b\x01\x01dD\x02\0\0\0\x09";
    let (length, preamble) = ((table.len() as u32).to_be_bytes(), [0; 12]);
    let rest = b"\x02\x05\x01\xff\x01r\x011\x01i12345678\x01t\x01u\x01a";
    let sample = [&preamble[..], b"\xff\xf8\x01j\x01g", &length, table, rest].concat();
    let mut parsed_count = 0;
    fuzz(&[sample], |payload| {
        let payload =
            frame_sanitizer::sanitize_header_frame(payload).unwrap_or_else(|| payload.to_vec());
        if let Some(Ok((_, received))) = payload.get(preamble.len()..).map(parse_properties) {
            let (envelope, _) = mapping::to_envelope(&received, Vec::new());
            let copy = mapping::to_properties(&envelope, None)
                .expect("every received message must be writable as a copy");
            assert_eq!(mapping::to_envelope(&copy, Vec::new()).0.id, envelope.id);
            parsed_count += 1;
        }
    });
    assert!(parsed_count > 0);
}
