//! Idle links, lost connections and throttling.

use super::support::*;

async fn send_and_wait_for_handler(bus: &Bus, calls: &CallRecorder, number: u32) {
    wait_for_value("a send", true, async || bus.send(WORK, &Job(number)).await.is_ok()).await;
    wait_until("the handler call", || calls.sorted_job_numbers().contains(&number)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sending_receiving_and_parking_resume_after_links_are_detached_or_connections_dropped() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(&server.url(), build_endpoint(calls.failing_handler())).await;
    let faults = [
        |_: &DedicatedServer| (),
        |server: &DedicatedServer| server.detach_links(),
        |server: &DedicatedServer| server.drop_connections(),
    ];
    for (number, fault) in (0..).zip(faults) {
        fault(&server);
        send_and_wait_for_handler(&bus, &calls, number).await;
        let parked = async || bus.errors(WORK).browse(&Filter::all()).await.unwrap_or_default();
        wait_for_value("the job to be parked", true, async || {
            parked().await.iter().any(|message| message.decode::<Job>().unwrap().0 == number)
        })
        .await;
    }
    assert!(server.activity().connections > 1);
    assert!(bus.ready().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_producer_whose_idle_connection_is_closed_stays_ready_and_sends_again() {
    let server = DedicatedServer::start();
    let bus = start_producer(&server.url()).await;
    bus.send(WORK, &Job(1)).await.unwrap();
    let assert_stays_ready = async |check_count| {
        for _ in 0..check_count {
            assert!(bus.health().is_ready());
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let sends_on_a_new_connection = async || {
        server.shorten_idle(Duration::from_millis(500));
        assert_stays_ready(200).await;
        server.shorten_idle(Duration::from_secs(600));
        assert_stays_ready(100).await;
        bus.send(WORK, &Job(2)).await.unwrap();
        server.activity().connections > 1
    };
    wait_for_value("the connection to be closed", true, sends_on_a_new_connection).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unresponsive_network_makes_a_send_unknown_and_the_connection_is_replaced() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let (proxy, url) = server.start_proxy();
    let bus = start_consumer(
        &format!("{url};IdleTimeout=10s"),
        build_endpoint(calls.succeeding_handler()),
    )
    .await;
    send_and_wait_for_handler(&bus, &calls, 1).await;

    proxy.set_black_hole(true);
    assert_eq!(bus.send(WORK, &Job(2)).await.unwrap_err().kind(), SendErrorKind::Unknown);
    wait_until("health to report the outage", || !bus.health().is_ready()).await;
    proxy.close_connections();
    proxy.set_black_hole(false);
    send_and_wait_for_handler(&bus, &calls, 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_confirmed_send_is_lost_while_connections_keep_dropping() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(&server.url(), build_endpoint(calls.succeeding_handler())).await;
    let mut confirmed = Vec::new();
    for _ in 0..3 {
        let (batch, initial_count) = (build_jobs(600), server.activity().transfers);
        let dropping = async {
            wait_until("the batch to begin", || server.activity().transfers > initial_count + 50)
                .await;
            server.drop_connections();
        };
        match tokio::join!(bus.send_batch(WORK, &batch), dropping).0 {
            Ok(ids) => confirmed.extend(ids),
            Err(error) => confirmed.extend(error.outcomes().iter().flatten().cloned()),
        }
    }
    assert!(!confirmed.is_empty());
    let all_handled = async || {
        let handled: std::collections::HashSet<_> = calls.message_ids().into_iter().collect();
        confirmed.iter().all(|id| handled.contains(id.as_str()))
    };
    wait_for_value("every confirmed message", true, all_handled).await;
    wait_until_settled(&server, 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn throttled_calls_are_retried_at_start_up_in_sends_and_in_parking() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    server.throttle(3);
    let bus = start_consumer(
        &server.url(),
        build_endpoint(calls.build_handler(true, |_| Err("boom".into()))),
    )
    .await;
    bus.send(WORK, &Job(0)).await.unwrap();
    for phase in [1, 2] {
        server.throttle(10);
        let initial_count = count_refusals(&server, "server-busy");
        if phase == 1 {
            bus.send_batch(WORK, &build_jobs(19)).await.unwrap();
            calls.wait_for_count(20).await;
        } else {
            calls.release();
            wait_until_settled(&server, 20).await;
        }
        assert_eq!(count_refusals(&server, "server-busy"), initial_count + 10);
    }
    assert_eq!(calls.message_ids().len(), 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_throttled_message_is_not_resent_after_a_later_one_of_its_key() {
    let server = DedicatedServer::start();
    let (proxy, url) = server.start_proxy();
    let bus = start_producer(&url).await;
    bus.send(WORK, &Job(9)).await.unwrap();
    proxy.set_round_trip_delay(Duration::from_secs(1));
    server.throttle(1);
    let batch = build_jobs(2);
    let keyed = batch.iter().map(|job| (job, SendOptions::new().key("order-1")));
    let error = bus.send_batch_with(WORK, keyed).await.unwrap_err();

    let [Err(first), Ok(_)] = error.outcomes() else { panic!("{error:?}") };
    assert_eq!(first.kind(), SendErrorKind::Unavailable);
    assert_eq!(server.counts(WORK).unwrap().active, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_with_no_credit_ends_a_send_at_its_deadline_and_works_again_afterwards() {
    let server = DedicatedServer::start();
    server.withhold_credit(true);
    let builder = Bus::builder().peer(Peer::new(WORK)).send_timeout(Duration::from_secs(2));
    let bus = start_bus(&server.url(), builder).await.unwrap();
    assert_ne!(bus.send(WORK, &Job(1)).await.unwrap_err().kind(), SendErrorKind::Refused);
    server.withhold_credit(false);
    wait_for_value("a send", true, async || bus.send(WORK, &Job(2)).await.is_ok()).await;
}
