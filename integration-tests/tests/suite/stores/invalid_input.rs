//! Configurations and messages that the inbox and the outbox reject, and the stored row format.

use std::time::Duration;

use surebus::{
    BusBuilder, InboxOptions, MemoryStore, OutboxOptions, Reason, SendErrorKind,
    prelude::*,
    store::{NewRow, OutboxRecord, OutboxStore, ReadLimit},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use surebus_store_sql::SqliteStore;
use tokio::time::sleep;

use super::fixtures::Job;

const PROCESSING_DELAY: Duration = Duration::from_secs(600);

fn builder_with_sending_handler() -> BusBuilder {
    let send = async |job: Job, ctx: Context, _: Tx<MemoryStore>| ctx.send("other", &job).map(drop);
    Bus::builder().endpoint(Endpoint::new("main").handler(Handler::transactional("work", send)))
}

#[tokio::test]
async fn a_bus_does_not_start_with_an_invalid_store_configuration() {
    let (store, unmigrated) =
        (MemoryStore::new(), SqliteStore::connect("sqlite::memory:").await.unwrap());
    let (inbox, outbox) = (Inbox::new(store.clone()), Outbox::new("shop", store.clone()));
    let builder_with_options = |options| Bus::builder().outbox(outbox.clone().options(options));
    let zero_lease = InboxOptions { lease: Duration::ZERO, ..Default::default() };
    let builders = [
        (builder_with_sending_handler(), "has no inbox"),
        (builder_with_sending_handler().inbox(Inbox::new(unmigrated.clone())), "another type"),
        (
            builder_with_sending_handler()
                .inbox(Inbox::new(MemoryStore::new()))
                .outbox(outbox.clone()),
            "different stores",
        ),
        (builder_with_sending_handler().inbox(inbox.options(zero_lease)), "`lease`"),
        (Bus::builder().outbox(Outbox::new("My Shop", store.clone())), "needs a name"),
        (Bus::builder().outbox(Outbox::new("shop", unmigrated)), "`migrate`"),
        (
            builder_with_options(OutboxOptions { batch_size: 0, ..Default::default() }),
            "`batch_size`",
        ),
        (
            builder_with_options(OutboxOptions { max_attempts: 0, ..Default::default() }),
            "`max_attempts`",
        ),
        (
            builder_with_options(OutboxOptions { retention: Duration::MAX, ..Default::default() }),
            "`retention`",
        ),
    ];
    for (builder, cause) in builders {
        assert_contains_all(builder.connect("memory://").await.unwrap_err(), &[cause]);
    }
    store.set_down(true);
    let builder = || Bus::builder().outbox(outbox.clone());
    assert!(builder().connect("memory://").await.unwrap_err().is_outage());
    let bus = builder().start_offline().connect("memory://").await.unwrap();
    wait_for_value("the problem", true, async || bus.health().outbox_problem.is_some()).await;
}

#[tokio::test(start_paused = true)]
async fn an_unstorable_id_or_a_send_without_an_outbox_parks_the_message() {
    let bus = builder_with_sending_handler()
        .inbox(Inbox::new(MemoryStore::new()))
        .connect("memory://")
        .await
        .unwrap();
    for id in ["a\0b", "plain"] {
        bus.send_with("main", &Job { n: 0 }, SendOptions::new().id(id)).await.unwrap();
        sleep(PROCESSING_DELAY).await;
    }
    let parked = bus.errors("main").browse(&Filter::all()).await.unwrap();
    assert_contains_all(parked[0].error().unwrap(), &["NUL"]);
    assert_contains_all(parked[1].error().unwrap(), &["BusBuilder::outbox"]);
    assert_eq!(parked[1].reason(), Reason::Permanent);
}

#[tokio::test]
async fn a_row_that_could_never_be_sent_is_refused_before_it_is_written() {
    let (store, other) = (MemoryStore::new(), MemoryStore::new());
    let outbox = Outbox::new("shop", store.clone());
    let bus = Bus::builder().outbox(outbox.clone()).connect("memory://").await.unwrap();
    let mut transaction = store.begin();
    let cases = [
        (&store, SendOptions::new().key("\0"), "NUL"),
        (&store, SendOptions::new().delay(Duration::MAX), "366 days"),
        (&store, SendOptions::new().id("x".repeat(300)), "size limit"),
        (&other, SendOptions::new(), "no outbox in this store"),
    ];
    for (store, options, cause) in cases {
        let error = bus.within(store, &mut transaction).publish_with(&Job { n: 0 }, options).await;
        assert_eq!(error.clone().unwrap_err().kind(), SendErrorKind::Refused);
        assert_contains_all(error.unwrap_err(), &[cause]);
    }
    transaction.commit();
    assert_eq!(outbox.status().await.unwrap(), Default::default());
}

#[tokio::test(start_paused = true)]
async fn the_row_format_is_stable_and_a_row_of_a_later_version_becomes_dead() {
    let store = MemoryStore::new();
    let outbox = Outbox::new("shop", store.clone());
    let without_relay =
        outbox.clone().options(OutboxOptions { relay: false, ..Default::default() });
    let bus = Bus::builder().outbox(without_relay).connect("memory://").await.unwrap();
    let mut transaction = store.begin();
    let options = SendOptions::new().id("id").key("key").correlation_id("c").header("a", "b");
    bus.within(&store, &mut transaction).publish_with(&Job { n: 1 }, options).await.unwrap();
    transaction.commit();
    let expected = OutboxRecord {
        message_id: "id".into(),
        destination: "topic:job".into(),
        key: Some("key".into()),
        envelope: r#"{"version":1,"type":"job","content_type":"application/json","correlation_id":"c","headers":{"a":"b"}}"#.into(),
        body: r#"{"n":1}"#.into(),
    };
    assert_eq!(
        store.fetch_due_rows("shop", &[], ReadLimit { rows: 1, bytes: 1 }).await.unwrap()[0].record,
        expected
    );

    let record = OutboxRecord { envelope: r#"{"version":2}"#.into(), ..expected };
    store.insert_row("shop", NewRow { record, delay: Duration::ZERO, ticket: None }).await.unwrap();
    let _relay = Bus::builder().outbox(outbox.clone()).connect("memory://").await.unwrap();
    sleep(PROCESSING_DELAY).await;
    assert_contains_all(&outbox.dead().await.unwrap()[0].error, &["version 2"]);
    assert_eq!(outbox.status().await.unwrap().sent, 1);
}
