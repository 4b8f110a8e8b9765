//! The start offset of a subscription, and changes to a subscribed topic.

use std::{collections::BTreeSet, time::Duration};

use rdkafka::{
    Offset, TopicPartitionList,
    admin::{AdminOptions, NewPartitions},
    producer::{FutureProducer, FutureRecord, Producer},
};
use surebus::{
    Memory,
    prelude::*,
    transport::{Provisioning, Topology, Transport},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value, wait_until};

use super::{
    fixture::{
        Job, KafkaFixture, REQUEST_TIMEOUT, build_job_record, connect_transport, get_shared_broker,
        start_bus,
    },
    raw::{RawClient, Record, create_client},
};
use crate::{cloud_events::Events, examples::run_python_client};

/// Returns a fixture, and an external topic that already holds job 0.
async fn create_attached_fixture(query: &str) -> (KafkaFixture, String) {
    let fixture = KafkaFixture::new(query).await;
    let topic = format!("Legacy_{}", fixture.name);
    fixture.raw.create_topic(&topic, 1, &[("retention.ms", "99000000")]).await;
    fixture.raw.write_record(&topic, 0, &build_job_record(0)).await;
    (fixture, topic)
}

fn get_alarm(bus: &Bus) -> Option<String> {
    bus.health().endpoints[0].alarm.clone()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn an_attached_topic_is_read_from_its_end_offset_and_is_never_changed() {
    let (fixture, topic) = create_attached_fixture("").await;
    let settings = fixture.raw.fetch_overrides(&topic).await;
    let bus = fixture.start_consumer(fixture.endpoint().attach(&topic).assume_type::<Job>()).await;
    fixture
        .raw
        .write_record(&topic, 0, &Record { headers: Vec::new(), ..build_job_record(1) })
        .await;
    fixture.raw.write_record(&topic, 0, &Record { value: None, ..build_job_record(2) }).await;
    fixture.send_jobs(&bus, 3..4).await;
    fixture.wait_until_drained(&bus).await;
    let is_trimmed = async || {
        (0..6).any(|partition| fixture.raw.fetch_watermarks(&fixture.name, partition).0 == 1)
    };
    wait_for_value("the endpoint's own topic to be trimmed", true, is_trimmed).await;

    assert_eq!(fixture.started_jobs(), [1, 3]);
    assert_eq!(
        (fixture.raw.fetch_watermarks(&topic, 0), fixture.raw.fetch_overrides(&topic).await),
        ((0, 3), settings)
    );
    let parked = bus.errors(&fixture.name).browse(&Filter::all()).await.unwrap();
    assert!(parked[0].header("surebus-original-timestamp").unwrap().parse::<u64>().is_ok());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_topic_to_attach_to_must_exist_and_is_not_created() {
    let fixture = KafkaFixture::new("").await;
    for (topic, cause) in [("No_Such", "does not exist"), ("^.*", "cannot attach")] {
        let builder = Bus::builder().endpoint(fixture.endpoint().attach(topic));
        let message = start_bus(builder, &fixture.url).await.unwrap_err().to_string();
        assert!(message.contains(topic) && message.contains(cause), "{message}");
    }
    assert_eq!(fixture.raw.fetch_partition_count("No_Such"), 0);
}

#[tokio::test]
async fn a_transport_that_cannot_attach_fails_at_start_up() {
    let handler = Handler::new("work", async |_: Job, _: Context| Ok(()));
    let endpoint = Endpoint::new("main").handler(handler).attach("Legacy_Orders");
    let message =
        Bus::builder().endpoint(endpoint).start(Memory::new()).await.unwrap_err().to_string();
    assert!(message.contains("attaching") && message.contains("`main`"), "{message}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_subscription_starts_at_the_beginning_on_request() {
    let (fixture, topic) = create_attached_fixture("subscribe_from=beginning").await;
    let bus = fixture.start_consumer(fixture.endpoint().attach(&topic)).await;
    fixture.wait_until_drained(&bus).await;
    assert_eq!(fixture.started_jobs(), [0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_group_whose_offsets_have_expired_skips_and_repeats_nothing() {
    let (fixture, topic) = create_attached_fixture("").await;
    let first = fixture.start_consumer(fixture.endpoint().attach(&topic)).await;
    fixture.raw.write_record(&topic, 0, &build_job_record(1)).await;
    fixture.wait_until_drained(&first).await;
    first.shutdown().await.unwrap();
    fixture.raw.write_record(&topic, 0, &build_job_record(2)).await;
    fixture.raw.write_record(&fixture.name, 0, &build_job_record(3)).await;
    fixture.raw.expire_offsets(&fixture.name).await;

    let second = fixture.start_consumer(fixture.endpoint().attach(&topic)).await;
    fixture.wait_until_drained(&second).await;
    assert_eq!((fixture.started_jobs(), get_alarm(&second)), (vec![1, 2, 3], None));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn records_deleted_before_they_were_read_raise_an_alarm_and_the_rest_are_handled() {
    let (fixture, topic) = create_attached_fixture("").await;
    fixture.start_consumer(fixture.endpoint().attach(&topic)).await.shutdown().await.unwrap();
    for number in 1..4 {
        fixture.raw.write_record(&topic, 0, &build_job_record(number)).await;
    }
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition_offset(&topic, 0, Offset::Offset(3)).unwrap();
    fixture.raw.admin.delete_records(&offsets, &AdminOptions::new()).await.unwrap();

    let bus = fixture.start_consumer(fixture.endpoint().attach(&topic)).await;
    fixture.wait_until_drained(&bus).await;
    let alarm = get_alarm(&bus).unwrap();
    assert!(alarm.contains("offsets 1 to 2") && alarm.contains(&topic), "{alarm}");
    assert!(bus.health().is_ready() && fixture.started_jobs() == [3]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_partition_that_is_added_is_read_from_its_beginning() {
    let (fixture, topic) = create_attached_fixture("partitions=1").await;
    let _bus = fixture.start_consumer(fixture.endpoint().attach(&topic)).await;
    fixture.wait_for_member_count(1).await;
    for (number, topic) in [(1, &topic), (2, &fixture.name)] {
        let new_partitions = NewPartitions::new(topic, 2);
        fixture.raw.admin.create_partitions([&new_partitions], &AdminOptions::new()).await.unwrap();
        wait_until("the partition", || fixture.raw.fetch_partition_count(topic) == 2).await;
        RawClient::new(&get_shared_broker().await.url(), &[])
            .write_record(topic, 1, &build_job_record(number))
            .await;
        fixture.wait_for_start_count(number as usize).await;
    }
    assert_eq!(fixture.started_jobs()[0], 1);
    assert!(fixture.started_jobs().contains(&2));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_topic_recreated_while_it_is_consumed_is_read_from_its_beginning() {
    let (fixture, topic) = create_attached_fixture("queued.min.messages=1").await;
    // With one job blocked and one prefetched, the consumer fetches nothing, and so never sees the
    // topic empty.
    fixture.block_jobs(1..2);
    let _bus = fixture.start_consumer(fixture.endpoint().attach(&topic).concurrency(1)).await;
    fixture.raw.write_record(&topic, 0, &build_job_record(1)).await;
    fixture.wait_for_start_count(1).await;
    fixture.raw.write_record(&topic, 0, &build_job_record(2)).await;
    tokio::time::sleep(Duration::from_millis(500)).await;

    fixture.raw.delete_topic(&topic).await;
    fixture.raw.create_topic(&topic, 1, &[]).await;
    let writer = RawClient::new(&get_shared_broker().await.url(), &[]);
    for number in 3..10 {
        writer.write_record(&topic, 0, &build_job_record(number)).await;
    }
    fixture.block_jobs(0..0);
    wait_until("every job", || (3..10).all(|number| fixture.started_jobs().contains(&number)))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn only_committed_transactions_are_handled_and_their_markers_are_not_counted() {
    let (fixture, topic) = create_attached_fixture("").await;
    let bus = fixture.start_consumer(fixture.endpoint().attach(&topic).assume_type::<Job>()).await;
    let servers = format!("127.0.0.1:{}", get_shared_broker().await.port());
    let producer: FutureProducer = create_client(&servers, &[("transactional.id", &fixture.name)]);
    producer.init_transactions(REQUEST_TIMEOUT).unwrap();
    for number in [1, 2] {
        producer.begin_transaction().unwrap();
        let value = build_job_record(number).value.unwrap();
        producer
            .send(FutureRecord::<(), _>::to(&topic).payload(&value), Duration::ZERO)
            .await
            .unwrap();
        match number {
            1 => producer.abort_transaction(REQUEST_TIMEOUT).unwrap(),
            _ => producer.commit_transaction(REQUEST_TIMEOUT).unwrap(),
        }
    }
    fixture.wait_for_start_count(1).await;
    fixture.wait_until_drained(&bus).await;
    assert_eq!(
        (fixture.started_jobs(), fixture.raw.fetch_commit_without_time(&fixture.name, &topic).0),
        (vec![2], 5)
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn in_a_rolling_deploy_a_new_subscription_waits_for_the_old_instances_and_loses_nothing() {
    #[derive(serde::Serialize, serde::Deserialize, Message)]
    #[message(name = "added")]
    struct Added {}

    let fixture = KafkaFixture::new("partitions=2").await;
    let old = fixture.start_consumer(fixture.endpoint()).await;
    let added = Handler::new("added", async |_: Added, _: Context| Ok(()));
    let new = fixture.start_consumer(fixture.endpoint().handler(added)).await;
    fixture.wait_for_member_count(2).await;
    for number in 0..2 {
        fixture.raw.write_record(Added::TOPIC, number, &build_job_record(number as u32)).await;
    }
    fixture.wait_for_start_count(1).await;
    // Longer than a member takes to notice any change to its topics.
    tokio::time::sleep(Duration::from_secs(7)).await;
    assert_eq!(fixture.started_jobs().len(), 1);

    old.shutdown().await.unwrap();
    fixture.wait_until_drained(&new).await;
    assert_eq!(fixture.started_jobs(), [0, 1]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka and Python: run scripts/test"]
async fn cloud_events_of_the_python_sdk_are_read_from_an_attached_topic() {
    let ((fixture, topic), events) = (create_attached_fixture("").await, Events::default());
    let _bus = fixture.start_consumer(events.endpoint(&fixture.name).attach(&topic)).await;
    run_python_client("cloud_events.py", &[&get_shared_broker().await.url(), &topic]).await;
    events.wait_for_all().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_commit_applied_to_a_recreated_topic_skips_none_of_its_records() {
    let (fixture, topic) = create_attached_fixture("partitions=1&subscribe_from=beginning").await;
    fixture.raw.write_record(&topic, 0, &build_job_record(1)).await;
    let first = fixture.start_consumer(fixture.endpoint().attach(&topic)).await;
    fixture.wait_until_drained(&first).await;
    first.shutdown().await.unwrap();
    let (offset, metadata) = fixture.raw.fetch_commit(&fixture.name, &topic);
    assert_eq!(offset, 2);

    fixture.raw.delete_topic(&topic).await;
    fixture.raw.create_topic(&topic, 1, &[]).await;
    wait_until("the offset's deletion", || {
        fixture.raw.fetch_commit_without_time(&fixture.name, &topic).0 < 0
    })
    .await;
    let writer = RawClient::new(&get_shared_broker().await.url(), &[]);
    for number in 2..6 {
        writer.write_record(&topic, 0, &build_job_record(number)).await;
    }
    writer.write_commit(&fixture.name, &topic, offset, &metadata);

    let second = fixture.start_consumer(fixture.endpoint().attach(&topic)).await;
    fixture.wait_until_drained(&second).await;
    assert_eq!(fixture.started_jobs(), [0, 1, 2, 3, 4, 5]);
    assert!(get_alarm(&second).unwrap().contains("recreated"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_subscriber_gets_every_publish_that_follows_the_deletion_of_its_topic() {
    #[derive(serde::Serialize, serde::Deserialize, Message)]
    #[message(name = "deleted-topic")]
    struct Event(u32);

    let fixture = KafkaFixture::new("partitions=1").await;
    let (sender, received) = tokio::sync::watch::channel(BTreeSet::new());
    let handler = Handler::new("record", move |Event(number): Event, _: Context| {
        sender.send_if_modified(|numbers| numbers.insert(number));
        async { Ok(()) }
    });
    let subscriber = fixture.start_consumer(Endpoint::new(&fixture.name).handler(handler)).await;
    let publisher = start_bus(Bus::builder(), &fixture.url).await.unwrap();
    publisher.publish_batch(&[Event(0), Event(1)]).await.unwrap();
    fixture.wait_until_drained(&subscriber).await;

    fixture.raw.delete_topic(Event::TOPIC).await;
    let is_deleted = || {
        fixture.raw.fetch_partition_count(Event::TOPIC) == 0
            || fixture.raw.is_recreated(Event::TOPIC)
    };
    wait_until("the deletion", is_deleted).await;
    for number in 2..10 {
        wait_for_value("a publish", true, async || publisher.publish(&Event(number)).await.is_ok())
            .await;
    }
    wait_for_value("the events", (0..10).collect(), async || received.borrow().clone()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_deleted_subscriptions_topic_is_restored_or_reported() {
    let (fixture, topic) = create_attached_fixture("partitions=1").await;
    let transport = connect_transport(&fixture.url).await;
    let mut spec = fixture.spec();
    spec.attached = [topic.clone()].into();
    transport
        .admin()
        .provision(&Topology::from_endpoints(vec![spec.clone()]), Provisioning::Create)
        .await
        .unwrap();
    let deleted_topic = fixture.topic("_subscriptions");
    fixture.raw.delete_topic(&deleted_topic).await;
    wait_until("the deletion", || fixture.raw.fetch_partition_count(&deleted_topic) == 0).await;

    let error =
        transport.admin().restore_subscriptions(&spec, Provisioning::Verify).await.unwrap_err();
    assert_contains_all(error, &[&deleted_topic, "does not exist"]);
    transport.admin().restore_subscriptions(&spec, Provisioning::Create).await.unwrap();
    let subscriptions =
        transport.admin().describe_endpoint(&spec.name).await.unwrap().subscriptions;
    assert_eq!(subscriptions, Some([(topic, 0)].into()));
}
