//! Cancelling a delayed message.

use std::time::{Duration, Instant};

use surebus::{Schedule, SendErrorKind, Support};

use super::prelude::*;

fn delay_options(seconds: u64) -> SendOptions {
    SendOptions::new().delay(Duration::from_secs(seconds))
}

pub async fn a_stored_schedule_cancels_its_own_message_from_any_bus(test: &TestContext) {
    let client = &test.client;
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let refusal = client.schedule_send(MAIN, &job(0), SendOptions::new()).await.unwrap_err();
    assert_contains_all(refusal, &["no delay"]);

    let kept = client.schedule_send(MAIN, &job(1), delay_options(3000)).await.unwrap();
    let cancelled = client.schedule_send(MAIN, &job(2), delay_options(3000)).await.unwrap();
    wait_for_value("the delayed messages", 2, async || client.delayed(MAIN).await.unwrap()).await;
    let stored = serde_json::to_string(&cancelled).unwrap();
    for _ in 0..2 {
        bus.cancel(&serde_json::from_str::<Schedule>(&stored).unwrap()).await.unwrap();
        wait_for_value("the delayed messages", 1, async || client.delayed(MAIN).await.unwrap())
            .await;
    }
    bus.cancel(&kept).await.unwrap();

    let due = client.schedule_send(MAIN, &job(3), delay_options(1)).await.unwrap();
    assert_eq!(calls.wait_for_count(1).await[0].id, due.id().as_str());
    bus.cancel(&due).await.unwrap();
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.len(), 1);
}

pub async fn a_cancelled_publish_reaches_no_subscriber(test: &TestContext) {
    let client = &test.client;
    let calls = Calls::<Job>::new();
    let _main = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let _other =
        test.start_endpoint(Endpoint::new(OTHER).handler(calls.succeeding_handler("work"))).await;

    // A cancellation after the due time proves nothing, so it is repeated with a longer delay.
    let mut seconds = 1;
    let cancelled = loop {
        let started_at = Instant::now();
        let schedule = client.schedule_publish(&job(1), delay_options(seconds)).await.unwrap();
        client.cancel(&schedule).await.unwrap();
        if started_at.elapsed().as_secs() < seconds {
            break schedule;
        }
        seconds *= 4;
    };
    client.schedule_publish(&job(2), delay_options(seconds + 1)).await.unwrap();
    wait_until("the later publish", || {
        calls.all().iter().filter(|call| call.message.n == 2).count() == 2
    })
    .await;
    assert!(!calls.map_calls(|call| call.id).contains(&cancelled.id().to_string()));
}

pub async fn without_cancel_schedule_a_schedule_is_refused(test: &TestContext) {
    let mut transport = test.new_transport();
    transport.capabilities.cancel_schedule = Support::Unsupported;
    let bus = test.start_bus_on(&transport, Bus::builder()).await.unwrap();
    let refusals = [
        bus.schedule_send(MAIN, &job(0), delay_options(1)).await.unwrap_err(),
        bus.schedule_publish(&job(0), delay_options(1)).await.unwrap_err(),
    ];
    let parts = ["cancelling a schedule", "does not support", &transport.capabilities.transport];
    for refusal in refusals {
        assert_eq!(refusal.kind(), SendErrorKind::Refused);
        assert_contains_all(refusal, &parts);
    }
}
