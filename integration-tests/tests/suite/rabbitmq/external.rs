//! Queues and exchanges that an external system owns.

use std::time::Duration;

use lapin::{ExchangeKind, options::ExchangeDeclareOptions, types::AMQPValue};
use surebus::{MemoryStore, SendErrorKind, prelude::*};
use surebus_integration_tests::{assert_contains_all, wait_for_value, wait_until};

use super::{
    fixture::{Fixture, Note, decode_numbers},
    raw::{field_table, long_string, note_properties},
};
use crate::{cloud_events::Events, examples::run_python_client};

/// Declares an exchange with settings that no declaration by the bus would match.
async fn declare_external_exchange(fixture: &Fixture, kind: ExchangeKind) -> String {
    let name = format!("Legacy_{}", fixture.name);
    let options = ExchangeDeclareOptions { auto_delete: true, ..Default::default() };
    let declared =
        fixture.raw.channel.exchange_declare((&*name).into(), kind, options, field_table([]));
    declared.await.unwrap();
    name
}

/// Declares the queue of an external consumer, and binds it to `exchange` with `key`.
async fn declare_external_queue(fixture: &Fixture, exchange: &str, key: &str) -> String {
    let (queue, channel) = (fixture.queue_name("External"), &fixture.raw.channel);
    fixture
        .raw
        .declare_queue(&queue, field_table([("x-max-priority", AMQPValue::LongInt(3))]))
        .await;
    let bound = channel.queue_bind(
        (&*queue).into(),
        exchange.into(),
        key.into(),
        Default::default(),
        field_table([]),
    );
    bound.await.unwrap();
    queue
}

/// An endpoint that fails each note until it is parked, and succeeds on its replay.
fn fail_until_replayed_endpoint(fixture: &Fixture) -> Endpoint {
    let handler = fixture.recording_handler(|_, ctx| match ctx.header("surebus-pending") {
        Some(_) if ctx.redeliveries() == 0 => Ok(()),
        _ => Err("boom".into()),
    });
    Endpoint::new(&fixture.name)
        .handler(handler.redelivery(Redelivery::fixed(1, Duration::from_millis(1))))
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_binding_receives_only_its_keys_and_copies_reach_no_other_queue() {
    let fixture = Fixture::new().await;
    let exchange = declare_external_exchange(&fixture, ExchangeKind::Topic).await;
    let external_queue = declare_external_queue(&fixture, &exchange, "orders.#").await;
    let bus = fixture
        .start_bus(fail_until_replayed_endpoint(&fixture).bind(&exchange, "orders.*.eu"))
        .await;
    for (number, key) in [(1, "orders.paid.eu"), (2, "orders.paid.us"), (3, "nobody")] {
        bus.publish_with(&Note(number), SendOptions::new().exchange(&exchange, key)).await.unwrap();
    }

    let parked = fixture.wait_for_parked(&bus, 1).await;
    let routing = ["exchange", "routing-key"]
        .map(|name| parked[0].header(&format!("surebus-original-{name}")));
    assert_eq!(
        (decode_numbers(&parked), routing),
        (vec![1], [Some(&*exchange), Some("orders.paid.eu")])
    );
    bus.errors(&fixture.name).replay(&Filter::all()).await.unwrap();
    fixture.wait_for_notes([1, 1, 1]).await;
    assert_eq!(
        (bus.counters().unrouted, fixture.raw.wait_for_settled_count(&external_queue).await),
        (1, 2)
    );
    fixture.shutdown_and_assert_empty(bus).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_handler_publishes_with_routing_keys_under_ids_that_differ_by_key() {
    let fixture = Fixture::new().await;
    let exchange = declare_external_exchange(&fixture, ExchangeKind::Direct).await;
    let queue = declare_external_queue(&fixture, &exchange, "eu").await;
    declare_external_queue(&fixture, &exchange, "us").await;
    let handler = fixture.recording_handler(|note, ctx| {
        let exchange = format!("Legacy_{}", ctx.endpoint());
        let key = ctx.header("key").unwrap();
        ctx.publish_with(&note, SendOptions::new().exchange(exchange, key)).map(drop)
    });
    let bus = fixture.start_bus(Endpoint::new(&fixture.name).handler(handler)).await;
    let mut ids = Vec::new();
    for key in ["eu", "us", "eu"] {
        bus.send_with(&fixture.name, &Note(1), SendOptions::new().id("a").header("key", key))
            .await
            .unwrap();
        let delivery = fixture.raw.get_message(&queue).await;
        assert_eq!((delivery.routing_key.as_str(), &*delivery.data), (key, &b"1"[..]));
        ids.push(delivery.properties.message_id().clone().unwrap());
    }
    assert!(ids[0] != ids[1] && ids[0] == ids[2], "{ids:?}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_outbox_publishes_schedules_and_cancels_with_any_routing_key() {
    const KEY: &str = "eu:\"west\", 1";
    let (fixture, store) = (Fixture::new().await, MemoryStore::new());
    let exchange = declare_external_exchange(&fixture, ExchangeKind::Direct).await;
    let queue = declare_external_queue(&fixture, &exchange, KEY).await;
    let bus = Bus::builder()
        .outbox(Outbox::new("shop", store.clone()))
        .connect(&fixture.url)
        .await
        .unwrap();
    let delayed_options =
        |millis| SendOptions::new().exchange(&exchange, KEY).delay(Duration::from_millis(millis));

    let mut transaction = store.begin();
    bus.within(&store, &mut transaction).publish_with(&Note(1), delayed_options(0)).await.unwrap();
    transaction.commit();
    assert_eq!(fixture.raw.get_message(&queue).await.data, b"1");
    bus.publish_with(&Note(2), delayed_options(50)).await.unwrap();
    assert_eq!(fixture.raw.get_message(&queue).await.data, b"2");

    let stored = serde_json::to_string(
        &bus.schedule_publish(&Note(3), delayed_options(3_600_000)).await.unwrap(),
    );
    let scheduled = async || bus.outbox().unwrap().status().await.unwrap().scheduled;
    assert_eq!(scheduled().await, 1);
    bus.cancel(&serde_json::from_str(&stored.unwrap()).unwrap()).await.unwrap();
    assert_eq!(scheduled().await, 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_missing_external_entity_is_named_in_the_error_and_never_created() {
    let fixture = Fixture::new().await;
    let absent = format!("Absent_{}", fixture.name);
    for endpoint in [
        fixture.succeeding_endpoint().attach(&absent),
        fixture.succeeding_endpoint().bind(&absent, "key"),
        fixture.succeeding_endpoint().attach_queue(&absent),
    ] {
        let error = Bus::builder().endpoint(endpoint).connect(&fixture.url).await.unwrap_err();
        assert!(!error.is_outage(), "{error}");
        assert_contains_all(error, &[&absent]);
    }
    let (bus, long_key) = (fixture.start_producer().await, "k".repeat(256));
    for (exchange, key, cause) in [
        (&*absent, "key", "does not exist"),
        ("", "key", "empty"),
        ("amq.topic", &long_key, "routing key"),
    ] {
        let error = bus
            .publish_with(&Note(1), SendOptions::new().exchange(exchange, key))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), SendErrorKind::Refused);
        assert_contains_all(error, &[cause]);
    }
    let result =
        bus.send_with(&fixture.name, &Note(1), SendOptions::new().exchange("amq.topic", "")).await;
    assert_contains_all(result.unwrap_err(), &["publish it instead"]);
    assert!(fixture.raw.find_queue(&absent).await.is_none());

    for (endpoint, cause) in [
        (fixture.succeeding_endpoint().attach_queue(&fixture.name), "its own"),
        (fixture.succeeding_endpoint().attach_queue(&absent).ordered(Ordered::HoldKey), "order"),
    ] {
        assert_contains_all(
            Bus::builder().endpoint(endpoint).connect(&fixture.url).await.unwrap_err(),
            &[cause],
        );
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_attached_queue_supports_redelivery_and_replay_and_recovers_from_deletion() {
    let fixture = Fixture::new().await;
    let (queue, arguments) =
        (fixture.queue_name("Legacy"), field_table([("x-max-priority", AMQPValue::LongInt(3))]));
    fixture.raw.declare_queue(&queue, arguments.clone()).await;
    fixture.raw.publish(&queue, 1, note_properties(1)).await;
    let bus = fixture.start_bus(fail_until_replayed_endpoint(&fixture).attach_queue(&queue)).await;
    assert_eq!(fixture.wait_for_parked(&bus, 1).await[0].id().unwrap().as_str(), "1");
    bus.errors(&fixture.name).replay(&Filter::all()).await.unwrap();
    fixture.wait_for_notes([1, 1, 1]).await;

    let problem = || bus.health().endpoints[0].problem.clone();
    fixture.raw.delete_queue(&queue).await;
    wait_until("health to name the queue", || problem().is_some_and(|text| text.contains(&queue)))
        .await;
    fixture.raw.declare_queue(&queue, arguments).await;
    fixture.raw.publish(&queue, 2, note_properties(2)).await;
    assert_eq!(decode_numbers(&fixture.wait_for_parked(&bus, 1).await), [2]);
    assert_eq!(problem(), None);
    fixture.shutdown_and_assert_empty(bus).await;
    assert_eq!(fixture.raw.wait_for_settled_count(&queue).await, 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_backlog_stays_in_its_attached_queue_while_the_endpoint_is_full_and_survives_pauses() {
    const NOTE_COUNT: u32 = 4000;
    let fixture = Fixture::new().await;
    // This queue drops a message that is requeued three times.
    let arguments = field_table([
        ("x-queue-type", long_string("quorum")),
        ("x-delivery-limit", AMQPValue::LongInt(2)),
    ]);
    let queue = fixture.queue_name("Legacy");
    fixture.raw.declare_queue(&queue, arguments).await;
    fixture
        .raw
        .publish_all(&queue, (0..NOTE_COUNT).map(|number| (number, note_properties(number))))
        .await;
    fixture.block_handlers(true);
    let bus =
        fixture.start_bus(fixture.succeeding_endpoint().concurrency(1).attach_queue(&queue)).await;
    let is_full = async || bus.waiting(&fixture.name).await.unwrap() >= 1024;
    wait_for_value("the endpoint to be full", true, is_full).await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert!(fixture.raw.wait_for_settled_count(&queue).await >= 1000);

    fixture.block_handlers(false);
    for _ in 0..10 {
        bus.pause(&fixture.name).unwrap();
        tokio::time::sleep(Duration::from_millis(20)).await;
        bus.resume(&fixture.name).unwrap();
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    fixture.wait_for_notes(0..NOTE_COUNT).await;
    fixture.shutdown_and_assert_empty(bus).await;
    assert_eq!(fixture.raw.wait_for_settled_count(&queue).await, 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ and Python: run scripts/test"]
async fn cloud_events_of_the_python_sdk_are_read_from_an_attached_exchange() {
    let (fixture, events) = (Fixture::new().await, Events::default());
    let exchange = declare_external_exchange(&fixture, ExchangeKind::Topic).await;
    let bus = fixture.start_bus(events.endpoint(&fixture.name).attach(&exchange)).await;
    run_python_client("cloud_events.py", &[&fixture.url, &exchange]).await;
    events.wait_for_all().await;
    fixture.shutdown_and_assert_empty(bus).await;
}
