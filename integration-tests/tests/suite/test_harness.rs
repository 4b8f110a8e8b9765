//! `surebus::testing`, as an application uses it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use surebus::{
    ClaimCheck, MemoryBlobs, Reason, Translation,
    prelude::*,
    store::{MemoryStore, TransactionalStore},
    testing::{self, Harness},
    transport::Envelope,
};
use surebus_integration_tests::assert_contains_all;
use surebus_store_sql::{Dialect, SqlStore, SqliteStore};

const HOUR: Duration = Duration::from_hours(1);

#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "charge")]
struct Charge(u32);

#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "charged")]
struct Charged(u32);

#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "remind")]
struct Remind(u32);

/// Fails until the message has been redelivered `n` times.
async fn charge(Charge(n): Charge, ctx: Context) -> Result<(), HandlerError> {
    if ctx.redeliveries() < n {
        return Err("the bank is closed".into());
    }
    ctx.publish(&Charged(n))?;
    ctx.send_with("billing", &Remind(n), SendOptions::new().delay(24 * HOUR)).map(drop)
}

fn build_billing_endpoint(charge: Handler, wait: Duration) -> Endpoint {
    let charge = charge.retry(Retry::fixed(2, wait)).redelivery(Redelivery::exponential(3, HOUR));
    Endpoint::new("billing")
        .handler(charge)
        .handler(Handler::new("remind", async |_: Remind, _: Context| Ok(())))
}

async fn start_harness() -> Harness {
    let billing = build_billing_endpoint(Handler::new("charge", charge), Duration::from_mins(1));
    testing::start(Bus::builder().endpoint(billing)).await.unwrap()
}

async fn start_harness_with_store<T: TransactionalStore + surebus::store::OutboxStore>(
    store: &T,
) -> Harness {
    let handler = Handler::transactional("charge", |message, ctx, _: Tx<T>| charge(message, ctx));
    let builder =
        Bus::builder().inbox(Inbox::new(store.clone())).outbox(Outbox::new("shop", store.clone()));
    testing::start(builder.endpoint(build_billing_endpoint(handler, Duration::from_millis(1))))
        .await
        .unwrap()
}

fn extract_panic_message(panic: Box<dyn std::any::Any + Send>) -> String {
    *panic.downcast().unwrap()
}

#[tokio::test(start_paused = true)]
async fn idle_waits_for_retries_and_advance_delivers_only_due_messages() {
    let harness = start_harness().await;
    harness.send("billing", &Charge(2)).await.unwrap();
    harness.idle().await;
    harness.failed::<Charge>().exactly(2);
    harness.advance(HOUR - Duration::from_secs(1)).await;
    harness.failed::<Charge>().exactly(2);
    harness.scheduled::<Charge>().none();

    harness.advance(3 * HOUR).await;
    assert_eq!(harness.handled::<Charge>().by("charge").on("billing").one(), Charge(2));
    assert_eq!(
        (harness.published::<Charged>().one(), harness.scheduled::<Remind>().one()),
        (Charged(2), Remind(2))
    );
    harness.sent::<Charge>().on("billing").one();
    harness.sent::<Remind>().none();
    harness.handled::<Charge>().by("remind").none();
    harness.handled::<Charge>().matching(|message| message.0 == 3).none();

    harness.drain().await;
    harness.scheduled::<Remind>().none();
    assert_eq!(harness.sent::<Remind>().one(), harness.handled::<Remind>().one());
    assert_eq!(harness.elapsed().as_secs() / 60, 27 * 60 + 2);
    harness.parked().none();
}

#[tokio::test(start_paused = true)]
async fn exhausted_redeliveries_park_and_a_failed_assertion_prints_the_event_log() {
    let harness = start_harness().await;
    harness.send("billing", &Charge(9)).await.unwrap();
    harness.drain().await;
    assert_eq!(harness.parked().on("billing").one().attempts(), Some(8));
    assert_eq!(harness.published::<Fault<Charge>>().one().message, Some(Charge(9)));
    assert_eq!(harness.elapsed().as_secs() / 60, 7 * 60 + 4);

    let failure = catch_unwind(AssertUnwindSafe(|| harness.published::<Charged>().one()));
    assert_contains_all(
        extract_panic_message(failure.unwrap_err()),
        &[
            "expected 1 `charged` published, but found 0",
            "0.000s  charge 9 went to endpoint `billing`",
            "charge 9 failed in `charge` on `billing`: the bank is closed",
            "charge 9 goes back to endpoint `billing` in 4h",
            "charge 9 was parked in `billing_error`: charge: the bank is closed",
        ],
    );
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_schedule_and_a_paused_endpoint_do_not_block_a_drain() {
    let harness = start_harness().await;
    let schedule =
        harness.schedule_publish(&Charged(1), SendOptions::new().delay(HOUR)).await.unwrap();
    harness.scheduled::<Charged>().one();
    harness.cancel(&schedule).await.unwrap();
    harness.pause("billing").unwrap();
    harness.send("billing", &Remind(1)).await.unwrap();
    harness.drain().await;
    harness.scheduled::<Charged>().none();
    harness.published::<Charged>().none();
    harness.handled::<Remind>().none();
    assert!(harness.elapsed() < HOUR);

    harness.resume("billing").unwrap();
    harness.idle().await;
    harness.handled::<Remind>().one();
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_never_idle_fails_the_wait_instead_of_hanging() {
    let stuck = Handler::new("stuck", async |_: Charge, _: Context| Err("no".into()));
    let stuck = Endpoint::new("billing")
        .handler(stuck.retry(Retry::fixed(2, HOUR)))
        .ordered(Ordered::HoldKey);
    let resend = Handler::new("again", async |message: Charge, ctx: Context| {
        ctx.send("billing", &message).map(drop)
    });
    for (endpoint, cause) in
        [(stuck, "after 1day"), (Endpoint::new("billing").handler(resend), "events")]
    {
        let harness = testing::start(Bus::builder().endpoint(endpoint)).await.unwrap();
        harness.send("billing", &Charge(1)).await.unwrap();
        let failure = AssertUnwindSafe(harness.idle()).catch_unwind().await.unwrap_err();
        assert_contains_all(extract_panic_message(failure), &["still busy", cause, "on `billing`"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_with_external_sources_starts_and_receives_their_messages() {
    let relay = Handler::new("relay", async |Charge(n): Charge, ctx: Context| {
        ctx.publish_with(&Charged(n), SendOptions::new().exchange("Erp", "paid")).map(drop)
    });
    let endpoint =
        Endpoint::new("billing").handler(relay).bind("Erp", "due").attach_queue("Erp_In");
    let endpoint = endpoint.translate(|_| Ok(Translation::new().message_type("charge")));
    let harness = testing::start(Bus::builder().verify_only().endpoint(endpoint)).await.unwrap();
    for body in ["7", "junk"] {
        harness
            .deliver("billing", Envelope { body: body.into(), ..Envelope::default() })
            .await
            .unwrap();
    }
    harness.idle().await;
    assert_eq!(harness.published::<Charged>().routed("Erp", "paid").one(), Charged(7));
    harness.published::<Charged>().routed("Erp", "due").none();
    assert_eq!(harness.parked().one().reason(), Reason::Undecodable);
    harness.shutdown().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn claim_checked_messages_are_recorded_with_their_bodies() {
    let claim_check = ClaimCheck::new(MemoryBlobs::new()).threshold(0).delete_after_consume();
    let billing = build_billing_endpoint(Handler::new("charge", charge), HOUR);
    let harness =
        testing::start(Bus::builder().claim_check(claim_check).endpoint(billing)).await.unwrap();
    harness.send("billing", &Charge(1)).await.unwrap();
    harness.drain().await;
    assert_eq!(
        (harness.sent::<Charge>().one(), harness.handled::<Charge>().one()),
        (Charge(1), Charge(1))
    );
    assert_eq!(harness.published::<Charged>().one(), Charged(1));
}

/// Sends the same message id twice, with redeliveries that take three hours.
async fn charge_twice(harness: &Harness) {
    for _ in 0..2 {
        harness.send_with("billing", &Charge(2), SendOptions::new().id("once")).await.unwrap();
    }
    harness.advance(4 * HOUR).await;
    harness.handled::<Charge>().matching(|message| message.0 == 2).one();
    harness.published::<Charged>().matching(|message| message.0 == 2).one();
    harness.scheduled::<Remind>().matching(|message| message.0 == 2).one();
    harness.parked().none();
}

#[tokio::test(start_paused = true)]
async fn with_the_memory_store_an_outbox_and_an_inbox_follow_the_paused_clock() {
    let store = MemoryStore::new();
    let harness = start_harness_with_store(&store).await;
    let mut transaction = store.begin();
    harness.within(&store, &mut transaction).send("billing", &Charge(1)).await.unwrap();
    transaction.commit();
    charge_twice(&harness).await;
    harness.handled::<Remind>().none();
    harness.drain().await;
    assert_eq!(harness.handled::<Remind>().all(), [Remind(1), Remind(2)]);
    assert_eq!(harness.sent::<Remind>().all(), [Remind(1), Remind(2)]);
}

#[tokio::test(start_paused = true)]
async fn the_event_log_shows_the_error_of_a_dead_outbox_row() {
    let store = MemoryStore::new();
    let harness = start_harness_with_store(&store).await;
    let mut transaction = store.begin();
    harness.within(&store, &mut transaction).send("nowhere", &Charge(1)).await.unwrap();
    transaction.commit();
    harness.drain().await;
    assert_eq!(harness.outbox().unwrap().status().await.unwrap().dead, 1);
    assert_contains_all(format!("{harness:?}"), &["charge 1 was refused for endpoint `nowhere`"]);
}

#[tokio::test]
async fn on_sqlite_the_outbox_is_waited_for_and_the_delays_of_the_broker_are_still_skipped() {
    let directory = tempfile::tempdir().unwrap();
    let file = format!("sqlite://{}", directory.path().join("shop.db").display());
    for url in [&file, "sqlite::memory:"] {
        let store = SqliteStore::connect(url).await.unwrap();
        store.migrate().await.unwrap();
        let harness = start_harness_with_store(&store).await;
        let mut transaction = store.begin().await.unwrap();
        harness.within(&store, &mut transaction).send("billing", &Charge(0)).await.unwrap();
        transaction.commit().await.unwrap();
        harness.idle().await;
        assert_eq!(harness.published::<Charged>().one(), Charged(0));

        charge_twice(&harness).await;
        harness.scheduled::<Remind>().exactly(2);
        harness.drain().await;
        harness.handled::<Remind>().exactly(2);
        harness.shutdown().await.unwrap();
    }
}

async fn assert_delayed_rows_follow_the_clock<DB: Dialect>(url: &str) {
    let store = SqlStore::<DB>::connect(url).await.unwrap();
    store.migrate().await.unwrap();
    let harness = start_harness_with_store(&store).await;
    harness.send("billing", &Charge(0)).await.unwrap();
    harness.advance(23 * HOUR).await;
    assert_eq!(harness.scheduled::<Remind>().one(), Remind(0));
    harness.handled::<Remind>().none();
    harness.advance(2 * HOUR).await;
    assert_eq!(harness.handled::<Remind>().one(), Remind(0));
    harness.scheduled::<Remind>().none();

    let mut transaction = store.begin().await.unwrap();
    let (mut staging, delayed) =
        (harness.within(&store, &mut transaction), SendOptions::new().delay(HOUR));
    staging.send_with("billing", &Remind(1), delayed.clone()).await.unwrap();
    let schedule = staging.schedule_send("billing", &Remind(2), delayed).await.unwrap();
    transaction.commit().await.unwrap();
    harness.idle().await;
    harness.scheduled::<Remind>().exactly(2);
    harness.cancel(&schedule).await.unwrap();
    harness.idle().await;
    assert_eq!(harness.scheduled::<Remind>().one(), Remind(1));
    harness.drain().await;
    assert_eq!(harness.handled::<Remind>().all(), [Remind(0), Remind(1)]);
    harness.scheduled::<Remind>().none();
    harness.shutdown().await.unwrap();
}

#[tokio::test]
async fn delayed_rows_follow_the_clock_on_sqlite() {
    assert_delayed_rows_follow_the_clock::<sqlx::Sqlite>("sqlite::memory:").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn delayed_rows_follow_the_clock_on_postgres() {
    let schema = crate::stores::Schema::new().await;
    assert_delayed_rows_follow_the_clock::<sqlx::Postgres>(&schema.url).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_runtime_whose_clock_cannot_be_moved_is_refused() {
    assert_contains_all(testing::start(Bus::builder()).await.unwrap_err(), &["single-threaded"]);
}
