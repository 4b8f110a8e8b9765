//! Brokers that limit the size or the rate of commits.

use std::time::{Duration, Instant};

use surebus::prelude::*;
use surebus_integration_tests::{wait_until, with_timeout};
use tokio::sync::watch;

use super::fixture::{Job, KafkaFixture};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn commits_continue_when_their_metadata_exceeds_the_brokers_limit() {
    let fixture = KafkaFixture::new("partitions=1").await;
    // Even jobs from this number on stay unfinished, so each job is a run in the metadata.
    let (first_blocked, started_count) = (watch::Sender::new(0), watch::Sender::new(0));
    let (blocked, counter) = (first_blocked.clone(), started_count.clone());
    let handler = Handler::new("work", move |job: Job, _: Context| {
        counter.send_modify(|count| *count += 1);
        let mut blocked = blocked.subscribe();
        async move {
            Ok(blocked
                .wait_for(|first| job.number % 2 == 1 || job.number < *first)
                .await
                .map(drop)?)
        }
    });
    let bus = fixture
        .start_consumer(Endpoint::new(&fixture.name).handler(handler).concurrency(256))
        .await;
    fixture.send_jobs(&bus, 0..400).await;
    let mut started = started_count.subscribe();
    drop(with_timeout("every job", started.wait_for(|count| *count >= 400)).await.unwrap());

    first_blocked.send_replace(2);
    let fetch_commit = || fixture.raw.fetch_commit(&fixture.name, &fixture.name);
    wait_until("a commit", || fetch_commit().0 == 2).await;
    assert!(fetch_commit().1.len() > 900, "{:?}", fetch_commit());
    first_blocked.send_replace(400);
    fixture.wait_until_drained(&bus).await;
    assert_eq!(*started_count.borrow(), 400);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn commits_are_no_more_frequent_than_min_commit_interval() {
    let fixture = KafkaFixture::new("partitions=1&min_commit_interval=1s").await;
    let bus = fixture.start_consumer(fixture.endpoint()).await;
    let (started_at, mut offsets) = (Instant::now(), Vec::new());
    let send_until_six_offsets_are_seen = async {
        while offsets.len() < 6 {
            fixture.send_jobs(&bus, 0..1).await;
            offsets
                .push(fixture.raw.fetch_commit_without_time(&fixture.name, &fixture.name).0.max(0));
            offsets.dedup();
        }
    };
    with_timeout("six committed offsets", send_until_six_offsets_are_seen).await;
    // Five commits span four intervals. One is allowed for the duration of the first commit.
    assert!(started_at.elapsed() >= Duration::from_secs(3), "{:?}", started_at.elapsed());
}
