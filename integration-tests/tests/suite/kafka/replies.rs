//! The reply topic.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use surebus::{
    RequestError, SendErrorKind,
    prelude::*,
    transport::{Envelope, ErrorKind, Outgoing, Provisioning, Route, Transport},
};
use surebus_integration_tests::{wait_until, with_timeout};

use super::fixture::{
    Job, KafkaFixture, REQUEST_TIMEOUT, build_job_record, connect_transport, start_bus,
};

#[derive(Debug, Serialize, Deserialize, Message)]
#[message(name = "echo", response = Job)]
struct Echo(u32);

pub fn build_echo_handler() -> Handler {
    Handler::responder("echo", async |Echo(number), _: Context| Ok(Job { number }))
}

pub async fn assert_echo_reply(bus: &Bus, endpoint: &str, number: u32) {
    let reply =
        bus.request_with(endpoint, &Echo(number), SendOptions::new(), REQUEST_TIMEOUT).await;
    assert_eq!(reply.unwrap().number, number);
}

/// Returns a fixture, and its reply topic, which does not exist yet.
async fn create_fixture() -> (KafkaFixture, String) {
    let mut fixture = KafkaFixture::new("partitions=1").await;
    let topic = fixture.topic("_reply");
    fixture.url += &format!("&reply_topic={topic}");
    (fixture, topic)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn the_first_request_creates_the_reply_topic_and_it_is_recreated_if_deleted() {
    let (fixture, topic) = create_fixture().await;
    let bus = fixture.start_consumer(fixture.endpoint().handler(build_echo_handler())).await;
    let verifier = start_bus(Bus::builder().verify_only(), &fixture.url).await.unwrap();
    let refusal = verifier.request(&fixture.name, &Echo(0)).await.err().unwrap();
    assert!(
        matches!(&refusal, RequestError::NotSent(error) if error.kind() == SendErrorKind::Refused)
    );
    assert!(refusal.to_string().contains(&topic), "{refusal}");
    assert_eq!(fixture.raw.fetch_partition_count(&topic), 0);

    assert_echo_reply(&bus, &fixture.name, 1).await;
    assert_eq!(fixture.raw.fetch_overrides(&topic).await["retention.ms"], "600000");
    verifier.shutdown().await.unwrap();

    fixture.raw.delete_topic(&topic).await;
    wait_until("a new topic", || fixture.raw.is_recreated(&topic)).await;
    assert_echo_reply(&bus, &fixture.name, 2).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn every_reply_partition_is_read_from_its_end_offset_at_opening() {
    let (fixture, topic) = create_fixture().await;
    fixture.raw.create_topic(&topic, 2, &[]).await;
    fixture.raw.write_record(&topic, 1, &build_job_record(0)).await;
    let mut replies = connect_transport(&fixture.url)
        .await
        .open_reply_receiver(Provisioning::Verify)
        .await
        .unwrap();
    for (partition, number) in [(1, 1), (0, 2)] {
        fixture.raw.write_record(&topic, partition, &build_job_record(number)).await;
        let reply = with_timeout("a reply", replies.next()).await.unwrap();
        assert_eq!(Some(reply.body.to_vec()), build_job_record(number).value);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_reply_to_a_missing_or_invalid_topic_fails_permanently_and_creates_nothing() {
    let (fixture, topic) = create_fixture().await;
    let kafka = connect_transport(&fixture.url).await;
    for (address, kind) in [(&*topic, ErrorKind::Missing), ("a\0b_reply", ErrorKind::Refused)] {
        let reply = Outgoing::new(Route::Reply(address.into()), Arc::new(Envelope::default()));
        assert_eq!(kafka.send(&reply).await.err().unwrap().kind(), kind);
    }
    assert_eq!(fixture.raw.fetch_partition_count(&topic), 0);
}
