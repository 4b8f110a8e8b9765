//! Every message can be copied, and a copy has no header or property that the broker acts on.

use std::time::Duration;

use lapin::{
    BasicProperties,
    options::BasicRejectOptions,
    types::{AMQPValue, FieldArray},
};
use surebus::prelude::*;
use surebus_integration_tests::{wait_for_value, wait_until};

use super::{
    brokers::get_dedicated_broker,
    fixture::{Fixture, Note, decode_numbers},
    raw::{RawClient, field_table, long_string, note_properties},
};

/// RabbitMQ's default `frame_max`.
const FRAME_MAX: usize = 128 << 10;

fn redelivering_endpoint(fixture: &Fixture, redelivery_count: u32) -> Endpoint {
    let handler = fixture.recording_handler(|_, _| Err(HandlerError::transient("not yet")));
    Endpoint::new(&fixture.name)
        .handler(handler.redelivery(Redelivery::fixed(redelivery_count, Duration::from_secs(1))))
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_deleted_delay_or_error_queue_is_created_again_for_the_copy() {
    let fixture = Fixture::new().await;
    let bus = fixture.start_bus(redelivering_endpoint(&fixture, 1)).await;
    for (number, queue) in [(1, "delay_1s"), (2, "error")] {
        // The first iteration opens the channels, so the second publishes to a deleted queue on an
        // open one.
        fixture.raw.delete_queue(&fixture.queue_name(queue)).await;
        bus.send(&fixture.name, &Note(number)).await.unwrap();
        assert_eq!(decode_numbers(&fixture.wait_for_parked(&bus, 1).await), [number]);
    }
    fixture.wait_for_notes([1, 1, 2, 2]).await;
    fixture.shutdown_and_assert_empty(bus).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn with_verify_only_a_message_stays_unsettled_while_the_error_queue_is_missing() {
    let fixture = Fixture::new().await;
    fixture.open_transport(&["test.note"]).await;
    let bus = Bus::builder()
        .verify_only()
        .endpoint(fixture.failing_endpoint())
        .connect(&fixture.url)
        .await
        .unwrap();
    fixture.raw.delete_queue(&fixture.queue_name("error")).await;
    bus.send(&fixture.name, &Note(1)).await.unwrap();
    let problem = || bus.health().endpoints[0].problem.clone();
    wait_until("the problem in health", || {
        problem().is_some_and(|text| text.contains(&fixture.queue_name("error")))
    })
    .await;

    fixture.open_transport(&[]).await;
    assert_eq!(decode_numbers(&fixture.wait_for_parked(&bus, 1).await), [1]);
    wait_for_value("the problem in health", None, async || problem()).await;
    fixture.wait_for_notes([1]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn copies_keep_descriptive_properties_and_rename_those_that_the_broker_acts_on() {
    let (broker, fixture) = (get_dedicated_broker().await, Fixture::new().await);
    broker.run_ctl(&["add_user", &fixture.name, "secret"]).await;
    broker.run_ctl(&["set_permissions", &fixture.name, ".*", ".*", ".*"]).await;
    let other_user = RawClient::connect(
        &fixture.url.replace("guest:guest", &format!("{}:secret", fixture.name)),
    )
    .await;
    let cc_queue = fixture.queue_name("cc");
    fixture.raw.declare_queue(&cc_queue, field_table([])).await;
    let bus = fixture.start_bus(redelivering_endpoint(&fixture, 2)).await;

    let cc = AMQPValue::FieldArray(FieldArray::from(vec![long_string(&cc_queue)]));
    let properties = note_properties(1)
        .with_delivery_mode(1)
        .with_expiration("600000".into())
        .with_user_id(fixture.name.as_str().into())
        .with_priority(9)
        .with_content_encoding("identity".into())
        .with_timestamp(1_700_000_000)
        .with_app_id("shop".into())
        .with_reply_to("replies".into())
        .with_headers(field_table([("CC", cc.clone()), ("tenant", long_string("acme"))]));
    other_user.publish(&fixture.name, 1, properties).await;

    let copy = fixture.raw.get_message(&fixture.queue_name("error")).await.properties;
    let headers = copy.headers().clone().unwrap();
    let expected = note_properties(1)
        .with_content_encoding("identity".into())
        .with_timestamp(1_700_000_000)
        .with_app_id("shop".into())
        .with_reply_to("replies".into());
    assert_eq!(copy, expected.with_headers(headers.clone()));
    let headers = headers.inner();
    let external_names = headers.keys().map(|name| name.as_str());
    let external_names =
        external_names.filter(|name| !name.starts_with("surebus-") && *name != "x-delivery-count");
    assert_eq!(external_names.collect::<Vec<_>>(), ["tenant"]);
    let renamed = [
        ("CC", cc),
        ("expiration", long_string("600000")),
        ("user-id", long_string(&fixture.name)),
    ];
    for (name, value) in renamed {
        assert_eq!(headers[format!("surebus-original-{name}").as_str()], value);
    }
    assert!(headers.contains_key("surebus-original-x-death"));
    assert_eq!(fixture.raw.wait_for_settled_count(&cc_queue).await, 1);
    fixture.wait_for_notes([1, 1, 1]).await;
    fixture.shutdown_and_assert_empty(bus).await;
}

/// Properties whose size is within a few bytes of `FRAME_MAX`.
fn build_frame_filling_properties(number: u32) -> BasicProperties {
    let filler = long_string(&"x".repeat(FRAME_MAX - 90));
    note_properties(number)
        .with_headers(field_table([("filler", filler), ("tenant", long_string("acme"))]))
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn headers_that_fill_a_frame_are_still_redelivered_and_parked() {
    let fixture = Fixture::new().await;
    let bus = fixture.start_bus(redelivering_endpoint(&fixture, 1)).await;
    fixture.raw.publish(&fixture.name, 1, build_frame_filling_properties(1)).await;
    let parked = fixture.wait_for_parked(&bus, 1).await;
    assert_eq!(parked[0].header("surebus-dropped-headers"), Some("filler"));
    assert_eq!(
        (parked[0].header("tenant"), parked[0].error()),
        (Some("acme"), Some("note: not yet"))
    );
    fixture.wait_for_notes([1, 1]).await;
    fixture.shutdown_and_assert_empty(bus).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn headers_that_the_broker_has_grown_past_a_frame_are_still_replayed() {
    let fixture = Fixture::new().await;
    let producer = fixture.start_producer().await;
    fixture.raw.publish(&fixture.name, 1, build_frame_filling_properties(1)).await;
    fixture
        .raw
        .get_message(&fixture.name)
        .await
        .reject(BasicRejectOptions { requeue: false })
        .await
        .unwrap();
    fixture.wait_for_parked(&producer, 1).await;
    assert_eq!(producer.errors(&fixture.name).replay(&Filter::all()).await.unwrap(), 1);
    let _bus = fixture.start_bus(fixture.succeeding_endpoint()).await;
    fixture.wait_for_notes([1]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn oversize_values_in_library_headers_do_not_prevent_parking() {
    let fixture = Fixture::new().await;
    let bus = fixture.start_bus(fixture.failing_endpoint()).await;
    let names = ["amqp-app-id", "amqp-content-encoding", "amqp-timestamp", "key"];
    let names = names.map(|name| format!("surebus-{name}"));
    let long_value = long_string(&"x".repeat(300));
    let headers = field_table(names.iter().map(|name| (name.as_str(), long_value.clone())));
    fixture.raw.publish(&fixture.name, 1, note_properties(1).with_headers(headers)).await;
    let copy = fixture
        .raw
        .get_message(&fixture.queue_name("error"))
        .await
        .properties
        .headers()
        .clone()
        .unwrap();
    assert!(names.iter().all(|name| copy.inner()[name.as_str()] == long_value));
    fixture.shutdown_and_assert_empty(bus).await;
}
