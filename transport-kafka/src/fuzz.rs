//! Fuzzes every parser of this crate with mutations of valid input.

use proptest::{prelude::ProptestConfig, test_runner::RngSeed};
use rdkafka::{
    Timestamp,
    message::{Header, OwnedHeaders, OwnedMessage},
};
use test_kit::fuzz;

use crate::{
    client::{checkpoints::parse_subscription_key, commit_metadata::CommitState},
    config::Config,
    mapping::{KeySource, decode_record, encode_record},
    settle::{CommitReason, OffsetTracker},
};

#[test]
fn fuzz_url() {
    let samples = [
        "kafka://user:pass%40word@one:9092,[::1]?partitions=12&compression.type=zstd",
        "kafkas://host?session.timeout.ms=6000&max_message_size=99&max_ahead=9&rebalance_drain=5s",
    ];
    fuzz(&samples, |bytes| drop(Config::parse(&String::from_utf8_lossy(bytes))));
}

#[test]
fn fuzz_commits_and_checkpoints() {
    fuzz(&["surebus:1 40 open 3x1 120d 2x0 9d", "orders.placed/11"], |bytes| {
        let _ = parse_subscription_key(bytes);
        let commit_state = CommitState::parse(40, &String::from_utf8_lossy(bytes));
        assert!(
            commit_state.count_unfinished_before(200) <= 160
                && commit_state.default_metadata().len() <= 4096
        );
        let mut tracker = OffsetTracker::new(commit_state.apply_unclean_shutdown(200));
        for offset in 40..44 {
            tracker.track(offset);
            tracker.mark_in_flight(offset);
        }
        assert!((40..=44).contains(&tracker.build_commit_state(CommitReason::Periodic).offset));
    });
}

#[test]
fn fuzz_records() {
    let samples: [&[u8]; 2] = [
        b"key|value|message-id|7|message-id|\xff|tenant|acme|tenant||reply-to",
        b"\xff||surebus-kafka-key|k|surebus-kafka-null-value|true|message-type|job",
    ];
    fuzz(&samples, |bytes| {
        let mut parts = bytes.split(|byte| *byte == b'|');
        let (key, value) = (parts.next().map(Vec::from), parts.next().map(Vec::from));
        let mut headers = OwnedHeaders::new();
        while let Some(name) = parts.next() {
            let key = &String::from_utf8_lossy(name);
            headers = headers.insert(Header { key, value: parts.next() });
        }
        let time = Timestamp::NotAvailable;
        let received = OwnedMessage::new(value, key, "t".into(), time, 0, 0, Some(headers));
        for key_source in [KeySource::Message, KeySource::ParkId] {
            let envelope = decode_record(&received, key_source);
            assert!(
                encode_record(&envelope, KeySource::ParkId).is_ok(),
                "the decoded record cannot be parked"
            );
        }
    });
}

/// Makes a property test deterministic.
pub(crate) fn build_seeded_config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(9092),
        failure_persistence: None,
        ..Default::default()
    }
}
