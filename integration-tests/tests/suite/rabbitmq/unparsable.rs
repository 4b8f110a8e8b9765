//! Messages that RabbitMQ accepts and lapin cannot parse. `python/rabbitmq_unparsable.py` sends
//! them.

use surebus::{HeaderValue, ParkedMessage, Reason, prelude::*};
use surebus_integration_tests::wait_for_value;

use super::fixture::{Fixture, decode_numbers};
use crate::examples::run_python_client;

/// Each odd-numbered note is unparsable in a different way. One more message follows, whose type is
/// binary.
const NOTE_COUNT: u32 = 15;

async fn send_unparsable_notes(fixture: &Fixture, queue: &str) {
    run_python_client("rabbitmq_unparsable.py", &[&fixture.url, queue]).await;
}

fn get_original_bytes<'a>(message: &'a ParkedMessage, name: &str) -> &'a [u8] {
    match &message.headers()[&format!("surebus-original-{name}")] {
        HeaderValue::Other { encoded, .. } => &encoded[5..],
        HeaderValue::Text(_) => panic!("{name} is not bytes"),
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn messages_with_binary_properties_are_handled_like_any_other() {
    for queue_type in ["quorum", "classic"] {
        let fixture = Fixture::new().await;
        let url = format!("{}?queue_type={queue_type}", fixture.url);
        let bus =
            Bus::builder().endpoint(fixture.succeeding_endpoint()).connect(&url).await.unwrap();
        send_unparsable_notes(&fixture, &fixture.name).await;
        fixture.wait_for_notes(0..NOTE_COUNT).await;
        wait_for_value("the skipped", 1, async || {
            bus.skipped(&fixture.name).count().await.unwrap()
        })
        .await;
        let skipped = bus.skipped(&fixture.name).browse(&Filter::all()).await.unwrap();
        assert_eq!(
            (skipped[0].reason(), skipped[0].message_type()),
            (Reason::UnknownType, Some("0xfffe"))
        );
        assert_eq!(bus.errors(&fixture.name).count().await.unwrap(), 0);
        fixture.shutdown_and_assert_empty(bus).await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn parked_messages_with_binary_properties_are_listed_and_replayed_with_their_bytes() {
    let fixture = Fixture::new().await;
    let bus = fixture.start_bus(fixture.failing_endpoint().concurrency(1)).await;
    send_unparsable_notes(&fixture, &fixture.queue_name("error")).await;
    assert_eq!(
        decode_numbers(&fixture.wait_for_parked(&bus, 16).await),
        Vec::from_iter(0..=NOTE_COUNT)
    );
    assert_eq!(bus.errors(&fixture.name).replay(&Filter::all()).await.unwrap(), 16);

    let copies = fixture.wait_for_parked(&bus, NOTE_COUNT.into()).await;
    assert_eq!(decode_numbers(&copies), Vec::from_iter(0..NOTE_COUNT));
    assert!(copies.iter().all(|copy| copy.header("tenant") == Some("acme")));
    assert_eq!(copies[1].envelope().correlation_id.as_deref(), Some("0xfffe"));
    assert_eq!(get_original_bytes(&copies[1], "correlation-id"), b"\xff\xfe");
    assert_eq!(copies[3].id().unwrap().as_str(), "0xfffe");
    assert_eq!(get_original_bytes(&copies[5], "message-id"), [0xff; 255]);
    assert_eq!(get_original_bytes(&copies[7], "headers"), b"\x02\xff\xfet\x01");
}
