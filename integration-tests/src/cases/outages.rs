//! Reconnection and health during broker outages.

use std::time::Duration;

use surebus::{
    EndpointState, SendErrorKind,
    transport::{ErrorKind, Transport},
};

use super::prelude::*;

pub async fn an_endpoint_deleted_while_it_is_consumed_is_recreated(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    calls.wait_for_count(1).await;
    test.client_transport.admin().remove_topology(&test.topology()).await.unwrap();

    // Until the subscription is restored, a publish has no subscriber and is dropped.
    let published = async || {
        let _ = test.client.publish(&job(1)).await;
        calls.len() > 1
    };
    wait_for_value("a publish that is handled", true, published).await;
    assert!(with_timeout("readiness", bus.ready()).await);
    // A consumer that reads the topic directly may get the publish before its queue is recreated.
    wait_for_value("a send", true, async || test.client.send(MAIN, &job(2)).await.is_ok()).await;
    wait_until("a send that is handled", || calls.map_calls(|call| call.message.n).contains(&2))
        .await;
}

pub async fn an_outage_fails_readiness_and_not_liveness_until_it_ends(test: &TestContext) {
    let (transport, calls) = (test.new_transport(), Calls::<Job>::new());
    let bus =
        test.start_endpoint_on(&transport, main_endpoint([calls.succeeding_handler("work")])).await;
    assert!(with_timeout("readiness", bus.ready()).await);
    assert_contains_all(
        serde_json::to_string(&bus.health()).unwrap(),
        &[r#""phase":"running""#, r#"{"name":"main","state":"consuming""#],
    );

    transport.disconnect();
    let is_reported = || {
        let health = bus.health();
        health.problem.is_some() && health.endpoints[0].state == EndpointState::Connecting
    };
    wait_until("the outage to be reported", is_reported).await;
    let health = bus.health();
    assert!(health.is_live() && !health.is_ready());
    assert_contains_all(health.endpoints[0].problem.as_ref().unwrap(), &["simulated outage"]);
    assert!(bus.waiting(MAIN).await.unwrap_err().is_outage());
    test.client.send(MAIN, &job(0)).await.unwrap();

    transport.reconnect();
    assert!(with_timeout("readiness", bus.ready()).await);
    assert_eq!(bus.health().endpoints[0].problem, None);
    calls.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn start_up_fails_with_the_cause_unless_it_may_start_offline(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let builder = || Bus::builder().endpoint(main_endpoint([calls.succeeding_handler("work")]));
    let [refused, transport] = [test.new_transport(), test.new_transport()];
    refused.disconnect();
    let error = test.start_bus_on(&refused, builder()).await.unwrap_err();
    assert!(error.is_outage());
    assert_contains_all(error, &["simulated outage"]);

    transport.disconnect();
    let bus = test
        .start_bus_on(&transport, builder().start_offline().send_timeout(Duration::from_secs(60)));
    let bus = bus.await.unwrap();
    assert!(bus.health().is_live() && !bus.health().is_ready());
    assert_contains_all(bus.health().problem.unwrap(), &["simulated outage"]);
    // This publish would miss its subscriber if it were sent before provisioning.
    let offline_publish = async { bus.publish(&job(0)).await.unwrap() };
    tokio::join!(offline_publish, async { transport.reconnect() });
    assert!(with_timeout("readiness", bus.ready()).await);
    calls.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn a_bus_that_never_reached_its_broker_fails_its_sends_and_still_stops(
    test: &TestContext,
) {
    let transport = test.new_transport();
    transport.disconnect();
    let builder =
        Bus::builder().endpoint(main_endpoint([Calls::<Job>::new().succeeding_handler("work")]));
    let builder = builder.start_offline().send_timeout(Duration::from_millis(50));
    let bus = test.start_bus_on(&transport, builder).await.unwrap();

    // If each message waited for its own `send_timeout` in turn, the batch would take far longer.
    let error = with_timeout("the batch", bus.send_batch(MAIN, &jobs(2000))).await.unwrap_err();
    assert_eq!(error.outcomes().len(), 2000);
    for error in error.outcomes().iter().map(|outcome| outcome.as_ref().unwrap_err()) {
        assert_eq!((error.kind(), error.id().is_some()), (SendErrorKind::Unavailable, true));
    }
    with_timeout("the shutdown", bus.shutdown()).await.unwrap();
}

pub async fn an_outage_during_a_handler_loses_nothing_and_uses_no_attempt(test: &TestContext) {
    let (transport, calls, notes) =
        (test.new_transport(), Calls::<Job>::new(), Calls::<Note>::new());
    let handler_transport = transport.clone();
    let first = Latch::default();
    let handler = calls.sync_handler("work", move |_, ctx| {
        if !first.is_open() {
            first.open();
            handler_transport.disconnect();
        }
        ctx.send(MAIN, &note(0)).map(drop)
    });
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([handler, notes.succeeding_handler("read")]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    wait_until("a retried send", || transport.attempted_sends(Note::NAME).len() > 1).await;
    wait_until("the receiver to end", || bus.health().endpoints[0].problem.is_some()).await;
    transport.reconnect();

    // The broker may have requeued the delivery, in which case the handler runs again.
    notes.wait_for_count(1).await;
    bus.shutdown().await.unwrap();
    test.wait_for_count(QueueKind::Error, 0).await;
    assert!(calls.all().iter().all(|call| (call.attempt, call.redeliveries) == (1, 0)));
    assert!(notes.all().iter().all(|call| call.id == notes.all()[0].id));
}

pub async fn a_copy_that_cannot_be_stored_keeps_its_original_and_shows_in_health(
    test: &TestContext,
) {
    let transport = test.new_transport();
    let mut kinds =
        [ErrorKind::Missing, ErrorKind::Refused, ErrorKind::Unknown].into_iter().cycle();
    transport.on_send(move |_| SendBehavior::Fail(kinds.next().unwrap()));
    let endpoint = || main_endpoint([Calls::<Note>::new().succeeding_handler("read")]);
    let first = Bus::builder().endpoint(endpoint()).drain_timeout(MIN_DELAY);
    let first = test.start_bus_on(&transport, first).await.unwrap();
    test.client.send(MAIN, &job(0)).await.unwrap();
    wait_until("each kind of failure", || transport.attempted_sends(Job::NAME).len() > 3).await;
    assert_contains_all(first.health().endpoints[0].problem.as_ref().unwrap(), &["main_skipped"]);
    test.shutdown_expecting_drain_timeout(&first).await;

    let transport = test.new_transport();
    transport.on_send(|_| SendBehavior::Fail(ErrorKind::Refused));
    let second = test.start_endpoint_on(&transport, endpoint()).await;
    wait_until("the problem to be reported", || second.health().endpoints[0].problem.is_some())
        .await;
    transport.on_send(|_| SendBehavior::Forward);
    wait_until("the problem to clear", || second.health().endpoints[0].problem.is_none()).await;
    test.shutdown_and_assert_counts(&second, 0, 1).await;
}

pub async fn a_wait_that_would_pass_the_hold_deadline_releases_the_delivery(test: &TestContext) {
    let (mut transport, calls) = (test.new_transport(), Calls::<Job>::new());
    transport.capabilities.limits.longest_hold = Some(Duration::from_millis(500));
    let runs = calls.clone();
    transport.on_send(move |message| match message.envelope.message_type.as_deref() {
        Some(Note::NAME) if runs.len() < 2 => SendBehavior::Fail(ErrorKind::Unavailable),
        _ => SendBehavior::Forward,
    });
    let handler = calls.sync_handler("work", |_, ctx| ctx.publish(&note(0)).map(drop));
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([handler.timeout(Duration::from_millis(50))]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_calls(|call| (call.attempt, call.redeliveries)), [(1, 0), (1, 0)]);
}
