//! An endpoint and another service's topic that have the same name.

use std::time::Duration;

use surebus::{
    prelude::*,
    transport::{Name, Provisioning, Topology, Transport},
};
use surebus_integration_tests::{assert_contains_all, wait_until};

use super::fixture::{Job, KafkaFixture, build_job_record, connect_transport, start_bus};

fn build_topic_topology(topic: &str) -> Topology {
    Topology::from_topics([Name::new(topic).unwrap()])
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn an_endpoint_neither_adopts_nor_removes_a_topic_that_existed_before_it() {
    let unlimited_retention = [("retention.ms", "-1"), ("retention.bytes", "-1")];
    for suffix in ["", "_suspect"] {
        let fixture = KafkaFixture::new("partitions=1").await;
        let topic = fixture.topic(suffix);
        let settings = [&unlimited_retention[..], &[("max.message.bytes", "8388608")]].concat();
        fixture.raw.create_topic(&topic, 1, &settings).await;
        fixture.raw.write_record(&topic, 0, &build_job_record(0)).await;
        let consumer = Bus::builder().endpoint(fixture.endpoint());
        for builder in [consumer, Bus::builder().peer(Peer::new(&fixture.name))] {
            let error = start_bus(builder, &fixture.url).await.unwrap_err();
            assert!(!error.is_outage());
            assert_contains_all(error, &[&format!("topic `{topic}`"), "rename the endpoint"]);
        }
        assert_eq!(fixture.raw.fetch_partition_count(&fixture.topic("_delay_1s")), 0);

        connect_transport(&fixture.url)
            .await
            .admin()
            .remove_topology(&fixture.topology())
            .await
            .unwrap();
        assert_eq!(fixture.raw.fetch_watermarks(&topic, 0), (0, 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn an_endpoints_topic_cannot_be_published_subscribed_or_attached_to_or_removed_as_a_topic() {
    #[derive(serde::Serialize, serde::Deserialize, Message)]
    #[message(name = "owned-topic")]
    struct Event {}

    let (mut owner, other) =
        (KafkaFixture::new("partitions=1").await, KafkaFixture::new("partitions=1").await);
    owner.name = Event::TOPIC.into();
    let client = owner.start_client().await;
    owner.send_jobs(&client, 0..1).await;
    let transport = connect_transport(&other.url).await;
    let mut subscriber = other.spec();
    subscriber.topics = [owner.spec().name].into();
    let mut attached = other.spec();
    attached.attached = [owner.name.clone()].into();
    for topology in
        [Topology::from_endpoints(vec![subscriber]), Topology::from_endpoints(vec![attached])]
    {
        for mode in [Provisioning::Create, Provisioning::Verify] {
            let error = transport.admin().provision(&topology, mode).await.unwrap_err();
            assert!(!error.is_outage());
            assert_contains_all(error, &[&format!("belongs to endpoint `{}`", owner.name)]);
        }
    }
    let publisher = start_bus(Bus::builder(), &other.url).await.unwrap();
    assert_contains_all(publisher.publish(&Event {}).await.unwrap_err(), &["belongs to endpoint"]);
    transport.admin().remove_topology(&build_topic_topology(&owner.name)).await.unwrap();
    assert_eq!(client.waiting(&owner.name).await.unwrap(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_published_topic_that_an_endpoint_already_consumes_is_neither_trimmed_nor_deleted() {
    let fixture = KafkaFixture::new("partitions=1").await;
    drop(fixture.start_client().await);
    fixture.raw.delete_topic(&fixture.name).await;
    // The old topic is empty too, so `create` could not tell it from the new one.
    wait_until("the deletion", || fixture.raw.fetch_partition_count(&fixture.name) == 0).await;
    fixture.raw.create_topic(&fixture.name, 1, &[("max.message.bytes", "2131072")]).await;

    let bus = fixture.start_consumer(fixture.endpoint()).await;
    fixture.send_jobs(&bus, 0..3).await;
    fixture.wait_until_drained(&bus).await;
    // The delay topic is trimmed after the first three records are committed.
    let delayed = SendOptions::new().delay(Duration::from_millis(900));
    bus.send_with(&fixture.name, &Job { number: 3 }, delayed).await.unwrap();
    wait_until("trimming", || {
        fixture.raw.fetch_watermarks(&fixture.topic("_delay_1s"), 0) == (1, 1)
    })
    .await;
    fixture.wait_until_drained(&bus).await;
    bus.shutdown().await.unwrap();
    assert_eq!(fixture.raw.fetch_watermarks(&fixture.name, 0), (0, 4));

    let transport = connect_transport(&fixture.url).await;
    transport
        .admin()
        .provision(&build_topic_topology(&fixture.name), Provisioning::Create)
        .await
        .unwrap();
    let warnings =
        transport.admin().describe_endpoint(&fixture.spec().name).await.unwrap().warnings;
    assert_contains_all(warnings.concat(), &["not trimmed", "retention.ms"]);
    assert!(transport.admin().remove_if_empty(&fixture.spec()).await.unwrap());
    assert_eq!(fixture.raw.fetch_partition_count(&fixture.topic("_error")), 0);
    assert_eq!(fixture.raw.fetch_watermarks(&fixture.name, 0), (0, 4));
}
