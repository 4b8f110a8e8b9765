//! The dead-letter queues, through the common API.

use surebus::transport::{Name, QueueKind, Transport};

use super::{
    raw::{RawClient, build_raw_message},
    support::*,
};

async fn park_jobs(server: &DedicatedServer, url: &str, count: u32) -> Bus {
    let bus = start_consumer(url, build_endpoint(CallRecorder::default().failing_handler())).await;
    bus.send_batch(WORK, &build_jobs(count)).await.unwrap();
    wait_until_settled(server, count as usize).await;
    bus.shutdown().await.unwrap();
    start_bus(url, Bus::builder()).await.unwrap()
}

fn decode_job_number(message: &surebus::ParkedMessage) -> u32 {
    message.decode::<Job>().unwrap().0
}

#[tokio::test(flavor = "multi_thread")]
async fn browsing_locks_nothing_and_a_filter_works_across_pages() {
    let server = DedicatedServer::start();
    let bus = park_jobs(&server, &server.url(), 700).await;
    let browse_job_numbers = async || {
        bus.errors(WORK)
            .browse(&Filter::all())
            .await
            .unwrap()
            .iter()
            .map(decode_job_number)
            .collect::<Vec<_>>()
    };
    let deliveries = server.activity().deliveries;
    assert_eq!(browse_job_numbers().await, Vec::from_iter(0..700));
    assert_eq!(server.activity().deliveries, deliveries);

    server.keep_orphaned_locks(true);
    let odd = Filter::all().matching(|message| decode_job_number(message) % 2 == 1);
    assert_eq!(bus.errors(WORK).purge(&odd).await.unwrap(), 350);
    assert_eq!(browse_job_numbers().await, Vec::from_iter((0..700).step_by(2)));
    assert_eq!(bus.errors(WORK).replay(&Filter::all()).await.unwrap(), 350);
    assert_eq!(
        server.counts(WORK).map(|counts| (counts.active, counts.dead_letters)),
        Some((350, 0))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_longer_than_the_lock_duration_returns_each_message_once_and_removes_the_completed_ones()
 {
    let server = DedicatedServer::start();
    let url = format!("{};LockDuration=5s", server.url());
    let bus = park_jobs(&server, &url, 3).await;
    let transport = ServiceBus::from_url(&url).unwrap();
    transport.connect().await.unwrap();
    let mut scan = transport
        .admin()
        .open_scan(
            &Name::new(WORK).unwrap(),
            surebus::transport::ScanOptions::new(QueueKind::Error),
        )
        .await
        .unwrap();
    let first = scan.next().await.unwrap().unwrap();
    scan.next().await.unwrap().unwrap().release();

    tokio::time::sleep(Duration::from_secs(7)).await;
    assert!(first.complete());
    assert_eq!(scan.next().await.unwrap().unwrap().envelope().body, "2");
    assert!(scan.next().await.unwrap().is_none());
    scan.finish().await.unwrap();
    let remaining = bus.errors(WORK).browse(&Filter::all()).await.unwrap();
    assert_eq!(remaining.iter().map(decode_job_number).collect::<Vec<_>>(), [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn scans_do_not_increase_the_delivery_count_of_skipped_messages() {
    let server = DedicatedServer::start();
    let (bus, mut raw) = (start_producer(&server.url()).await, RawClient::connect(&server).await);
    raw.send("work_skipped", [build_raw_message("unknown", "1")]).await;
    for _ in 0..12 {
        assert_eq!(bus.skipped(WORK).purge(&Filter::all().id("other")).await.unwrap(), 0);
    }
    assert_eq!(raw.lock("work_skipped").await.0.header.unwrap().delivery_count, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_replays_send_each_message_once() {
    let server = DedicatedServer::start();
    let first_bus = park_jobs(&server, &server.url(), 300).await;
    let (second_bus, all) =
        (start_bus(&server.url(), Bus::builder()).await.unwrap(), Filter::all());
    let (first_errors, second_errors) = (first_bus.errors(WORK), second_bus.errors(WORK));
    let (first, second) =
        tokio::try_join!(first_errors.replay(&all), second_errors.replay(&all)).unwrap();
    let counts = server.counts(WORK).unwrap();
    assert_eq!((counts.active as u64, counts.active + counts.dead_letters), (first + second, 300));
    assert!(first + second > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removal_that_fails_is_reported() {
    let server = DedicatedServer::start();
    let _bus = park_jobs(&server, &server.url(), 1).await;
    let transport = ServiceBus::from_url(&server.url()).unwrap();
    transport.connect().await.unwrap();
    let mut scan = transport
        .admin()
        .open_scan(
            &Name::new(WORK).unwrap(),
            surebus::transport::ScanOptions::new(QueueKind::Error),
        )
        .await
        .unwrap();
    let delivery = scan.next().await.unwrap().unwrap();
    server.discard_locks();
    delivery.complete();
    assert_contains_all(scan.finish().await.unwrap_err(), &["work/$DeadLetterQueue", "lock"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_a_subscription_could_not_forward_is_an_error_of_its_endpoint_for_any_bus() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    start_consumer(&server.url(), build_endpoint(calls.succeeding_handler()))
        .await
        .shutdown()
        .await
        .unwrap();
    // These topics fill the first page of the listing.
    (0..110)
        .for_each(|index| super::raw::create_entity(&server, "Topic", &format!("a{index}"), ""));
    let operator = start_bus(&server.url(), Bus::builder()).await.unwrap();
    server.delete(WORK);
    operator.publish(&Job(1)).await.unwrap();
    let count_dead_letters = || server.counts("job/subscriptions/work").unwrap().dead_letters;
    wait_until("the forward to fail", || count_dead_letters() == 1).await;

    let _bus = start_consumer(&server.url(), build_endpoint(calls.succeeding_handler())).await;
    assert_eq!(operator.errors(WORK).count().await.unwrap(), 1);
    assert_eq!(
        operator.errors(WORK).replay(&Filter::all().reason(Reason::Broker)).await.unwrap(),
        1
    );
    calls.wait_for_count(1).await;
    assert_eq!(count_dead_letters(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_skips_no_message_when_its_connection_stalls() {
    let server = DedicatedServer::start();
    let (proxy, url) = server.start_proxy();
    let bus = park_jobs(&server, &url, 3).await;
    // Only a locked delivery has this annotation.
    proxy.set_black_hole_trigger(b"x-opt-lock-token");
    let stall_connection = async {
        wait_until("the first delivery", || proxy.is_black_hole()).await;
        tokio::time::sleep(Duration::from_secs(4)).await;
        proxy.set_black_hole(false);
    };
    let replay = async { bus.errors(WORK).replay(&Filter::all()).await.unwrap() };
    assert_eq!(tokio::join!(replay, stall_connection).0, 3);
}
