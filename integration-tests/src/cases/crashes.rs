//! Process crashes, and the crash guard that isolates the poison message.

use std::{collections::BTreeSet, future::pending, sync::Arc, time::Duration};

use parking_lot::Mutex;
use surebus::{EndpointState, transport::Route};

use super::prelude::*;

const POISON: u32 = 2;
const CRASH_COUNT_HEADER: &str = "surebus-strikes";

pub async fn a_crash_loses_nothing_and_records_nothing(test: &TestContext) {
    let (calls, kill_signal) = (Calls::<Job>::new(), Latch::default());
    test.provision_peer(Peer::new(MAIN)).await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    let crashing_endpoint = main_endpoint([
        calls.succeeding_handler("done"),
        calls.blocking_handler("blocked", &Latch::default()),
    ]);
    let kill = async {
        calls.wait_for_count(2).await;
        kill_signal.open();
    };
    let never = Latch::default();
    tokio::join!(test.run_until_killed(crashing_endpoint, &kill_signal, &never), kill);

    let bus = test
        .start_endpoint(main_endpoint([
            calls.succeeding_handler("done"),
            calls.succeeding_handler("blocked"),
        ]))
        .await;
    calls.wait_for_count(4).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.handler), ["blocked", "blocked", "done", "done"]);
    assert_eq!(calls.map_calls(|call| (call.attempt, call.redeliveries)), [(1, 0); 4]);
}

pub async fn a_poison_message_is_parked_and_concurrent_messages_are_not(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    let sent = test.client.send_batch(MAIN, &jobs(5)).await.unwrap();
    let (finished, shutdown_signal) = (Arc::new(Mutex::new(BTreeSet::new())), Latch::default());
    let restart_loop = async {
        for _ in 0..12 {
            let kill_signal = Latch::default();
            let (handler_kill_signal, finished) = (kill_signal.clone(), Arc::clone(&finished));
            let handler = Handler::new("work", move |job: Job, _: Context| {
                let (handler_kill_signal, finished) =
                    (handler_kill_signal.clone(), Arc::clone(&finished));
                async move {
                    if job.n == POISON {
                        handler_kill_signal.open();
                        return pending().await;
                    }
                    // The other messages are slow enough to be in flight during the crash.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    finished.lock().insert(job.n);
                    Ok(())
                }
            });
            test.run_until_killed(main_endpoint([handler]), &kill_signal, &shutdown_signal).await;
            if !kill_signal.is_open() {
                return;
            }
        }
        panic!("the process is in a crash loop");
    };
    // This needs no timeout of its own, because `run_until_killed` has one.
    let monitor = async {
        while finished.lock().len() < 4 || test.client.faults(MAIN).count().await.unwrap() == 0 {
            tokio::time::sleep(LOOP_INTERVAL).await;
        }
        shutdown_signal.open();
    };
    tokio::join!(restart_loop, monitor);

    let ([parked], [fault]) = (
        test.wait_for_parked(QueueKind::Error).await,
        test.wait_for_parked(QueueKind::Fault).await,
    );
    let id = Some(sent[POISON as usize].clone());
    assert_copy(parked.envelope(), &Envelope { id, ..envelope(&job(POISON)) });
    assert_eq!((parked.reason(), parked.handlers().collect()), (Reason::Crashed, vec!["work"]));
    assert!(
        fault.decode::<Fault<Job>>().unwrap().message.is_none(),
        "the poison message was decoded"
    );

    // After the handler is fixed, a replay starts with a crash count of zero.
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    assert_eq!(test.client.errors(MAIN).replay(&Filter::all()).await.unwrap(), 1);
    wait_until("the replay", || calls.map_calls(|call| call.message.n).contains(&POISON)).await;
    test.wait_for_count(QueueKind::Quarantine, 0).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

/// Provisions [`MAIN`] with one message that has been delivered and released three times.
async fn enqueue_suspect(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    test.send_raw(&external_job("suspect", &[])).await;
    let mut receiver = RawReceiver::open(test, 1).await;
    for _ in 0..3 {
        drop(receiver.receive(1).await);
    }
    receiver.close(Vec::new()).await;
}

pub async fn a_healthy_suspect_runs_once_in_isolation(test: &TestContext) {
    enqueue_suspect(test).await;
    let (calls, notes, release) = (Calls::<Job>::new(), Calls::<Note>::new(), Latch::default());
    let endpoint =
        main_endpoint([calls.blocking_handler("work", &release), notes.succeeding_handler("read")]);
    let other_endpoint = Endpoint::new(OTHER).handler(notes.succeeding_handler("read"));
    let (transport, builder) =
        (test.new_transport(), Bus::builder().endpoint(endpoint).endpoint(other_endpoint));
    let bus = test.start_bus_on(&transport, builder).await.unwrap();
    calls.wait_for_count(1).await;
    let earlier_events = transport.receive_event_count();
    test.client.publish(&note(0)).await.unwrap();
    wait_until("the other endpoint to fetch", || transport.receive_event_count() > earlier_events)
        .await;
    // No later barrier exists, because the bus must run no marker either.
    sleep_for_quiet_period().await;
    assert_eq!(notes.len(), 0, "a handler ran concurrently with a suspect");

    release.open();
    notes.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_calls(|call| call.id), ["suspect"]);
}

pub async fn a_healthy_suspect_survives_restarts(test: &TestContext) {
    enqueue_suspect(test).await;
    super::shutdown::assert_survives_restarts(test, "suspect", 8).await;
}

/// Quarantines `suspect`, and takes it `times` times without completing it, as another instance would.
async fn take_without_completing(test: &TestContext, suspect: &Envelope, times: u32) {
    test.send_raw_to(QueueKind::Quarantine, suspect).await;
    let mut receiver = RawReceiver::open(test, 1).await.inner;
    with_timeout("a pause", receiver.pause(&mut Vec::new())).await.unwrap();
    for _ in 0..times {
        wait_for_value("a suspect", true, async || {
            receiver.take_suspect().await.unwrap().is_some()
        })
        .await;
    }
    with_timeout("a receiver to close", receiver.close()).await;
}

/// Returns the crash count of each copy that was sent through `transport`.
fn list_sent_crash_counts(transport: &FaultyTransport) -> Vec<u32> {
    let read =
        |copy: &Envelope| copy.header(CRASH_COUNT_HEADER).map_or(0, |count| count.parse().unwrap());
    transport.attempted_sends(Job::NAME).iter().map(|copy| read(&copy.envelope)).collect()
}

pub async fn disconnects_of_another_instance_do_not_park_a_suspect(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    take_without_completing(test, &external_job("suspect", &[]), 5).await;
    let (transport, calls) = (test.new_transport(), Calls::<Job>::new());
    let bus =
        test.start_endpoint_on(&transport, main_endpoint([calls.succeeding_handler("work")])).await;
    test.wait_for_count(QueueKind::Quarantine, 0).await;
    assert_eq!(test.client.errors(MAIN).count().await.unwrap(), 0);
    calls.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(list_sent_crash_counts(&transport), [1]);
}

pub async fn a_recently_disconnected_instance_parks_no_suspect(test: &TestContext) {
    let (transport, calls) = (test.new_transport(), Calls::<Job>::new());
    let bus =
        test.start_endpoint_on(&transport, main_endpoint([calls.succeeding_handler("work")])).await;
    transport.disconnect();
    wait_until("the disconnection", || {
        bus.health().endpoints[0].state == EndpointState::Connecting
    })
    .await;
    take_without_completing(test, &external_job("suspect", &[(CRASH_COUNT_HEADER, "2")]), 1).await;
    transport.reconnect();
    wait_until("the suspect to be run or copied", || {
        calls.len() + list_sent_crash_counts(&transport).len() > 0
    })
    .await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!((calls.len(), list_sent_crash_counts(&transport)), (1, vec![]));
}

pub async fn an_instance_that_survived_a_suspect_resets_its_crash_count(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    test.send_raw_to(QueueKind::Quarantine, &external_job("suspect", &[])).await;
    test.send_raw_to(QueueKind::Quarantine, &external_job("suspect", &[(CRASH_COUNT_HEADER, "2")]))
        .await;
    let (transport, calls) = (test.new_transport(), Calls::<Job>::new());
    let bus =
        test.start_endpoint_on(&transport, main_endpoint([calls.succeeding_handler("work")])).await;
    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(list_sent_crash_counts(&transport), [0]);
}

pub async fn an_endpoint_does_not_spin_while_it_quarantines_a_suspect(test: &TestContext) {
    enqueue_suspect(test).await;
    let (transport, calls, confirmed) =
        (test.new_transport(), Calls::<Job>::new(), Latch::default());
    let confirmation_latch = confirmed.clone();
    transport.on_send(move |_| SendBehavior::ConfirmAfter(confirmation_latch.clone()));
    let bus =
        test.start_endpoint_on(&transport, main_endpoint([calls.succeeding_handler("work")])).await;
    test.wait_for_count(QueueKind::Quarantine, 1).await;
    // This measures a rate, so it needs an interval.
    sleep_for_quiet_period().await;
    let event_count = transport.receive_event_count();
    confirmed.open();
    assert!(event_count < 20, "the receiver returned {event_count} events");

    calls.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert!(matches!(
        transport.attempted_sends(Job::NAME)[0].route,
        Route::Endpoint(_, QueueKind::Quarantine)
    ));
}
