//! Delayed sends and publishes.

use std::time::{Duration, Instant, SystemTime};

use surebus::{SendErrorKind, Support};

use super::prelude::*;

const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

fn delay_options(delay: Duration) -> SendOptions {
    SendOptions::new().delay(delay)
}

pub async fn a_delayed_message_is_never_early_and_a_long_delay_blocks_no_other(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let _bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    // All share one key, so that a partitioned broker cannot separate the long delays from the short.
    let options = |delay| delay_options(delay).key("key").header("tenant", "acme");
    for long_delay in [YEAR, Duration::from_secs(3600)] {
        test.client.send_with(MAIN, &job(u32::MAX), options(long_delay)).await.unwrap();
    }
    let started_at = Instant::now();
    // 1,400 ms lies between two delay tiers, so an emulated delay takes more than one hop.
    for millis in [1400, 1000, 300, 1] {
        let delay = Duration::from_millis(millis.into());
        test.client.send_with(MAIN, &job(millis), options(delay)).await.unwrap();
    }

    for call in calls.wait_for_count(4).await {
        assert!(
            (call.started_at - started_at).as_millis() >= call.message.n.into(),
            "{call:?} was early"
        );
        assert_eq!((call.key.as_deref(), call.header("tenant")), (Some("key"), Some("acme")));
        assert_eq!(call.redeliveries, 0);
    }
    wait_for_value("the delayed count", 2, async || test.client.delayed(MAIN).await.unwrap()).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [1, 300, 1000, 1400]);
}

pub async fn a_handlers_delayed_send_outlives_its_bus(test: &TestContext) {
    let (calls, notes, delay) = (Calls::<Job>::new(), Calls::<Note>::new(), Duration::from_secs(1));
    let handler = calls.sync_handler("work", move |_, ctx| {
        ctx.send_with(MAIN, &note(0), delay_options(delay)).map(drop)
    });
    let sender = Bus::builder().endpoint(Endpoint::new(OTHER).handler(handler));
    let sender = test.start_bus(sender.peer(Peer::new(MAIN))).await.unwrap();
    sender.dispatch(&job(0)).await.unwrap();
    sender.shutdown().await.unwrap();

    let bus = test.start_endpoint(main_endpoint([notes.succeeding_handler("read")])).await;
    assert!(notes.wait_for_count(1).await[0].started_at - calls.all()[0].started_at >= delay);
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn a_delayed_publish_is_never_early(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let (delay, sent_at) = (Duration::from_secs(1), Instant::now());
    test.client.publish_with(&job(0), delay_options(delay)).await.unwrap();
    assert!(calls.wait_for_count(1).await[0].started_at - sent_at >= delay);
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn without_scheduled_publish_a_delayed_publish_is_refused(test: &TestContext) {
    let mut transport = test.new_transport();
    transport.capabilities.scheduled_publish = Support::Unsupported;
    let bus = test.start_bus_on(&transport, Bus::builder()).await.unwrap();
    let error = bus.publish_with(&job(0), delay_options(Duration::from_secs(1))).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Refused);
    assert_contains_all(error, &["scheduled publish"]);
}

pub async fn a_delay_that_is_too_long_or_for_a_missing_endpoint_is_refused(test: &TestContext) {
    for (delay, cause) in
        [(2 * YEAR, "366 days"), (Duration::MAX, "366 days"), (MIN_DELAY, "`Peer`")]
    {
        let error =
            test.client.send_with("nowhere", &job(0), delay_options(delay)).await.unwrap_err();
        assert_eq!(error.kind(), SendErrorKind::Refused, "{error}");
        assert_contains_all(error, &[cause]);
    }
}

pub async fn a_due_header_is_applied_only_if_it_is_valid(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let (started_at, delay) = (Instant::now(), Duration::from_millis(700));
    let near = humantime::format_rfc3339(SystemTime::now() + delay).to_string();
    let times = [
        ("past", "2001-01-01T00:00:00Z"),
        ("invalid", "soon"),
        ("near", &near),
        ("far", "9999-01-01T00:00:00Z"),
    ];
    for (id, due) in times {
        test.send_raw(&external_job(id, &[("surebus-due", due)])).await;
    }

    let [far] = test.wait_for_parked(QueueKind::Error).await;
    assert_contains_all(far.error().unwrap(), &["surebus-due"]);
    assert_eq!(test.client.errors(MAIN).replay(&Filter::all()).await.unwrap(), 1);
    let seen = calls.wait_for_count(4).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.id), ["far", "invalid", "near", "past"]);
    assert!(seen.iter().all(|call| call.id != "near" || call.started_at - started_at >= delay));
}
