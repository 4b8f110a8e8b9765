//! A scan consumes every parked message, and must requeue exactly the remaining ones, in their
//! order.

use surebus::{ParkedMessage, prelude::*};

use super::{
    fixture::{Fixture, Note, decode_numbers},
    raw::note_properties,
};

async fn create_parked_notes(count: u32) -> (Fixture, Bus) {
    let fixture = Fixture::new().await;
    let bus = fixture.start_producer().await;
    fixture
        .raw
        .publish_all(
            &fixture.queue_name("error"),
            (0..count).map(|number| (number, note_properties(number))),
        )
        .await;
    (fixture, bus)
}

fn odd_notes_filter() -> Filter {
    Filter::all().matching(|message: &ParkedMessage| message.decode::<Note>().unwrap().0 % 2 == 1)
}

async fn assert_parked_notes(
    bus: &Bus,
    fixture: &Fixture,
    expected: impl IntoIterator<Item = u32>,
) {
    let (errors, expected) = (bus.errors(&fixture.name), expected.into_iter().collect::<Vec<_>>());
    assert_eq!(errors.count().await.unwrap(), expected.len() as u64);
    let actual = decode_numbers(&errors.browse(&Filter::all()).await.unwrap());
    let first_mismatch = actual.iter().zip(&expected).find(|(actual, expected)| actual != expected);
    assert_eq!((actual.len(), first_mismatch), (expected.len(), None));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn full_and_partial_browsing_keep_the_order() {
    let (fixture, bus) = create_parked_notes(3000).await;
    for limit in [1, 8, 100, 2000] {
        let browsed = bus.errors(&fixture.name).browse(&Filter::all().limit(limit)).await.unwrap();
        assert!(decode_numbers(&browsed).into_iter().eq(0..limit as u32));
        assert_parked_notes(&bus, &fixture, 0..3000).await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn purging_the_oldest_keeps_the_order_of_the_rest() {
    let (fixture, bus) = create_parked_notes(100).await;
    let mut purged_count = 0;
    for limit in [1, 7, 8, 9, 40] {
        assert_eq!(
            bus.errors(&fixture.name).purge(&Filter::all().limit(limit)).await.unwrap(),
            limit
        );
        purged_count += limit as u32;
        assert_parked_notes(&bus, &fixture, purged_count..100).await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn repeated_browsing_never_reaches_a_delivery_limit() {
    let (fixture, bus) = create_parked_notes(3).await;
    for _ in 0..25 {
        assert_parked_notes(&bus, &fixture, 0..3).await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn purging_every_other_message_leaves_exactly_the_others() {
    let (fixture, bus) = create_parked_notes(20_000).await;
    assert_eq!(bus.errors(&fixture.name).purge(&odd_notes_filter()).await.unwrap(), 10_000);
    assert_parked_notes(&bus, &fixture, (0..20_000).step_by(2)).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn replaying_every_other_message_leaves_no_duplicate() {
    let (fixture, bus) = create_parked_notes(20_000).await;
    assert_eq!(bus.errors(&fixture.name).replay(&odd_notes_filter()).await.unwrap(), 10_000);
    assert_parked_notes(&bus, &fixture, (0..20_000).step_by(2)).await;
    assert_eq!(bus.waiting(&fixture.name).await.unwrap(), 10_000);
}
