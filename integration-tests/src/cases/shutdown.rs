//! Shutdown, which never counts as a failure of a message.

use std::time::Duration;

use surebus::{EndpointState, Phase, SendErrorKind};

use super::prelude::*;

pub async fn a_shutdown_finishes_running_handlers_and_their_sends_and_starts_no_more(
    test: &TestContext,
) {
    let (calls, release) = (Calls::<Job>::new(), Latch::default());
    let endpoint = || {
        let release = release.clone();
        let handler = calls.async_handler("work", move |job, ctx| {
            let release = release.clone();
            async move {
                release.opened().await;
                ctx.send(OTHER, &note(job.n)).map(drop)
            }
        });
        main_endpoint([handler]).concurrency(2)
    };
    let bus =
        test.start_bus(Bus::builder().endpoint(endpoint()).peer(Peer::new(OTHER))).await.unwrap();
    test.client.send_batch(MAIN, &jobs(6)).await.unwrap();
    calls.wait_for_count(2).await;
    let while_draining = async {
        wait_until("the drain", || bus.health().phase == Phase::Draining).await;
        assert!(bus.health().is_live() && !bus.health().is_ready());
        let stopped = || bus.health().endpoints[0].state == EndpointState::Stopped;
        wait_until("the endpoint to stop consuming", stopped).await;
        release.open();
    };
    tokio::join!(async { bus.run_until(async {}).await.unwrap() }, while_draining);
    assert!(!bus.health().is_live() && !bus.ready().await);
    assert_eq!(calls.len(), 2);
    wait_for_value("the notes", 2, async || test.client.waiting(OTHER).await.unwrap()).await;
    assert_eq!(bus.send(MAIN, &job(9)).await.unwrap_err().kind(), SendErrorKind::Unavailable);

    let next = test.start_endpoint(endpoint()).await;
    calls.wait_for_count(6).await;
    test.shutdown_and_assert_counts(&next, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [0, 1, 2, 3, 4, 5]);
}

pub async fn a_drain_timeout_uses_no_attempt(test: &TestContext) {
    send_and_restart(test, 1).await;
}

pub async fn a_healthy_message_survives_100_restarts(test: &TestContext) {
    send_and_restart(test, 100).await;
}

async fn send_and_restart(test: &TestContext, restarts: usize) {
    test.provision_peer(Peer::new(MAIN).subscribes::<Job>()).await;
    test.send_raw(&external_job("healthy", &[])).await;
    assert_survives_restarts(test, "healthy", restarts).await;
}

/// Restarts a bus `restarts` times while it handles the queued message `id`. The handler has no retry
/// policy, so one counted attempt would park the message.
pub(super) async fn assert_survives_restarts(test: &TestContext, id: &str, restarts: usize) {
    let (calls, release) = (Calls::<Job>::new(), Latch::default());
    let endpoint = || main_endpoint([calls.blocking_handler("work", &release)]);
    for restart in 1..=restarts {
        let builder = Bus::builder().endpoint(endpoint()).drain_timeout(MIN_DELAY);
        let bus = test.start_bus(builder).await.unwrap();
        calls.wait_for_count(restart).await;
        test.shutdown_expecting_drain_timeout(&bus).await;
    }
    release.open();
    let bus = test.start_endpoint(endpoint()).await;
    calls.wait_for_count(restarts + 1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let seen = calls.map_calls(|call| (call.id, call.attempt, call.redeliveries));
    assert_eq!(seen, vec![(id.into(), 1, 0); restarts + 1]);
}

pub async fn a_shutdown_in_a_retry_backoff_releases_the_message(test: &TestContext) {
    let (calls, fixed) = (Calls::<Job>::new(), Latch::default());
    // The backoff is longer than the drain timeout, so a shutdown that waited for it would fail.
    let retry = Retry::fixed(2, Duration::from_secs(40));
    let handler =
        || calls.handler_failing_until("work", &fixed).retry(retry).timeout(Duration::from_secs(1));
    let first = test.start_endpoint(main_endpoint([handler()])).await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    calls.wait_for_count(1).await;
    first.shutdown().await.unwrap();

    fixed.open();
    let second = test.start_endpoint(main_endpoint([handler()])).await;
    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&second, 0, 0).await;
    assert_eq!(calls.map_calls(|call| (call.attempt, call.redeliveries)), [(1, 0), (1, 0)]);
}

pub async fn a_sibling_that_finished_before_the_deadline_does_not_run_again(test: &TestContext) {
    let (calls, release) = (Calls::<Job>::new(), Latch::default());
    let endpoint = || {
        main_endpoint([calls.succeeding_handler("quick"), calls.blocking_handler("slow", &release)])
    };
    let first =
        test.start_bus(Bus::builder().endpoint(endpoint()).drain_timeout(MIN_DELAY)).await.unwrap();
    test.client.send(MAIN, &job(0)).await.unwrap();
    calls.wait_for_count(2).await;
    test.shutdown_expecting_drain_timeout(&first).await;

    release.open();
    let second = test.start_endpoint(endpoint()).await;
    calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&second, 0, 0).await;
    let seen = calls.map_sorted(|call| format!("{} {}", call.handler, call.redeliveries));
    assert_eq!(seen, ["quick 0", "slow 0", "slow 0"]);
}

pub async fn dropping_the_last_handle_stops_the_bus(test: &TestContext) {
    let (calls, transport) = (Calls::<Job>::new(), test.new_transport());
    let builder = Bus::builder().endpoint(main_endpoint([calls.succeeding_handler("work")]));
    let bus = builder.start(transport.clone()).await.unwrap();
    let clone = bus.clone();
    drop(bus);
    clone.send(MAIN, &job(0)).await.unwrap();
    calls.wait_for_count(1).await;
    drop(clone);

    with_timeout("the disconnection", transport.closed.opened()).await;
    test.client.send(MAIN, &job(1)).await.unwrap();
    test.wait_for_count(QueueKind::Input, 1).await;
    assert_eq!(calls.len(), 1);
}
