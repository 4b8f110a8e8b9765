//! Consumers recover from failures, and settle exactly the messages that they have handled.

use std::{net::TcpListener, time::Duration};

use lapin::options::BasicRejectOptions;
use surebus::{
    Reason,
    prelude::*,
    transport::{Prefetch, ReceiveEvent},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value, wait_until};
use tokio::time::{sleep, timeout};

use super::{
    brokers::get_dedicated_broker,
    fixture::{Fixture, Note, build_notes, decode_numbers},
    raw::note_properties,
};
use crate::servers::Proxy;

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_deleted_queue_is_created_and_consumed_again() {
    for queue_type in ["quorum", "classic"] {
        let fixture = Fixture::new().await;
        let url = format!("{}?queue_type={queue_type}", fixture.url);
        let bus =
            Bus::builder().endpoint(fixture.succeeding_endpoint()).connect(&url).await.unwrap();
        fixture.raw.delete_queue(&fixture.name).await;
        wait_for_value("the consumers", Some(1), async || {
            Some(fixture.raw.find_queue(&fixture.name).await?.consumer_count())
        })
        .await;
        bus.send(&fixture.name, &Note(1)).await.unwrap();
        fixture.wait_for_notes([1]).await;
        fixture.shutdown_and_assert_empty(bus).await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_cancelled_consumer_is_reported_in_health_until_its_queue_is_recreated() {
    let fixture = Fixture::new().await;
    fixture.open_transport(&["test.note"]).await;
    let bus = Bus::builder().verify_only().endpoint(fixture.succeeding_endpoint());
    let bus = bus.connect(&fixture.url).await.unwrap();
    fixture.raw.delete_queue(&fixture.name).await;
    let problem = || bus.health().endpoints[0].problem.clone().unwrap_or_default();
    wait_until("the problem in health", || {
        problem().contains(&format!("no queue '{}'", fixture.name))
    })
    .await;
    assert!(bus.health().is_live() && !bus.health().is_ready());

    fixture.start_producer().await.send(&fixture.name, &Note(1)).await.unwrap();
    fixture.wait_for_notes([1]).await;
    wait_until("readiness", || bus.health().is_ready()).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_delivery_tag_from_a_lost_connection_settles_nothing_on_the_new_one() {
    let mut fixture = Fixture::new().await;
    let (producer, proxy) = (fixture.start_producer().await, Proxy::start(&fixture.url));
    fixture.url = proxy.url();
    let (transport, spec) = fixture.open_transport(&[]).await;
    producer.send_batch(&fixture.name, &build_notes(0..4)).await.unwrap();
    let receive = async || {
        let (mut receiver, mut batch) = (transport.open_receiver(&spec).await.unwrap(), Vec::new());
        receiver.resume(Prefetch::new(4)).await.unwrap();
        while batch.len() < 4 {
            receiver.next(&mut batch).await.unwrap();
        }
        (receiver, batch)
    };

    let (mut old_receiver, stale) = receive().await;
    proxy.close_connections();
    old_receiver.next(&mut Vec::new()).await.unwrap_err();
    let (new_receiver, redelivered) = receive().await;
    assert_eq!(stale[0].token(), redelivered[0].token());
    for delivery in stale {
        assert!(!delivery.is_held() && !delivery.complete());
    }
    assert!(redelivered.iter().all(|delivery| delivery.is_held()));
    drop(redelivered);
    new_receiver.close().await;
    assert_eq!(fixture.raw.wait_for_settled_count(&fixture.name).await, 4);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn handlers_that_finish_after_a_disconnect_are_counted_as_stale() {
    let fixture = Fixture::new().await;
    let proxy = Proxy::start(&fixture.url);
    let bus =
        Bus::builder().endpoint(fixture.succeeding_endpoint()).connect(&proxy.url()).await.unwrap();
    fixture.block_handlers(true);
    bus.send_batch(&fixture.name, &build_notes(0..3)).await.unwrap();
    fixture.wait_for_notes(0..3).await;
    proxy.close_connections();
    fixture.wait_for_notes([0, 0, 1, 1, 2, 2]).await;
    fixture.block_handlers(false);
    wait_for_value("the stale deliveries", 3, async || bus.counters().stale_deliveries).await;
    fixture.shutdown_and_assert_empty(bus).await;
}

#[tokio::test]
async fn startup_fails_if_retries_could_exceed_the_consumer_timeout() {
    let handler = Handler::new("slow", |_: Note, _: Context<()>| async { Ok(()) })
        .retry(Retry::fixed(3, Duration::from_secs(60)))
        .timeout(Duration::from_secs(150));
    let unused_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("amqp://{}?consumer_timeout=10m", unused_listener.local_addr().unwrap());
    let bus = Bus::builder().endpoint(Endpoint::new("slow").handler(handler));
    let error = bus.connect(&url).await.unwrap_err();
    assert_contains_all(&error, &["3 attempts x 2m 30s", "= 9m 30s", "10m", "redelivery"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_endpoint_recovers_from_a_consumer_timeout_shorter_than_the_configured_one() {
    let (broker, fixture) = (get_dedicated_broker().await, Fixture::new().await);
    // By default the broker checks for consumer timeouts once a minute.
    broker.run_ctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 500)."]).await;
    let (queue_pattern, policy) = (format!("^{}$", fixture.name), r#"{"consumer-timeout": 1000}"#);
    broker.run_ctl(&["set_policy", &fixture.name, &queue_pattern, policy]).await;
    let bus = fixture.start_bus(fixture.succeeding_endpoint()).await;
    fixture.block_handlers(true);
    bus.send(&fixture.name, &Note(1)).await.unwrap();
    wait_until("the notes", || fixture.received_notes().len() >= 2).await;
    fixture.block_handlers(false);

    bus.send(&fixture.name, &Note(2)).await.unwrap();
    wait_until("the stale deliveries", || {
        fixture.received_notes().contains(&2) && bus.counters().stale_deliveries > 0
    })
    .await;
    assert_eq!(bus.errors(&fixture.name).count().await.unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn messages_that_the_broker_dead_letters_are_listed_and_replayed() {
    let fixture = Fixture::new().await;
    let producer = fixture.start_producer().await;
    producer.send(&fixture.name, &Note(1)).await.unwrap();
    for _ in 0..=20 {
        fixture
            .raw
            .get_message(&fixture.name)
            .await
            .reject(BasicRejectOptions { requeue: true })
            .await
            .unwrap();
    }
    fixture.wait_for_parked(&producer, 1).await;
    fixture.raw.publish(&fixture.name, 2, note_properties(2).with_expiration("1".into())).await;

    let parked = fixture.wait_for_parked(&producer, 2).await;
    assert_eq!(decode_numbers(&parked), [1, 2]);
    for (message, cause) in parked.iter().zip(["delivery_limit", "expired"]) {
        assert_eq!(message.reason(), Reason::Broker);
        assert_eq!(message.header("surebus-original-x-first-death-reason"), Some(cause));
    }
    assert_eq!(producer.errors(&fixture.name).replay(&Filter::all()).await.unwrap(), 2);
    let bus = fixture.start_bus(fixture.succeeding_endpoint()).await;
    fixture.wait_for_notes([1, 2]).await;
    fixture.shutdown_and_assert_empty(bus).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn closing_immediately_after_non_contiguous_acks_loses_none() {
    let fixture = Fixture::new().await;
    let (transport, spec) = fixture.open_transport(&[]).await;
    fixture.start_producer().await.send_batch(&fixture.name, &build_notes(0..4096)).await.unwrap();
    for count in [4096, 2048, 1024, 512, 256, 128, 64] {
        let (mut receiver, mut batch) = (transport.open_receiver(&spec).await.unwrap(), Vec::new());
        receiver.resume(Prefetch::new(count)).await.unwrap();
        while batch.len() < count {
            receiver.next(&mut batch).await.unwrap();
        }
        receiver.pause(&mut batch).await.unwrap();
        for (index, delivery) in batch.into_iter().enumerate() {
            assert!(index % 2 == 0 || delivery.complete());
        }
        receiver.close().await;
        assert_eq!(fixture.raw.wait_for_settled_count(&fixture.name).await as usize, count / 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_shutdown_while_handlers_finish_out_of_order_causes_no_duplicate() {
    let fixture = Fixture::new().await;
    fixture.start_producer().await.send_batch(&fixture.name, &build_notes(0..6000)).await.unwrap();
    for min_received_count in [2000, 4000, 6000] {
        let random_delay = async |_: Context<()>, next: Next| {
            sleep(Duration::from_millis(fastrand::u64(..20))).await;
            next.run().await
        };
        let bus = fixture
            .start_bus(fixture.succeeding_endpoint().concurrency(500).middleware(random_delay))
            .await;
        wait_until("the notes", || fixture.received_notes().len() >= min_received_count).await;
        bus.shutdown().await.unwrap();
        // A message that several shutdowns have released is in the quarantine queue.
        let suspect_count =
            fixture.raw.wait_for_settled_count(&fixture.queue_name("suspect")).await;
        let waiting_count = fixture.raw.wait_for_settled_count(&fixture.name).await + suspect_count;
        assert_eq!(waiting_count as usize + fixture.received_notes().len(), 6000);
    }
    fixture.wait_for_notes(0..6000).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn changing_the_prefetch_under_load_causes_no_loss_duplicate_or_stall() {
    for queue_type in ["quorum", "classic"] {
        let mut fixture = Fixture::new().await;
        fixture.url = format!("{}?queue_type={queue_type}", fixture.url);
        let (transport, spec) = fixture.open_transport(&[]).await;
        fixture
            .start_producer()
            .await
            .send_batch(&fixture.name, &build_notes(0..10_000))
            .await
            .unwrap();
        let mut receiver = transport.open_receiver(&spec).await.unwrap();
        let (mut random, mut unsettled, mut completed) =
            (fastrand::Rng::with_seed(7), Vec::new(), Vec::new());
        while completed.len() < 10_000 {
            receiver.resume(Prefetch::new(random.usize(1..300))).await.unwrap();
            let event = timeout(Duration::from_secs(60), receiver.next(&mut unsettled)).await;
            assert_eq!(event.expect("the receiver stalled").unwrap(), ReceiveEvent::Deliveries);
            random.shuffle(&mut unsettled);
            let unsettled_count =
                if completed.len() + unsettled.len() < 10_000 { unsettled.len() / 2 } else { 0 };
            for delivery in unsettled.drain(unsettled_count..) {
                assert!(delivery.prior_deliveries() < 3, "3 prior deliveries make a suspect");
                completed.push(serde_json::from_slice::<u32>(&delivery.envelope().body).unwrap());
                assert!(delivery.complete());
            }
        }
        receiver.close().await;
        completed.sort_unstable();
        assert!(completed.into_iter().eq(0..10_000));
        assert_eq!(fixture.raw.wait_for_settled_count(&fixture.name).await, 0);
    }
}
