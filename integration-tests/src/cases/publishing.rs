//! Topics and their subscribers.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use surebus::{
    SendErrorKind,
    transport::{Name, Topology, Transport},
};
use tokio::time::timeout;

use super::prelude::*;

#[derive(Clone, Serialize, Deserialize, Message)]
#[message(name = "account.opened", topic = "accounts")]
struct Opened {}

#[derive(Clone, Serialize, Deserialize, Message)]
#[message(name = "account.frozen", topic = "accounts")]
struct Frozen {}

#[derive(Clone, Serialize, Deserialize, Message)]
#[message(name = "account.closed", topic = "accounts")]
struct Closed {}

pub async fn a_publish_reaches_every_subscriber_and_a_send_only_one(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let first = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let second =
        test.start_endpoint(Endpoint::new(OTHER).handler(calls.succeeding_handler("work"))).await;
    test.client.send_with(MAIN, &job(0), SendOptions::new().id("sent")).await.unwrap();
    test.client.publish_with(&job(1), SendOptions::new().id("published")).await.unwrap();

    calls.wait_for_count(3).await;
    second.shutdown().await.unwrap();
    test.shutdown_and_assert_counts(&first, 0, 0).await;
    let seen = calls.map_sorted(|call| format!("{} {}", call.endpoint, call.id));
    assert_eq!(seen, ["main published", "main sent", "other published"]);
    assert_eq!(test.client.counters().unrouted, 0);
}

pub async fn a_publish_with_no_subscriber_succeeds_and_reaches_no_later_one(test: &TestContext) {
    test.client.publish(&job(0)).await.unwrap();
    test.client.publish(&job(1)).await.unwrap();
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    test.client.publish(&job(2)).await.unwrap();

    calls.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_calls(|call| call.message.n), [2]);
}

pub async fn a_publish_is_queued_for_a_stopped_subscriber(test: &TestContext) {
    let calls = Calls::<Job>::new();
    test.start_endpoint(main_endpoint([calls.succeeding_handler("work")]))
        .await
        .shutdown()
        .await
        .unwrap();
    test.client.publish_batch(&jobs(3)).await.unwrap();
    wait_for_value("the waiting count", 3, async || test.client.waiting(MAIN).await.unwrap()).await;

    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [0, 1, 2]);
}

pub async fn each_type_on_a_shared_topic_is_handled_once_or_skipped(test: &TestContext) {
    let (opened, closed) = (Calls::<Opened>::new(), Calls::<Closed>::new());
    let bus = test
        .start_endpoint(main_endpoint([
            opened.succeeding_handler("open"),
            closed.succeeding_handler("close"),
        ]))
        .await;
    test.client.publish(&Opened {}).await.unwrap();
    test.client.publish(&Frozen {}).await.unwrap();
    test.client.publish(&Closed {}).await.unwrap();

    tokio::join!(opened.wait_for_count(1), closed.wait_for_count(1));
    let [skipped] = test.wait_for_parked(QueueKind::Skipped).await;
    test.shutdown_and_assert_counts(&bus, 0, 1).await;
    assert_eq!(skipped.message_type(), Some("account.frozen"));
    assert_eq!((opened.len(), closed.len()), (1, 1));
}

pub async fn a_redelivery_or_a_replay_reaches_no_other_subscriber(test: &TestContext) {
    let (failing, other_calls, fixed) =
        (Calls::<Job>::new(), Calls::<Job>::new(), Latch::default());
    let handler =
        failing.handler_failing_until("work", &fixed).redelivery(Redelivery::fixed(1, MIN_DELAY));
    let other = Endpoint::new(OTHER).handler(other_calls.succeeding_handler("work"));
    let bus = test
        .start_bus(Bus::builder().endpoint(main_endpoint([handler])).endpoint(other))
        .await
        .unwrap();
    test.client.publish(&job(0)).await.unwrap();
    test.wait_for_count(QueueKind::Error, 1).await;
    fixed.open();
    assert_eq!(test.client.errors(MAIN).replay(&Filter::all()).await.unwrap(), 1);

    tokio::join!(failing.wait_for_count(3), other_calls.wait_for_count(1));
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    wait_for_value("the waiting count", 0, async || test.client.waiting(OTHER).await.unwrap())
        .await;
    assert_eq!((failing.len(), other_calls.len()), (3, 1));
}

pub async fn running_subscribers_restore_a_deleted_topic_and_miss_no_publish(test: &TestContext) {
    let (calls, restore_latch) = (Calls::<Job>::new(), Latch::default());
    let start_subscriber = async |endpoint| {
        let mut transport = test.new_transport();
        transport.restore_latch = Some(restore_latch.clone());
        test.start_endpoint_on(
            &transport,
            Endpoint::new(endpoint).handler(calls.succeeding_handler("work")),
        )
        .await
    };
    let (first, second) = (start_subscriber(MAIN).await, start_subscriber(OTHER).await);
    test.client.publish(&job(0)).await.unwrap();
    calls.wait_for_count(2).await;
    let topics = [Name::new(Job::NAME).unwrap()];
    test.client_transport.admin().remove_topology(&Topology::from_topics(topics)).await.unwrap();

    let options = SendOptions::new().id("after-deletion");
    let publish = async {
        while let Err(error) = test.client.publish_with(&job(1), options.clone()).await {
            assert_ne!(error.kind(), SendErrorKind::Refused, "{error}");
        }
    };
    // The publish must find the topic deleted. A Kafka producer may wait for it and report nothing.
    let allow_restoration = async {
        let has_problem = || !test.client.health().destination_problems.is_empty();
        let _ = timeout(Duration::from_secs(3), wait_until("the destination problem", has_problem))
            .await;
        restore_latch.open();
    };
    tokio::join!(publish, allow_restoration);
    assert_eq!(test.client.counters().unrouted, 0);
    let has_arrived =
        |endpoint| calls.all().iter().any(|call| call.endpoint == endpoint && call.message.n == 1);
    wait_until("both subscribers", || has_arrived(MAIN) && has_arrived(OTHER)).await;
    second.shutdown().await.unwrap();
    test.shutdown_and_assert_counts(&first, 0, 0).await;
}
