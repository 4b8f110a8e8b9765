//! The mapping of records: those of external producers, and the format of the library's.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use surebus::{MemoryBlobs, prelude::*};
use surebus_integration_tests::{wait_for_value, wait_until};

use super::{
    fixture::{Job, KafkaFixture, build_job_record, get_shared_broker, start_bus},
    raw::{RawClient, Record},
};

async fn wait_for_parked_count(fixture: &KafkaFixture, bus: &Bus, count: u64) {
    wait_for_value("parking", true, async || {
        bus.errors(&fixture.name).count().await.unwrap() == count
    })
    .await;
}

/// Removes the header that the library adds, and sorts the headers by name.
fn normalize_record(mut record: Record) -> Record {
    record.headers.retain(|(name, _)| name != "surebus-pending");
    record.headers.sort_by(|left, right| left.0.cmp(&right.0));
    record
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn any_record_is_parked_and_a_replay_restores_it() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let (client, bus) =
        (fixture.start_client().await, fixture.start_consumer(fixture.endpoint()).await);
    let build_record = |id: &str| {
        Record { value: Some(b"?".into()), ..build_job_record(0) }
            .header("message-id", Some(id.as_bytes()))
    };
    let records = [
        Record { value: None, key: Some(b"deleted".into()), ..build_record("null value") },
        Record { value: Some(Vec::new()), key: Some(Vec::new()), ..build_record("both empty") },
        Record { key: Some(vec![0xff, 0, 0xfe]), ..build_record("binary key") },
        build_record("odd headers")
            .header("a", None)
            .header("b", Some(b"\xff"))
            .header("", Some(b"")),
        build_record("repeats").header("a", Some(b"2")).header("a", None).header("a", Some(b"1")),
        build_record("first id").header("message-id", Some(b"second id")).header("reply-to", None),
        build_record("all headers").header("big", Some(&vec![b'x'; 1_000_000])),
    ];
    for record in &records {
        fixture.raw.write_record(&fixture.name, 0, record).await;
    }
    wait_for_parked_count(&fixture, &client, 7).await;
    bus.shutdown().await.unwrap();
    assert_eq!(client.errors(&fixture.name).replay(&Filter::all()).await.unwrap(), 7);

    let log = fixture.raw.read_records(&fixture.name, 0).await;
    let mut replayed: Vec<_> = log.into_iter().rev().take(7).map(normalize_record).collect();
    let mut written = records.map(normalize_record);
    replayed.sort();
    written.sort();
    assert!(replayed == written, "a replayed record differs");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_record_at_its_topics_size_limit_is_redelivered_parked_and_replayed() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let failing = Handler::new("work", async |_: Job, _: Context| {
        Err(std::io::Error::other("e".repeat(10_000)).into())
    });
    let failing = failing.redelivery(Redelivery::fixed(1, Duration::from_millis(1)));
    let (client, bus) = (
        fixture.start_client().await,
        fixture.start_consumer(Endpoint::new(&fixture.name).handler(failing)).await,
    );
    let limit: usize =
        fixture.raw.fetch_overrides(&fixture.name).await["max.message.bytes"].parse().unwrap();
    let build_padded_record = |bytes| {
        let mut value = build_job_record(7).value.unwrap();
        value.resize(bytes, b' ');
        Record { value: Some(value), ..build_job_record(7) }
    };
    // A batch of this one record has 91 bytes of overhead.
    let largest = build_padded_record(limit - 91);
    fixture
        .raw
        .try_write_record(&fixture.name, 0, &build_padded_record(limit - 90))
        .await
        .unwrap_err();
    fixture.raw.write_record(&fixture.name, 0, &largest).await;
    wait_for_parked_count(&fixture, &client, 1).await;
    bus.shutdown().await.unwrap();
    let parked = client.errors(&fixture.name).browse(&Filter::all()).await.unwrap().remove(0);
    assert!(Some(parked.body()) == largest.value.as_deref());
    assert_eq!(parked.header("surebus-redeliveries"), Some("1"));

    let _fixed_bus = fixture.start_consumer(fixture.endpoint()).await;
    client.errors(&fixture.name).replay(&Filter::all()).await.unwrap();
    fixture.wait_for_start_count(1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn records_in_every_compression_are_read_and_parked_at_their_full_size() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let bus = fixture.start_consumer(fixture.endpoint()).await;
    for (number, codec) in (0..).zip(["gzip", "snappy", "lz4", "zstd"]) {
        let writer =
            RawClient::new(&get_shared_broker().await.url(), &[("compression.type", codec)]);
        let valid = build_job_record(number).header("padding", Some(&[b'x'; 5000]));
        // This record fits the input topic only when it is compressed.
        let undecodable = Record { value: Some(vec![b'?'; 3 << 20]), ..build_job_record(number) };
        writer.write_record(&fixture.name, 0, &valid).await;
        writer.write_record(&fixture.name, 0, &undecodable).await;
    }
    fixture.wait_until_drained(&bus).await;
    wait_for_parked_count(&fixture, &bus, 4).await;
    assert_eq!(fixture.started_jobs(), [0, 1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_record_too_large_to_park_is_parked_as_a_stub_and_replayed() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let failing = Handler::new("work", async |_: Job, _: Context| Err("boom".into()));
    let _client = fixture.start_client().await;
    let mut value = build_job_record(7).value.unwrap();
    value.resize(9 << 20, b' ');
    let writer = RawClient::new(&get_shared_broker().await.url(), &[("compression.type", "zstd")]);
    writer
        .write_record(
            &fixture.name,
            0,
            &Record { value: Some(value.clone()), ..build_job_record(7) },
        )
        .await;

    let blobs = MemoryBlobs::new();
    let start_with_claim_check = async |endpoint| {
        let builder = Bus::builder().claim_check(ClaimCheck::new(blobs.clone()));
        start_bus(builder.endpoint(endpoint), &fixture.url).await.unwrap()
    };
    let bus = start_with_claim_check(Endpoint::new(&fixture.name).handler(failing)).await;
    wait_for_parked_count(&fixture, &bus, 1).await;
    let parked = bus.errors(&fixture.name).browse(&Filter::all()).await.unwrap().remove(0);
    assert_eq!((parked.error(), blobs.keys().len()), (Some("work: boom"), 2), "a blob and its pin");
    assert!(bus.with_body(&parked).await.unwrap().body() == value);
    bus.shutdown().await.unwrap();

    let fixed_bus = start_with_claim_check(fixture.endpoint()).await;
    fixed_bus.errors(&fixture.name).replay(&Filter::all()).await.unwrap();
    wait_until("the pin's release", || blobs.keys().len() == 1).await;
    assert_eq!(fixture.started_jobs(), [7]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_blob_is_deleted_only_once_the_committed_offset_has_passed_its_record() {
    let (fixture, blobs) = (KafkaFixture::new("partitions=1").await, MemoryBlobs::new());
    let count_bodies = || blobs.keys().iter().filter(|key| key.ends_with(".bin")).count();
    let claim_check = ClaimCheck::new(blobs.clone()).threshold(0).delete_after_consume();
    let builder = Bus::builder().claim_check(claim_check).endpoint(fixture.endpoint());
    let bus = start_bus(builder, &fixture.url).await.unwrap();
    fixture.block_jobs(1..2);
    fixture.send_jobs(&bus, 0..3).await;
    fixture.wait_for_start_count(3).await;
    wait_until("the first deletion", || count_bodies() < 3).await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(count_bodies(), 2);
    fixture.block_jobs(0..0);
    wait_until("the other deletions", || count_bodies() == 0).await;
}

/// A Produce request of version 3, as no client library would write it.
fn build_request_with_binary_header_name(topic: &str) -> Vec<u8> {
    let with_varint_length = |bytes: &[u8]| [&[2 * bytes.len() as u8], bytes].concat();
    let headers =
        [b"\xff\xfe".as_slice(), b"lost", b"message-type", b"job"].map(with_varint_length).concat();
    let record = with_varint_length(
        &[&[0, 0, 0, 1][..], &with_varint_length(b"?"), &[4], &headers].concat(),
    );
    let checksummed = [&[0; 6][..], &[0xff; 30], &[0, 0, 0, 1], &record].concat();
    let step = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
    let crc = !checksummed.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step));
    let with_i32_length = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    let batch = [
        &[0; 8][..],
        &with_i32_length(&[&[0, 0, 0, 0, 2][..], &crc.to_be_bytes(), &checksummed].concat()),
    ]
    .concat();
    let head = [0, 0, 0, 3, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff, 0, 1, 0, 0, 0x27, 0x10, 0, 0, 0, 1];
    let partition = [0, 0, 0, 1, 0, 0, 0, 0];
    with_i32_length(
        &[
            &head[..],
            &[0, topic.len() as u8],
            topic.as_bytes(),
            &partition,
            &with_i32_length(&batch),
        ]
        .concat(),
    )
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_header_with_a_binary_name_is_counted_and_blocks_nothing() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let bus = fixture.start_consumer(fixture.endpoint()).await;
    fixture.send_jobs(&bus, 0..1).await;
    let mut socket = TcpStream::connect(("127.0.0.1", get_shared_broker().await.port())).unwrap();
    socket.write_all(&build_request_with_binary_header_name(&fixture.name)).unwrap();
    socket.read_exact(&mut [0; 4]).unwrap();
    assert_eq!(
        fixture.raw.fetch_watermarks(&fixture.name, 0).1,
        2,
        "the broker did not accept the record"
    );
    fixture.send_jobs(&bus, 1..2).await;

    wait_for_parked_count(&fixture, &bus, 1).await;
    fixture.wait_for_start_count(2).await;
    let parked = bus.errors(&fixture.name).browse(&Filter::all()).await.unwrap().remove(0);
    assert_eq!(parked.header("surebus-kafka-unreadable-headers"), Some("1"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_key_goes_to_the_partition_that_java_would_choose_with_its_records_in_order() {
    let fixture = KafkaFixture::new("partitions=7").await;
    let bus = fixture.start_client().await;
    // The results of `Utils.murmur2` in Kafka's Java client.
    for (key, hash) in [("21", -973_932_308), ("foobar", -790_332_482), ("abc", 479_470_107_i32)] {
        let jobs: Vec<_> = (0..500).map(|number| Job { number }).collect();
        let keyed = jobs.iter().map(|job| (job, SendOptions::new().key(key)));
        bus.send_batch_with(&fixture.name, keyed).await.unwrap();

        let log = fixture.raw.read_records(&fixture.name, (hash & i32::MAX) % 7).await;
        let matching = log.into_iter().filter(|record| record.key == Some(key.into()));
        assert!(
            matching
                .map(|record| record.value)
                .eq((0..500).map(|number| build_job_record(number).value)),
            "{key}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn keys_are_partitioned_as_by_librdkafka_and_unkeyed_records_evenly() {
    let fixture = KafkaFixture::new("partitions=7").await;
    let bus = fixture.start_client().await;
    let other_producer =
        RawClient::new(&get_shared_broker().await.url(), &[("partitioner", "murmur2_random")]);
    for length in 1..70 {
        let key: String = "é-ключ-€-".chars().cycle().skip(length).take(length).collect();
        bus.send_with(&fixture.name, &Job { number: 0 }, SendOptions::new().key(&key))
            .await
            .unwrap();
        other_producer
            .write_record(
                &fixture.name,
                -1,
                &Record { key: Some(key.into()), ..build_job_record(0) },
            )
            .await;
    }
    fixture.send_jobs(&bus, 0..14).await;
    for partition in 0..7 {
        let log = fixture.raw.read_records(&fixture.name, partition).await;
        let (keyed, unkeyed): (Vec<_>, Vec<_>) =
            log.iter().partition(|record| record.key.is_some());
        assert!(keyed.chunks(2).all(|pair| pair.len() == 2 && pair[0].key == pair[1].key));
        assert_eq!(unkeyed.len(), 2, "in partition {partition}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn the_record_format_is_frozen() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let options = SendOptions::new().id("i").key("").correlation_id("c").header("tenant", "acme");
    fixture
        .start_client()
        .await
        .send_with(&fixture.name, &Job { number: 1 }, options)
        .await
        .unwrap();
    let expected = Record { value: build_job_record(1).value, ..Record::default() }
        .header("tenant", Some(b"acme"))
        .header("message-id", Some(b"i"))
        .header("message-type", Some(b"job"))
        .header("content-type", Some(b"application/json"))
        .header("correlation-id", Some(b"c"));
    assert_eq!(fixture.raw.read_records(&fixture.name, 0).await, [expected]);
}
