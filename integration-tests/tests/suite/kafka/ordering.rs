//! Ordering by key, at the level of the transport contract.

use std::time::Duration;

use surebus::{
    prelude::*,
    transport::{Delivery, Prefetch, Receiver, Transport},
};
use surebus_integration_tests::{wait_until, with_timeout};

use tokio::time::timeout;

use super::{
    fixture::{Job, KafkaFixture, build_job_record, connect_transport},
    raw::Record,
};

async fn open_receiver(fixture: &KafkaFixture) -> Box<dyn Receiver> {
    let kafka = connect_transport(&fixture.url).await;
    let mut spec = fixture.spec();
    spec.ordered = true;
    let mut receiver = kafka.open_receiver(&spec).await.unwrap();
    receiver.resume(Prefetch::new(10)).await.unwrap();
    receiver
}

fn parse_job_number(delivery: &Delivery) -> u32 {
    serde_json::from_slice::<Job>(&delivery.envelope().body).unwrap().number
}

async fn receive_deliveries(receiver: &mut dyn Receiver, count: usize) -> Vec<Delivery> {
    let mut batch = Vec::new();
    while batch.len() < count {
        with_timeout("a delivery", receiver.next(&mut batch)).await.unwrap();
    }
    batch
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_released_record_is_redelivered_in_order_only_after_the_close() {
    let fixture = KafkaFixture::new("partitions=1").await;
    fixture.send_jobs(&fixture.start_client().await, 0..3).await;
    let mut first = open_receiver(&fixture).await;
    let mut deliveries = receive_deliveries(&mut *first, 3).await;
    deliveries.remove(1).release();
    let redelivery = timeout(Duration::from_millis(500), first.next(&mut deliveries)).await;
    assert!(redelivery.is_err(), "{deliveries:?}");
    drop(deliveries);
    first.close().await;

    let deliveries = receive_deliveries(&mut *open_receiver(&fixture).await, 3).await;
    let deliveries: Vec<_> = deliveries
        .iter()
        .map(|delivery| (parse_job_number(delivery), delivery.prior_deliveries()))
        .collect();
    assert_eq!(deliveries, [(0, 0), (1, 0), (2, 0)]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_partition_that_moves_lets_its_running_record_finish_and_no_later_one_start() {
    let fixture = KafkaFixture::new("partitions=2").await;
    let _client = fixture.start_client().await;
    for number in 0..4 {
        fixture.raw.write_record(&fixture.name, number % 2, &build_job_record(number as u32)).await;
    }
    let mut first = open_receiver(&fixture).await;
    let mut deliveries = receive_deliveries(&mut *first, 4).await;
    let mut second = open_receiver(&fixture).await;
    wait_until("a revoked partition", || deliveries.iter().any(|delivery| !delivery.is_held()))
        .await;

    let revoked: Vec<_> = deliveries.extract_if(.., |delivery| !delivery.is_held()).collect();
    let [running, later] = <[_; 2]>::try_from(revoked).unwrap();
    let next_number = parse_job_number(&running) + 2;
    assert!(running.complete());
    later.release();
    assert_eq!(
        receive_deliveries(&mut *second, 1).await.iter().map(parse_job_number).collect::<Vec<_>>(),
        [next_number]
    );
    assert!(deliveries.iter().all(Delivery::is_held));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_binary_key_keeps_its_order_and_a_copy_in_the_quarantine_topic_is_handled() {
    let fixture = KafkaFixture::new("partitions=1").await;
    fixture.block_jobs(0..1);
    let bus = fixture.start_consumer(fixture.endpoint().ordered(Ordered::HoldKey)).await;
    for (number, key) in [(0, 0xff), (1, 0xff), (2, 0xfe)] {
        fixture
            .raw
            .write_record(
                &fixture.name,
                0,
                &Record { key: Some(vec![key]), ..build_job_record(number) },
            )
            .await;
    }
    fixture.wait_for_start_count(2).await;
    fixture.raw.write_record(&fixture.topic("_suspect"), 0, &build_job_record(3)).await;
    fixture.wait_for_start_count(3).await;
    assert_eq!(fixture.started_jobs(), [0, 2, 3]);
    fixture.block_jobs(0..0);
    fixture.wait_until_drained(&bus).await;
    assert_eq!(fixture.started_jobs(), [0, 1, 2, 3]);
}
