//! Running buses whose topic is deleted, or has a full subscriber.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use lapin::types::AMQPValue;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{MemoryStore, prelude::*};
use surebus_integration_tests::{assert_contains_all, wait_for_value, wait_until};

use super::{
    brokers::create_vhost,
    fixture::{Fixture, Note, build_notes},
    raw::{field_table, long_string},
};
use crate::servers::Proxy;

const TOPIC: &str = "test.note";

async fn start_outbox_bus(url: &str) -> (Bus, MemoryStore) {
    let store = MemoryStore::new();
    let builder = Bus::builder().outbox(Outbox::new("shop", store.clone()));
    (builder.connect(url).await.unwrap(), store)
}

async fn publish_from_outbox((bus, store): &(Bus, MemoryStore), notes: &[Note]) {
    let mut transaction = store.begin();
    for note in notes {
        bus.within(store, &mut transaction).publish(note).await.unwrap();
    }
    transaction.commit();
}

async fn wait_for_notes_below(fixture: &Fixture, count: u32) {
    wait_until("every note", || {
        (0..count).all(|number| fixture.received_notes().contains(&number))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn no_publish_is_lost_after_the_only_binding_is_deleted() {
    let fixture = Fixture::connect(create_vhost().await).await;
    let _subscriber = fixture.start_bus(fixture.succeeding_endpoint()).await;
    let (direct, outbox) = (fixture.start_producer().await, start_outbox_bus(&fixture.url).await);
    direct.publish(&Note(0)).await.unwrap();
    publish_from_outbox(&outbox, &[Note(1)]).await;
    wait_for_notes_below(&fixture, 2).await;

    fixture.raw.unbind_queue(&fixture.name, TOPIC, "").await;
    publish_from_outbox(&outbox, &build_notes(3..20)).await;
    direct.publish(&Note(2)).await.unwrap();
    wait_for_notes_below(&fixture, 20).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn both_subscribers_get_every_publish_after_their_exchange_is_deleted() {
    let (url, mut fixtures) = (create_vhost().await, Vec::new());
    let proxy = Proxy::start(&url);
    for _ in 0..2 {
        let mut fixture = Fixture::connect(url.clone()).await;
        fixture.url = proxy.url();
        let subscriber = fixture.start_bus(fixture.succeeding_endpoint()).await;
        fixtures.push((fixture, subscriber));
    }
    let direct = Bus::builder().connect(&url).await.unwrap();
    let outbox = start_outbox_bus(&url).await;
    direct.publish(&Note(0)).await.unwrap();
    publish_from_outbox(&outbox, &[Note(1)]).await;
    wait_for_notes_below(&fixtures[1].0, 2).await;

    // The subscribers cannot reach the broker until both publishers have found the exchange
    // missing.
    proxy.set_black_hole(true);
    fixtures[0].0.raw.delete_exchange(TOPIC).await;
    publish_from_outbox(&outbox, &build_notes(3..20)).await;
    let reconnect = async {
        for bus in [&direct, &outbox.0] {
            let is_held = || bus.health().destination_problems.concat().contains("deleted");
            wait_until("the hold in health", is_held).await;
        }
        proxy.set_black_hole(false);
    };
    tokio::join!(direct.publish(&Note(2)), reconnect).0.unwrap();
    for (fixture, _) in &fixtures {
        wait_for_notes_below(fixture, 20).await;
    }
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "test.trigger")]
struct Trigger;

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_full_subscriber_causes_few_duplicates_and_is_reported_in_health() {
    let fixture = Fixture::connect(create_vhost().await).await;
    let _healthy = fixture.start_bus(fixture.succeeding_endpoint()).await;
    let full_arguments =
        [("x-max-length", AMQPValue::LongInt(0)), ("x-overflow", long_string("reject-publish"))];
    fixture.raw.declare_queue("full", field_table(full_arguments)).await;
    let (options, arguments) = Default::default();
    let bound =
        fixture.raw.channel.queue_bind("full".into(), TOPIC.into(), "".into(), options, arguments);
    bound.await.unwrap();

    let run_count = Arc::new(Mutex::new(0));
    let handler = Handler::new("trigger", {
        let run_count = Arc::clone(&run_count);
        move |_: Trigger, ctx: Context<()>| {
            *run_count.lock() += 1;
            async move { build_notes(10..20).iter().try_for_each(|note| ctx.publish(note).map(drop)) }
        }
    });
    let handler_bus = fixture.start_bus(Endpoint::new("trigger").handler(handler)).await;
    let outbox = start_outbox_bus(&fixture.url).await;
    let started_at = Instant::now();
    handler_bus.send("trigger", &Trigger).await.unwrap();
    publish_from_outbox(&outbox, &build_notes(0..10)).await;

    let count_copies =
        |number| fixture.received_notes().iter().filter(|seen| **seen == number).count();
    wait_until("a resend from each", || count_copies(0) > 1 && count_copies(10) > 1).await;
    for bus in [&handler_bus, &outbox.0] {
        assert_contains_all(
            bus.health().destination_problems.concat(),
            &[TOPIC, "full", "max-length"],
        );
    }
    fixture.raw.delete_queue("full").await;
    for bus in [&handler_bus, &outbox.0] {
        wait_for_value("the problems", 0, async || bus.health().destination_problems.len()).await;
    }
    wait_for_notes_below(&fixture, 20).await;

    // This is the rate of 10 copies in 30 seconds.
    let max_copies =
        1 + started_at.elapsed().div_duration_f64(Duration::from_millis(3334)) as usize;
    assert!(
        (0..20).all(|number| count_copies(number) <= max_copies),
        "{:?}",
        fixture.received_notes()
    );
    assert_eq!(*run_count.lock(), 1);
}
