//! Limits, the circuit breaker, the kill switch, and pausing.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use surebus::{Flow, transport::Route};
use tokio::time::sleep;

use super::prelude::*;

const COOL_DOWN: Duration = Duration::from_millis(200);
const LONG_PERIOD: Duration = Duration::from_secs(3600);

async fn wait_for_flow(bus: &Bus, flow: Flow) {
    wait_for_value("the flow", flow, async || bus.health().endpoints[0].flow).await;
}

/// Consumes a backlog through a downstream outage that lasts longer than the retries. Returns the
/// number of parked messages and the number of sent messages.
async fn run_outage(test: &TestContext, breaker: Option<CircuitBreaker>) -> (u64, u64) {
    let (count, seconds) = select_by_scale((200, 2), (10_000, 30));
    test.provision_peer(Peer::new(MAIN)).await;
    test.client.send_batch(MAIN, &jobs(count)).await.unwrap();

    let (calls, handled, fixed) =
        (Calls::<Job>::new(), Arc::new(SeenIds::default()), Latch::default());
    let (seen, downstream) = (Arc::clone(&handled), fixed.clone());
    let handler = calls.sync_handler("work", move |job, _| {
        fail_if(!downstream.is_open()).map(|()| seen.add(job.n))
    });
    let handler = handler.retry(Retry::fixed(3, Duration::from_millis(10)));
    let bus = test
        .start_endpoint(main_endpoint([breaker
            .into_iter()
            .fold(handler, Handler::circuit_breaker)]))
        .await;
    calls.wait_for_count(1).await;
    sleep(Duration::from_secs(seconds)).await;
    let parked = async || test.client.errors(MAIN).count().await.unwrap();
    if breaker.is_none() {
        // A loaded machine needs longer than the outage to fail most of them.
        wait_for_value("most to be parked", true, async || parked().await > u64::from(count / 2))
            .await;
    }
    assert!(bus.health().is_live());
    fixed.open();

    wait_for_value("all to be handled or parked", true, async || {
        handled.len() as u64 + parked().await >= count.into()
    })
    .await;
    (parked().await, count.into())
}

pub async fn with_a_breaker_an_outage_longer_than_the_retries_parks_nothing(test: &TestContext) {
    let (parked, _) = run_outage(test, Some(CircuitBreaker::new(3, COOL_DOWN))).await;
    assert_eq!(parked, 0);
    assert_contains_all(test.logs(), &["circuit breaker of `work` opened", "probing", "resumed"]);
}

pub async fn without_a_breaker_the_same_outage_parks_most_messages(test: &TestContext) {
    let (parked, count) = run_outage(test, None).await;
    assert!(parked > count / 2, "{parked} of {count}");
}

pub async fn an_open_breaker_starts_nothing_and_leaves_the_messages_with_the_broker(
    test: &TestContext,
) {
    let calls = Calls::<Job>::new();
    let handler = calls
        .failing_handler("work")
        .retry(Retry::fixed(4, MIN_DELAY))
        .circuit_breaker(CircuitBreaker::new(3, LONG_PERIOD));
    let bus = test.start_endpoint(main_endpoint([handler]).concurrency(1)).await;
    test.client.send_batch(MAIN, &jobs(5)).await.unwrap();

    wait_for_flow(&bus, Flow::CoolingDown).await;
    test.wait_for_count(QueueKind::Input, 5).await;
    let health = bus.health();
    assert!(health.is_live() && health.is_ready());
    assert_contains_all(
        health.endpoints[0].tripped_by.as_ref().unwrap(),
        &["circuit breaker", "work", "boom"],
    );

    bus.shutdown().await.unwrap();
    assert_eq!((calls.len(), test.logs().matches("paused for 1h").count()), (3, 1));
    test.wait_for_count(QueueKind::Input, 5).await;
    test.wait_for_count(QueueKind::Error, 0).await;
}

pub async fn a_probe_that_keeps_failing_is_released_five_times_and_then_parked(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let handler = calls.sync_handler("work", |job, _| fail_if(job.n == 0));
    let bus = test
        .start_endpoint(main_endpoint([handler.circuit_breaker(CircuitBreaker::new(1, MIN_DELAY))]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    assert_eq!((parked.reason(), calls.len()), (Reason::Exhausted, 1 + 5 + 1));
    wait_for_flow(&bus, Flow::Probing).await;
    test.client.send(MAIN, &job(1)).await.unwrap();
    wait_for_flow(&bus, Flow::Open).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
}

pub async fn the_kill_switch_trips_on_any_failure_and_then_admits_one_probe(test: &TestContext) {
    let (calls, release) = (Calls::<Job>::new(), Latch::default());
    let latch = release.clone();
    let handler = calls.async_handler("work", move |job, _| {
        let latch = latch.clone();
        async move {
            fail_if(job.n < 3).or_permanent()?;
            latch.opened().await;
            Ok(())
        }
    });
    let bus = test
        .start_endpoint(main_endpoint([handler]).kill_switch(KillSwitch::in_a_row(3, COOL_DOWN)))
        .await;
    test.client.send_batch(MAIN, &jobs(3)).await.unwrap();
    wait_for_flow(&bus, Flow::Probing).await;
    assert_contains_all(
        bus.health().endpoints[0].tripped_by.as_ref().unwrap(),
        &["kill switch", "3 deliveries"],
    );

    test.client.send_batch(MAIN, &jobs(9)[3..]).await.unwrap();
    calls.wait_for_count(4).await;
    // No barrier exists: the endpoint admits no marker during a probe, and finishing the probe ends it.
    sleep_for_quiet_period().await;
    assert_eq!(calls.len(), 4);
    release.open();
    calls.wait_for_count(9).await;
    assert_eq!(
        (bus.health().endpoints[0].flow, &bus.health().endpoints[0].tripped_by),
        (Flow::Open, &None)
    );
    test.shutdown_and_assert_counts(&bus, 3, 0).await;
}

pub async fn undecodable_and_skipped_messages_trip_nothing(test: &TestContext) {
    let handler = Calls::<Job>::new()
        .succeeding_handler("work")
        .circuit_breaker(CircuitBreaker::new(1, LONG_PERIOD));
    let bus = test
        .start_endpoint(main_endpoint([handler]).kill_switch(KillSwitch::in_a_row(1, LONG_PERIOD)))
        .await;
    test.send_raw(&Envelope { body: "{".into(), ..envelope(&job(0)) }).await;
    test.send_raw(&envelope(&note(0))).await;

    test.wait_for_count(QueueKind::Error, 1).await;
    test.wait_for_count(QueueKind::Skipped, 1).await;
    assert_eq!(bus.health().endpoints[0].flow, Flow::Open);
}

pub async fn repeated_pauses_use_no_attempt_and_quarantine_nothing(test: &TestContext) {
    let (calls, fixed) = (Calls::<Job>::new(), Latch::default());
    let handler =
        calls.handler_failing_until("work", &fixed).retry(Retry::fixed(2, Duration::from_secs(60)));
    let (mut transport, pause_latch) = (test.new_transport(), Latch::default());
    transport.pause_latch = Some(pause_latch.clone());
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([handler.timeout(Duration::from_secs(60))]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    for round in 1..=25 {
        calls.wait_for_count(round).await;
        let earlier_releases = test.release_count();
        bus.pause(MAIN).unwrap();
        assert_eq!(bus.health().endpoints[0].flow, Flow::Paused);
        if round == 1 {
            // No barrier exists: the endpoint is blocked in `pause`, and the release must wait for it.
            sleep_for_quiet_period().await;
            assert_eq!(
                test.release_count(),
                0,
                "the message was released before the receiver paused"
            );
            pause_latch.open();
        }
        // Polling the count here could add a delivery: RabbitMQ verifies a zero with `basic.get`.
        wait_until("the release", || test.release_count() > earlier_releases).await;
        // Every third round starts with a new copy, whose delivery count has room for that delivery.
        if round == 25 {
            test.wait_for_count(QueueKind::Input, 1).await;
            assert_eq!(calls.len(), 25);
            fixed.open();
        }
        bus.resume(MAIN).unwrap();
    }
    calls.wait_for_count(26).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(
        BTreeSet::from_iter(calls.map_calls(|call| (call.attempt, call.redeliveries))),
        [(1, 0)].into()
    );

    let copies = transport.attempted_sends(Job::NAME);
    assert!(copies.iter().all(|copy| matches!(copy.route, Route::Endpoint(_, QueueKind::Input))));
    assert_contains_all(bus.pause(OTHER).unwrap_err(), &["no endpoint", OTHER]);
}

pub async fn a_concurrency_limit_applies_only_to_its_own_handler(test: &TestContext) {
    let (limited, unlimited) = (Calls::<Job>::new(), Calls::<Note>::new());
    let meter = ConcurrencyMeter::new();
    let bus = test
        .start_endpoint(main_endpoint([
            meter.handler(&limited, "limited").concurrency_limit(2),
            unlimited.succeeding_handler("unlimited"),
        ]))
        .await;
    test.client.send_batch(MAIN, &jobs(6)).await.unwrap();
    test.client.send(MAIN, &note(0)).await.unwrap();

    unlimited.wait_for_count(1).await;
    meter.assert_limit(2, 4).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn a_rate_limit_delays_messages_and_fails_none(test: &TestContext) {
    let (calls, period, started_at) =
        (Calls::<Job>::new(), Duration::from_millis(300), Instant::now());
    let bus = test
        .start_endpoint(main_endpoint([calls
            .succeeding_handler("work")
            .rate_limit(RateLimit::new(4, period))]))
        .await;
    test.client.send_batch(MAIN, &jobs(12)).await.unwrap();

    for (index, call) in calls.wait_for_count(12).await.iter().enumerate() {
        assert!(
            call.started_at - started_at >= period * (index as u32 / 4),
            "call {index} was early"
        );
    }
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), Vec::from_iter(0..12));
}

pub async fn a_rate_limit_over_the_maximum_hold_duration_is_refused_with_the_calculation(
    test: &TestContext,
) {
    let mut transport = test.new_transport();
    transport.capabilities.limits.longest_hold = Some(Duration::from_secs(30 * 60));
    let handler =
        Calls::<Job>::new().succeeding_handler("work").rate_limit(RateLimit::new(100, LONG_PERIOD));
    let error = test
        .start_bus_on(&transport, Bus::builder().endpoint(main_endpoint([handler])))
        .await
        .unwrap_err();
    assert_contains_all(error, &["work", "1 attempts x 5m", "1 x 1h", "30m", "shorter period"]);
}

pub async fn an_invalid_limit_breaker_or_kill_switch_is_refused(test: &TestContext) {
    let work = || Calls::<Job>::new().succeeding_handler("work");
    let endpoints = [
        (main_endpoint([work().concurrency_limit(0)]), "concurrency limit"),
        (main_endpoint([work().rate_limit(RateLimit::new(0, MIN_DELAY))]), "rate limit"),
        (main_endpoint([work().rate_limit(RateLimit::new(1, Duration::MAX))]), "rate limit"),
        (
            main_endpoint([work().circuit_breaker(CircuitBreaker::new(1, Duration::ZERO))]),
            "circuit breaker",
        ),
        (main_endpoint([work()]).kill_switch(KillSwitch::in_a_row(0, MIN_DELAY)), "kill switch"),
        (
            main_endpoint([work()]).kill_switch(KillSwitch::ratio(
                f64::NAN,
                LONG_PERIOD,
                1,
                MIN_DELAY,
            )),
            "kill switch",
        ),
    ];
    for (endpoint, cause) in endpoints {
        assert_contains_all(
            test.start_bus(Bus::builder().endpoint(endpoint)).await.unwrap_err(),
            &[MAIN, cause],
        );
    }
}
