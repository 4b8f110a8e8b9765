//! Ordered endpoints, whose keys are sessions.

use super::support::*;

fn build_ordered_endpoint(handler: Handler) -> Endpoint {
    build_endpoint(handler).ordered(Ordered::HoldKey)
}

async fn send_keyed(bus: &Bus, count: u32, key: impl Fn(u32) -> u32) {
    let batch = build_jobs(count);
    let keyed = batch.iter().map(|job| (job, SendOptions::new().key(key(job.0).to_string())));
    bus.send_batch_with(WORK, keyed).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_that_does_not_match_its_endpoint_in_sessions_is_refused_in_either_mode() {
    let endpoint = |is_ordered| {
        let handler = CallRecorder::default().succeeding_handler();
        if is_ordered { build_ordered_endpoint(handler) } else { build_endpoint(handler) }
    };
    for is_ordered in [false, true] {
        let server = DedicatedServer::start();
        start_consumer(&server.url(), endpoint(is_ordered)).await.shutdown().await.unwrap();
        for builder in [Bus::builder(), Bus::builder().verify_only()] {
            let refused = start_bus(&server.url(), builder.endpoint(endpoint(!is_ordered))).await;
            assert_contains_all(refused.unwrap_err(), &[WORK, "sessions"]);
        }
        let matching = Bus::builder().verify_only().endpoint(endpoint(is_ordered));
        start_bus(&server.url(), matching).await.unwrap().shutdown().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn outside_an_emulator_an_ordered_queue_needs_a_high_max_delivery_count() {
    let endpoint = || build_ordered_endpoint(CallRecorder::default().succeeding_handler());
    let build_tls_url = |server: &DedicatedServer| {
        format!("{};cacertfile={}", server.tls_url(), server.certificates().ca.display())
    };
    let server = DedicatedServer::start();
    for _ in 0..2 {
        start_consumer(&build_tls_url(&server), endpoint()).await.shutdown().await.unwrap();
    }
    let server = DedicatedServer::start();
    start_consumer(&server.url(), endpoint()).await.shutdown().await.unwrap();
    let refused = start_bus(&build_tls_url(&server), Bus::builder().endpoint(endpoint())).await;
    assert_contains_all(refused.unwrap_err(), &[WORK, "MaxDeliveryCount"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_with_no_key_are_all_handled_and_arrive_with_no_key() {
    let server = DedicatedServer::start();
    let handler = Handler::new("work", async |_: Job, ctx: Context| match ctx.key() {
        None => Ok(()),
        Some(_) => Err(HandlerError::from("the message has a key")),
    });
    let bus =
        start_consumer(&server.url(), build_endpoint(handler).ordered(Ordered::ParkAndContinue))
            .await;
    bus.send_batch(WORK, &build_jobs(150)).await.unwrap();
    wait_until_settled(&server, 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_stays_locked_beyond_its_lock_duration_its_time_slice_and_an_accept_timeout() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(
        &format!("{};LockDuration=5s", server.url()),
        build_ordered_endpoint(calls.blocking_handler()),
    )
    .await;
    send_keyed(&bus, 3, |_| 0).await;
    wait_until("a session accept to time out", || count_refusals(&server, "timeout") > 0).await;
    let count_renewals = || count_operations(&server, "renew-session-lock");
    let initial_count = count_renewals();
    wait_until("another renewal", || count_renewals() > initial_count).await;
    calls.release();
    wait_until_settled(&server, 0).await;
    assert_eq!((calls.sorted_job_numbers(), bus.counters().stale_deliveries), (vec![0, 1, 2], 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_further_message_of_a_lost_session_is_started_until_it_is_redelivered() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(&server.url(), build_ordered_endpoint(calls.blocking_handler())).await;
    send_keyed(&bus, 3, |_| 0).await;
    calls.wait_for_count(1).await;
    wait_until("all deliveries", || server.activity().deliveries >= 3).await;
    server.detach_links();
    wait_until("all redeliveries", || server.activity().deliveries >= 6).await;
    calls.release();
    wait_until_settled(&server, 0).await;
    assert_eq!(
        (calls.sorted_job_numbers(), bus.counters().stale_deliveries),
        (vec![0, 0, 1, 2], 1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_throttled_completion_is_retried_and_no_message_of_its_key_runs_twice() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus =
        start_consumer(&server.url(), build_ordered_endpoint(calls.succeeding_handler())).await;
    server.throttle_completions(2);
    send_keyed(&bus, 4, |_| 0).await;
    wait_until_settled(&server, 0).await;
    assert_eq!(
        (calls.job_numbers(), count_refusals(&server, "server-busy")),
        (vec![0, 1, 2, 3], 2)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn no_completion_overtakes_a_throttled_completion_of_its_key() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(&server.url(), build_ordered_endpoint(calls.blocking_handler())).await;
    send_keyed(&bus, 4, |_| 0).await;
    wait_until("all deliveries", || server.activity().deliveries >= 4).await;
    server.throttle_completions(usize::MAX);
    calls.release();
    calls.wait_for_count(4).await;
    wait_until("a retry", || count_operations(&server, "update-disposition") > 0).await;

    // Each refusal after the first is a retry for job 0, so no later completion has been sent.
    let refusal_count = count_refusals(&server, "server-busy");
    assert!(
        refusal_count <= 1 + count_operations(&server, "update-disposition"),
        "{refusal_count}"
    );
    server.detach_links();
    calls.wait_for_count(8).await;
    server.throttle_completions(0);
    wait_until_settled(&server, 0).await;
    assert_eq!(calls.job_numbers(), [0, 1, 2, 3, 0, 1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_session_accept_does_not_release_the_key_of_a_running_handler() {
    let faults: [fn(&DedicatedServer); 2] =
        [|server| server.omit_session_ids(8), |server| server.fail_session_accepts(8)];
    for inject_fault in faults {
        let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
        let first_bus =
            start_consumer(&server.url(), build_ordered_endpoint(calls.blocking_handler())).await;
        send_keyed(&first_bus, 1, |_| 0).await;
        calls.wait_for_count(1).await;
        let link_count = server.activity().links;
        inject_fault(&server);
        wait_until("new requests for a session", || server.activity().links >= link_count + 8)
            .await;

        let second_bus =
            start_consumer(&server.url(), build_ordered_endpoint(calls.blocking_handler())).await;
        second_bus.send_with(WORK, &Job(1), SendOptions::new().key("other")).await.unwrap();
        wait_until("the other key", || calls.job_numbers().contains(&1)).await;
        assert_eq!(server.activity().deliveries, 2);
        calls.release();
        wait_until_settled(&server, 0).await;
        assert_eq!(calls.job_numbers(), [0, 1]);
    }
}
