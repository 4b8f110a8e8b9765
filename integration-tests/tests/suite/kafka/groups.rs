//! Offsets and rebalances.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use surebus::prelude::*;
use surebus_integration_tests::{wait_for_value, wait_until};
use tokio::time::sleep;

use super::fixture::{Job, KafkaFixture, build_job_record};

fn flatten_and_sort(parts: impl IntoIterator<Item = std::ops::Range<u32>>) -> Vec<u32> {
    let mut numbers: Vec<_> = parts.into_iter().flatten().collect();
    numbers.sort_unstable();
    numbers
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn work_runs_ahead_of_an_unfinished_record_up_to_a_bound_and_no_commit_passes_it() {
    let fixture = KafkaFixture::new("partitions=1&max_ahead=50").await;
    fixture.block_jobs(10..11);
    let first = fixture.start_consumer(fixture.endpoint()).await;
    fixture.send_jobs(&first, 0..200).await;
    let fetch_commit = || fixture.raw.fetch_commit_without_time(&fixture.name, &fixture.name);
    wait_until("a commit", || fetch_commit() == (10, "surebus:1 10 open 1x1 49d".into())).await;
    assert_eq!(first.waiting(&fixture.name).await.unwrap(), 141);
    assert!(fixture.started_jobs().into_iter().eq(0..60));

    first.shutdown().await.unwrap_err();
    assert_eq!(fetch_commit(), (10, "surebus:1 10 closed 1x0 49d".into()));
    assert_eq!(
        fixture.raw.fetch_member_ids(&fixture.name),
        Some(Vec::new()),
        "the consumer did not leave its group"
    );

    fixture.block_jobs(0..0);
    let second = fixture.start_consumer(fixture.endpoint()).await;
    fixture.wait_until_drained(&second).await;
    assert_eq!(fixture.started_jobs(), flatten_and_sort([0..200, 10..11]));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn one_partition_delivers_up_to_the_concurrency_limit() {
    let fixture = KafkaFixture::new("partitions=1").await;
    fixture.block_jobs(0..300);
    let bus = fixture.start_consumer(fixture.endpoint().concurrency(256)).await;
    fixture.send_jobs(&bus, 0..300).await;
    fixture.wait_for_start_count(256).await;
    assert!(fixture.started_jobs().into_iter().eq(0..256));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_handler_slower_than_the_poll_interval_causes_no_rebalance() {
    let fixture = KafkaFixture::new("session.timeout.ms=4000&max.poll.interval.ms=4000").await;
    fixture.block_jobs(0..10);
    let bus = fixture.start_consumer(fixture.endpoint().concurrency(2)).await;
    fixture.send_jobs(&bus, 0..10).await;
    fixture.wait_for_start_count(2).await;
    let member_ids = fixture.raw.fetch_member_ids(&fixture.name).unwrap();
    sleep(Duration::from_secs(7)).await;

    fixture.block_jobs(0..0);
    fixture.wait_until_drained(&bus).await;
    assert_eq!(fixture.raw.fetch_member_ids(&fixture.name).unwrap(), member_ids);
    assert!(fixture.started_jobs().into_iter().eq(0..10));
    assert_eq!(bus.counters().stale_deliveries, 0);
}

/// The handler blocks the only thread that runs tasks, for longer than both of the group's timeouts.
async fn assert_membership_survives_a_blocked_runtime() {
    let fixture =
        KafkaFixture::new("partitions=1&session.timeout.ms=4000&max.poll.interval.ms=4000").await;
    let run_count = Arc::new(AtomicUsize::new(0));
    let handler_run_count = Arc::clone(&run_count);
    let handler = Handler::new("work", move |job: Job, _: Context| {
        handler_run_count.fetch_add(1, Ordering::SeqCst);
        async move {
            std::thread::sleep(Duration::from_secs(job.number.into()));
            Ok(())
        }
    });
    let bus = fixture.start_consumer(Endpoint::new(&fixture.name).handler(handler)).await;
    fixture.send_jobs(&bus, 0..1).await;
    fixture.wait_until_drained(&bus).await;
    fixture.wait_for_member_count(1).await;
    let member_ids = fixture.raw.fetch_member_ids(&fixture.name);

    fixture.raw.write_record(&fixture.name, 0, &build_job_record(7)).await;
    fixture.wait_until_drained(&bus).await;
    assert_eq!(fixture.raw.fetch_member_ids(&fixture.name), member_ids);
    assert_eq!((run_count.load(Ordering::SeqCst), bus.counters().stale_deliveries), (2, 0));
}

#[tokio::test(flavor = "current_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_handler_that_blocks_a_current_thread_runtime_causes_no_rebalance() {
    assert_membership_survives_a_blocked_runtime().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_handler_that_blocks_every_worker_thread_causes_no_rebalance() {
    assert_membership_survives_a_blocked_runtime().await;
}

/// Starts an instance that blocks on job `p` in each partition `p` of two, and then a second
/// instance.
async fn rebalance_with_work_in_flight(fixture: &KafkaFixture) -> [Bus; 2] {
    fixture.block_jobs(0..2);
    let first = fixture.start_consumer(fixture.endpoint()).await;
    for partition in 0..2 {
        fixture
            .raw
            .write_record(&fixture.name, partition, &build_job_record(partition as u32))
            .await;
    }
    fixture.wait_for_start_count(2).await;
    let second = fixture.start_consumer(fixture.endpoint()).await;
    fixture.wait_for_member_count(2).await;
    [first, second]
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_rebalance_waits_for_work_in_flight_and_does_not_repeat_it() {
    let fixture = KafkaFixture::new("partitions=2&rebalance_drain=2m").await;
    let [first, _second_bus] = rebalance_with_work_in_flight(&fixture).await;
    sleep(Duration::from_secs(2)).await;

    fixture.block_jobs(0..0);
    fixture.wait_until_drained(&first).await;
    assert_eq!((fixture.started_jobs(), first.counters().stale_deliveries), (vec![0, 1], 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn work_that_exceeds_the_drain_timeout_is_stale_and_only_its_partition_moves() {
    let fixture = KafkaFixture::new("partitions=2&rebalance_drain=100ms").await;
    let [first, second] = rebalance_with_work_in_flight(&fixture).await;
    fixture.wait_for_start_count(3).await;

    fixture.block_jobs(0..0);
    fixture.wait_until_drained(&first).await;
    wait_until("the late completion", || first.counters().stale_deliveries == 1).await;
    assert_eq!((fixture.started_jobs().len(), second.counters().stale_deliveries), (3, 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn every_topic_is_balanced_between_instances() {
    let [first, mut second] = [KafkaFixture::new("").await, KafkaFixture::new("").await];
    second.name.clone_from(&first.name);
    let shared = first.topic("-events");
    first.raw.create_topic(&shared, 6, &[]).await;
    let bus = first.start_consumer(first.endpoint().attach(&shared)).await;
    first.wait_for_member_count(1).await;
    let _second_bus = second.start_consumer(second.endpoint().attach(&shared)).await;
    let has_joined = async || {
        first.send_jobs(&bus, 100..110).await;
        !second.started_jobs().is_empty()
    };
    wait_for_value("a job on the second instance", true, has_joined).await;

    for partition in 0..6 {
        first.raw.write_record(&shared, partition, &build_job_record(0)).await;
    }
    first.wait_until_drained(&bus).await;
    let count_events = |fixture: &KafkaFixture| {
        fixture.started_jobs().iter().filter(|number| **number == 0).count()
    };
    assert_eq!((count_events(&first), count_events(&second)), (3, 3));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn delayed_messages_arrive_once_through_rebalances_while_they_wait() {
    let fixture = KafkaFixture::new("partitions=2").await;
    let (client, mut serving) =
        (fixture.start_client().await, fixture.start_consumer(fixture.endpoint()).await);
    for number in 0..3 {
        let delayed = SendOptions::new().delay(Duration::from_secs(5));
        client.send_with(&fixture.name, &Job { number }, delayed).await.unwrap();
        let leaving =
            std::mem::replace(&mut serving, fixture.start_consumer(fixture.endpoint()).await);
        fixture.wait_for_member_count(2).await;
        leaving.shutdown().await.unwrap();
    }
    fixture.wait_for_start_count(3).await;
    wait_for_value("empty delay topics", true, async || {
        client.delayed(&fixture.name).await.unwrap() == 0
    })
    .await;
    fixture.wait_until_drained(&client).await;
    assert_eq!(fixture.started_jobs(), [0, 1, 2]);
}
