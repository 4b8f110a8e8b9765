//! How the outbox reports a problem, to the sender or in the bus's health.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use surebus::{
    MemoryStore, OutboxOptions, SendErrorKind,
    prelude::*,
    store::{BeginOutcome, InboxKey},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use tokio::time::sleep;

use super::{
    fixtures::{
        HOUR, MINUTE, SqlTestStore, commit_jobs, create_outbox, on_sql_stores, start_bus,
        wait_for_outbox_problem,
    },
    restricted_broker::RestrictedBroker,
};
use crate::stores::fixtures::Job;

on_sql_stores!(a_permanent_store_error_is_a_refusal);

async fn a_permanent_store_error_is_a_refusal<T: SqlTestStore>(store: &T) {
    let (bus, _) = start_bus(&create_outbox(store, 1)).await;
    store.execute("DROP TABLE surebus_outbox").await;
    let keys = [InboxKey { endpoint: "a".into(), handler: "b".into(), message_id: "c".into() }];
    let BeginOutcome::Open(mut transaction) =
        store.begin_transaction(&keys, HOUR, HOUR).await.unwrap()
    else {
        panic!("a new inbox key is in use")
    };
    let error = bus.within(store, &mut transaction).publish(&Job { n: 0 }).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Refused, "{error}");
    assert_contains_all(error, &["surebus_outbox"]);
}

#[tokio::test(start_paused = true)]
async fn rows_that_no_relay_sends_show_in_health() {
    let store = MemoryStore::new();
    let options = OutboxOptions { relay: false, ..Default::default() };
    let (bus, _) = start_bus(&create_outbox(&store, 1).options(options)).await;
    commit_jobs(&bus, &store, "main", &[100], SendOptions::new().delay(HOUR)).await;
    sleep(HOUR).await;
    assert_eq!(bus.health().outbox_problem, None);
    assert_contains_all(wait_for_outbox_problem(&bus).await, &["no relay"]);

    let _relay = start_bus(&create_outbox(&store, 1)).await;
    wait_for_value("`outbox_problem`", None, async || bus.health().outbox_problem).await;
}

#[tokio::test(start_paused = true)]
async fn rows_that_are_refused_or_unconfirmed_show_in_health() {
    let store = MemoryStore::new();
    let (bus, _) = start_bus(&create_outbox(&store, 100)).await;
    commit_jobs(&bus, &store, "missing", &[100], SendOptions::new()).await;
    assert_contains_all(wait_for_outbox_problem(&bus).await, &["1 failed row", "endpoint:missing"]);

    let store = MemoryStore::new();
    let (bus, _) = start_bus(&create_outbox(&store, 1)).await;
    bus.pause("main").unwrap();
    commit_jobs(&bus, &store, "main", &[100], SendOptions::new()).await;
    assert_contains_all(
        wait_for_outbox_problem(&bus).await,
        &["endpoint:main", "the relay is running"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_missing_permission_on_the_broker_shows_in_health_and_consumes_no_attempt() {
    let (store, may_send) = (MemoryStore::new(), Arc::new(AtomicBool::new(false)));
    let outbox = create_outbox(&store, 1);
    let broker = RestrictedBroker { may_send: Arc::clone(&may_send), ..Default::default() };
    let bus = Bus::builder().outbox(outbox.clone()).start(broker).await.unwrap();
    let mut transaction = store.begin();
    bus.within(&store, &mut transaction).publish(&Job { n: 0 }).await.unwrap();
    transaction.commit();
    sleep(MINUTE).await;
    assert_contains_all(
        wait_for_outbox_problem(&bus).await,
        &["1 failed row", "no write permission"],
    );

    may_send.store(true, Ordering::Relaxed);
    wait_for_value("the rows sent", 1, async || outbox.status().await.unwrap().sent).await;
}
