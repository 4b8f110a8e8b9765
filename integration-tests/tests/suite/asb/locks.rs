//! The renewal and the loss of message locks.

use surebus::transport::{EndpointSpec, Name, Transport};

use super::support::*;

const SHORT_LOCK_SETTING: &str = "LockDuration=5s";

#[tokio::test(flavor = "multi_thread")]
async fn only_running_messages_are_locked_and_their_locks_are_renewed_in_batches() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let url = format!("{};{SHORT_LOCK_SETTING}", server.url());
    start_producer(&url).await.send_batch(WORK, &build_jobs(100)).await.unwrap();
    let bus = start_consumer(&url, build_endpoint(calls.blocking_handler()).concurrency(40)).await;
    calls.wait_for_count(40).await;

    tokio::time::sleep(Duration::from_secs(7)).await;
    assert_eq!((server.counts(WORK).unwrap().locked, server.activity().deliveries), (40, 40));
    assert!((1..40).contains(&count_operations(&server, "renew-lock")), "{:?}", server.activity());
    calls.release();
    wait_until_settled(&server, 0).await;
    assert_eq!(calls.sorted_job_numbers(), Vec::from_iter(0..100));
    assert_eq!(bus.counters().stale_deliveries, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_lock_is_detected_and_is_not_a_handler_failure() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(
        &format!("{};{SHORT_LOCK_SETTING}", server.url()),
        build_endpoint(calls.blocking_handler()).concurrency(1),
    )
    .await;
    bus.send(WORK, &Job(1)).await.unwrap();
    calls.wait_for_count(1).await;

    server.discard_locks();
    wait_until("a renewal to fail", || count_refusals(&server, "message-lock-lost") > 0).await;
    // After this delay the lock has expired by the local clock, however late that response is read.
    tokio::time::sleep(Duration::from_secs(5)).await;
    calls.release();
    wait_until_settled(&server, 0).await;
    assert_eq!(calls.sorted_job_numbers(), [1, 1]);
    assert_eq!(bus.counters().stale_deliveries, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_under_a_lost_lock_parks_nothing_and_reports_no_fault() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    static FAILED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    let fail_once = |_| match FAILED.swap(true, std::sync::atomic::Ordering::Relaxed) {
        false => Err(HandlerError::permanent("boom")),
        true => Ok(()),
    };
    let bus = start_consumer(
        &server.url(),
        build_endpoint(calls.build_handler(true, fail_once)).concurrency(1),
    )
    .await;
    bus.send(WORK, &Job(1)).await.unwrap();
    calls.wait_for_count(1).await;

    server.discard_locks();
    calls.release();
    calls.wait_for_count(2).await;
    wait_until_settled(&server, 0).await;
    assert_eq!(bus.faults(WORK).count().await.unwrap(), 0);
    assert_eq!(bus.counters().stale_deliveries, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_lost_lock_does_not_fail_the_other_renewals_of_its_batch() {
    let server = DedicatedServer::start();
    let url = format!("{};{SHORT_LOCK_SETTING}", server.url());
    let bus = start_producer(&url).await;
    let transport = ServiceBus::from_url(&url).unwrap();
    transport.connect().await.unwrap();
    let spec = EndpointSpec::new(Name::new(WORK).unwrap(), [].into(), true);
    let (mut receiver, mut deliveries) =
        (transport.open_receiver(&spec).await.unwrap(), Vec::new());
    receiver.resume(surebus::transport::Prefetch::new(2)).await.unwrap();
    bus.send(WORK, &Job(1)).await.unwrap();
    receiver.next(&mut deliveries).await.unwrap();

    // The message is redelivered immediately, so the lost lock and the new one are renewed in one
    // batch.
    server.discard_locks();
    receiver.next(&mut deliveries).await.unwrap();
    wait_until("the loss to be detected", || !deliveries[0].is_held()).await;
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert_eq!(
        deliveries.into_iter().map(|delivery| delivery.complete()).collect::<Vec<_>>(),
        [false, true]
    );
    wait_until_settled(&server, 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shutdown_with_a_backlog_leaves_nothing_locked_and_nothing_to_handle_twice() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    server.keep_orphaned_locks(true);
    let (proxy, url) = server.start_proxy();
    start_producer(&server.url()).await.send_batch(WORK, &build_jobs(4000)).await.unwrap();
    proxy.set_round_trip_delay(Duration::from_millis(20));
    let bus = start_consumer(&url, build_endpoint(calls.succeeding_handler())).await;
    calls.wait_for_count(500).await;
    bus.shutdown().await.unwrap();

    let counts = server.counts(WORK).unwrap();
    assert_eq!((counts.locked, counts.active + calls.message_ids().len()), (0, 4000));
}

#[tokio::test(flavor = "multi_thread")]
async fn throttled_completions_are_retried_and_no_message_runs_twice() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(
        &format!("{};LockDuration=20s", server.url()),
        build_endpoint(calls.succeeding_handler()),
    )
    .await;
    server.throttle_completions(15);
    bus.send_batch(WORK, &build_jobs(10)).await.unwrap();
    wait_until_settled(&server, 0).await;
    assert_eq!(
        (calls.sorted_job_numbers(), count_refusals(&server, "server-busy")),
        (Vec::from_iter(0..10), 15)
    );
}
