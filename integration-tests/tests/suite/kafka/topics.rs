//! Provisioning, retention and compaction.

use std::time::Duration;

use surebus::{SendErrorKind, prelude::*};
use surebus_integration_tests::{wait_for_value, wait_until};

use super::{
    fixture::{Job, KafkaFixture, build_job_record, start_bus},
    raw::Record,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn the_settings_of_an_endpoints_topics_are_frozen() {
    let fixture = KafkaFixture::new("partitions=3").await;
    drop(fixture.start_client().await);
    let (retained, copy_limit) =
        ("retention.bytes=-1 retention.ms=-1", "max.message.bytes=8388608");
    let delay = format!(
        "1 cleanup.policy=delete {copy_limit} message.timestamp.type=LogAppendTime {retained}"
    );
    let parked = format!("1 cleanup.policy=compact {copy_limit} segment.ms=86400000");
    let bounded = "retention.bytes=67108864 retention.ms=604800000 segment.bytes=16777216";
    let expected = [
        ("", format!("3 cleanup.policy=delete max.message.bytes=2131072 {retained}")),
        ("_suspect", format!("1 cleanup.policy=delete {copy_limit} {retained}")),
        ("_delay_1s", delay.clone()),
        ("_delay_86400s", delay),
        ("_error", parked.clone()),
        ("_skipped", parked),
        (
            "_fault",
            format!("1 cleanup.policy=compact,delete {copy_limit} {bounded} segment.ms=86400000"),
        ),
        (
            "_subscriptions",
            format!(
                "1 cleanup.policy=compact {copy_limit} segment.bytes=1048576 segment.ms=14400000"
            ),
        ),
    ];
    for (suffix, expected) in expected {
        let topic = fixture.topic(suffix);
        let settings = fixture.raw.fetch_overrides(&topic).await;
        let settings: String =
            settings.iter().map(|(name, value)| format!(" {name}={value}")).collect();
        assert_eq!(
            format!("{}{settings}", fixture.raw.fetch_partition_count(&topic)),
            expected,
            "{topic}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_topic_setting_that_could_lose_messages_is_refused_and_not_changed() {
    let cases = [
        ("", "retention.ms", "604800000"),
        ("_delay_5s", "retention.bytes", "1000000"),
        ("_error", "cleanup.policy", "delete"),
        ("_skipped", "max.message.bytes", "1048588"),
    ];
    let fixture = KafkaFixture::new("partitions=1").await;
    drop(fixture.start_client().await);
    for (suffix, name, value) in cases {
        let topic = fixture.topic(suffix);
        let original_value = fixture.raw.fetch_overrides(&topic).await.remove(name).unwrap();
        fixture.raw.alter_settings(&topic, &[(name, value)]).await;
        for builder in [Bus::builder(), Bus::builder().verify_only()] {
            let error =
                start_bus(builder.endpoint(fixture.endpoint()), &fixture.url).await.unwrap_err();
            assert!(
                error.to_string().contains(&format!("`{topic}` has {name}={value}")),
                "{error}"
            );
        }
        assert_eq!(fixture.raw.fetch_overrides(&topic).await[name], value);
        fixture.raw.alter_settings(&topic, &[(name, &original_value)]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn more_replicas_than_brokers_are_refused_with_the_fix() {
    let fixture = KafkaFixture::new("replication_factor=3").await;
    let error =
        start_bus(Bus::builder().endpoint(fixture.endpoint()), &fixture.url).await.unwrap_err();
    assert!(!error.is_outage() && error.to_string().contains("`replication_factor`"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_send_is_refused_unless_its_topic_is_an_endpoints_even_if_the_broker_would_create_it() {
    let fixture = KafkaFixture::new("").await;
    let bus = start_bus(Bus::builder(), &fixture.url).await.unwrap();
    let fetch_error_kind =
        async || bus.send(&fixture.name, &Job { number: 0 }).await.unwrap_err().kind();
    assert_eq!(fetch_error_kind().await, SendErrorKind::Refused);
    fixture.raw.create_topic(&fixture.name, 1, &[]).await;
    assert_eq!(fetch_error_kind().await, SendErrorKind::Refused);
    assert_eq!(fixture.raw.fetch_partition_count(&fixture.topic("_suspect")), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn an_endpoints_topics_are_trimmed_up_to_the_first_unfinished_record() {
    let fixture = KafkaFixture::new("partitions=1").await;
    fixture.block_jobs(6..7);
    let bus = fixture.start_consumer(fixture.endpoint()).await;
    fixture.send_jobs(&bus, 0..10).await;
    let delayed = SendOptions::new().delay(Duration::from_millis(900));
    bus.send_with(&fixture.name, &Job { number: 10 }, delayed).await.unwrap();

    let fetch_ranges = || {
        [&fixture.name, &fixture.topic("_delay_1s")]
            .map(|topic| fixture.raw.fetch_watermarks(topic, 0))
    };
    wait_until("trimming", || fetch_ranges() == [(6, 11), (1, 1)]).await;
    fixture.block_jobs(0..0);
    wait_until("more trimming", || fetch_ranges()[0] == (11, 11)).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn parked_messages_survive_compaction_whatever_their_keys_and_values() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let (bus, errors) =
        (fixture.start_consumer(fixture.endpoint().concurrency(1)).await, fixture.topic("_error"));
    fixture
        .raw
        .alter_settings(&errors, &[("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0.0")])
        .await;
    let park = async |id: &str, value: Option<&str>| {
        let record = Record {
            key: Some(b"same".into()),
            value: value.map(Into::into),
            ..build_job_record(0)
        };
        fixture
            .raw
            .write_record(&fixture.name, 0, &record.header("message-id", Some(id.as_bytes())))
            .await;
        fixture.wait_until_drained(&bus).await;
    };
    for (id, value) in [("kept", Some("?")), ("purged", Some("secret")), ("kept", None)] {
        park(id, value).await;
    }
    let parked = bus.errors(&fixture.name);
    assert_eq!(parked.purge(&Filter::all().id("purged")).await.unwrap(), 1);

    // Only a later record closes a segment.
    let is_compacted = async || {
        park("later", Some("!")).await;
        fixture
            .raw
            .read_records(&errors, 0)
            .await
            .iter()
            .all(|record| record.value != Some("secret".into()))
    };
    wait_for_value("compaction", true, is_compacted).await;
    let remaining = parked.browse(&Filter::all()).await.unwrap();
    let remaining: Vec<_> =
        remaining.iter().map(|message| (message.id().unwrap().as_str(), message.body())).collect();
    assert_eq!(remaining[..3], [("kept", &b"?"[..]), ("kept", b""), ("later", b"!")]);
    assert_eq!(parked.count().await.unwrap(), remaining.len() as u64);
}
