//! Request and response.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use surebus::{MemoryStore, RequestError, SendErrorKind, Support};
use tokio::time::sleep;

use super::prelude::*;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "double", response = Note)]
struct Double(u32);

/// An endpoint that waits for `latch`, and then doubles the number. It fails for 13.
fn doubling_endpoint(requested: &Arc<SeenIds>, latch: &Latch) -> Endpoint {
    let (requested, latch) = (Arc::clone(requested), latch.clone());
    main_endpoint([Handler::responder("double", move |Double(n), _: Context| {
        requested.add(n);
        let latch = latch.clone();
        async move {
            latch.opened().await;
            fail_if(n == 13).map(|()| note(2 * n))
        }
    })])
}

fn open_latch() -> Latch {
    let latch = Latch::default();
    latch.open();
    latch
}

async fn send_request(bus: &Bus, n: u32) -> Result<Note, RequestError<Double>> {
    bus.request_with(MAIN, &Double(n), SendOptions::new(), REQUEST_TIMEOUT).await
}

pub async fn a_thousand_concurrent_requests_each_get_their_own_response(test: &TestContext) {
    let bus = test.start_endpoint(doubling_endpoint(&Arc::default(), &open_latch())).await;
    let requesters = [&test.client, &bus];
    let numbers = 100..1100;
    let responses =
        join_all(numbers.clone().map(|n| send_request(requesters[n as usize % 2], n))).await;
    for (n, response) in numbers.zip(responses) {
        assert_eq!(response.unwrap(), note(2 * n));
    }
    assert_eq!((test.client.counters().late_replies, bus.counters().lost_replies), (0, 0));
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn a_requester_gets_the_fault_as_soon_as_its_request_is_parked(test: &TestContext) {
    let bus = test.start_endpoint(doubling_endpoint(&Arc::default(), &open_latch())).await;
    let Err(RequestError::Fault(fault)) = send_request(&test.client, 13).await else {
        panic!("no fault")
    };
    assert_eq!(
        (&fault.message, &fault.failures[0].errors),
        (&Some(Double(13)), &vec!["boom".to_owned()])
    );
    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    assert_eq!(parked.id(), Some(&fault.message_id));
    bus.shutdown().await.unwrap();

    let bus =
        test.start_endpoint(main_endpoint([Calls::<Job>::new().succeeding_handler("other")])).await;
    let Err(RequestError::Fault(fault)) = send_request(&test.client, 1).await else {
        panic!("no fault")
    };
    assert_eq!(fault.failures[0].reason, Reason::UnknownType);
    test.shutdown_and_assert_counts(&bus, 1, 1).await;
}

pub async fn an_expired_request_is_not_run_until_an_operator_replays_it(test: &TestContext) {
    let requested = Arc::default();
    let bus = test.start_endpoint(doubling_endpoint(&requested, &open_latch())).await;
    send_request(&test.client, 1).await.unwrap();
    bus.pause(MAIN).unwrap();
    let error = test
        .client
        .request_with(MAIN, &Double(2), SendOptions::new(), Duration::from_secs(1))
        .await
        .unwrap_err();
    assert_contains_all(&error, &["1s", "unknown"]);
    let RequestError::Timeout { id, .. } = error else { panic!("{error}") };
    bus.resume(MAIN).unwrap();

    let [skipped] = test.wait_for_parked(QueueKind::Skipped).await;
    assert_eq!((skipped.id(), skipped.reason(), requested.len()), (Some(&id), Reason::Expired, 1));
    test.client.skipped(MAIN).replay(&Filter::all()).await.unwrap();
    wait_for_value("late replies", 1, async || test.client.counters().late_replies).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn dropping_a_request_frees_its_id_and_its_late_reply_is_only_counted(
    test: &TestContext,
) {
    let (requested, latch) = (Arc::<SeenIds>::default(), Latch::default());
    let bus = test.start_endpoint(doubling_endpoint(&requested, &latch)).await;
    let request_with_same_id = async |n| {
        test.client
            .request_with(MAIN, &Double(n), SendOptions::new().id("same"), REQUEST_TIMEOUT)
            .await
    };
    tokio::select! {
        response = request_with_same_id(1) => panic!("{response:?}"),
        () = async {
            wait_until("the request", || requested.len() == 1).await;
            assert_contains_all(request_with_same_id(2).await.unwrap_err(), &["same", "still waiting"]);
        } => {}
    }
    latch.open();
    wait_for_value("late replies", 1, async || test.client.counters().late_replies).await;
    assert_eq!(request_with_same_id(3).await.unwrap(), note(6));
    test.shutdown_and_assert_counts(&bus, 0, 0).await;

    // With an inbox, a repeated request gets the first response at its own reply address.
    let bus = test
        .start_endpoint(doubling_endpoint(&requested, &latch).inbox(Inbox::new(MemoryStore::new())))
        .await;
    assert_eq!(request_with_same_id(4).await.unwrap(), note(8));
    let repeat =
        bus.request_with(MAIN, &Double(5), SendOptions::new().id("same"), REQUEST_TIMEOUT).await;
    assert_eq!((repeat.unwrap(), requested.len()), (note(8), 3));
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn a_reply_that_cannot_be_delivered_is_counted_and_reruns_nothing(test: &TestContext) {
    let (calls, transport) = (Arc::<SeenIds>::default(), test.new_transport());
    let seen = Arc::clone(&calls);
    let respond = Handler::responder("double", move |Double(n), ctx: Context| {
        seen.add(10 * n + ctx.attempt());
        async move { Ok(note(n)) }
    });
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([with_retry_and_redelivery(test, respond)]))
        .await;
    for (n, address) in
        [(1, Some("gone_reply")), (2, Some(MAIN)), (3, Some("main_error")), (4, None)]
    {
        test.send_raw(&Envelope { reply_to: address.map(Into::into), ..envelope(&Double(n)) })
            .await;
    }
    wait_for_value("lost replies", 3, async || bus.counters().lost_replies).await;
    wait_for_value("the calls", 4, async || calls.len()).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let routes: Vec<_> =
        transport.attempted_sends(Note::NAME).iter().map(|send| send.route.to_string()).collect();
    assert!(
        !routes.is_empty() && routes.iter().all(|route| route.contains("gone_reply")),
        "{routes:?}"
    );
    assert_eq!((calls.len(), bus.counters().lost_replies), (4, 3));
}

pub async fn a_request_to_a_missing_endpoint_is_refused_without_waiting(test: &TestContext) {
    let Err(RequestError::NotSent(error)) = send_request(&test.client, 1).await else {
        panic!("not refused")
    };
    assert_eq!(error.kind(), SendErrorKind::Refused);
}

pub async fn requests_work_again_after_an_outage_and_end_with_the_bus(test: &TestContext) {
    let (requested, transport) = (Arc::<SeenIds>::default(), test.new_transport());
    let responder = test.start_endpoint(doubling_endpoint(&requested, &open_latch())).await;
    let bus = test.start_bus_on(&transport, Bus::builder()).await.unwrap();
    send_request(&bus, 1).await.unwrap();

    transport.disconnect();
    wait_until("the outage to be reported", || test.logs().contains("reply path has closed")).await;
    let error =
        bus.request_with(MAIN, &Double(2), SendOptions::new(), 50 * MIN_DELAY).await.unwrap_err();
    assert!(
        matches!(&error, RequestError::NotSent(cause) if cause.kind() == SendErrorKind::Unavailable),
        "{error}"
    );
    let (response, ()) = tokio::join!(send_request(&bus, 3), async {
        sleep(50 * MIN_DELAY).await;
        transport.reconnect();
    });
    assert_eq!((response.unwrap(), requested.len()), (note(6), 2));

    responder.shutdown().await.unwrap();
    let (response, ()) = tokio::join!(send_request(&bus, 4), async {
        test.wait_for_count(QueueKind::Input, 1).await;
        bus.shutdown().await.unwrap();
    });
    assert!(matches!(response, Err(RequestError::Timeout { .. })), "{response:?}");
}

pub async fn without_replies_a_request_is_refused(test: &TestContext) {
    let mut transport = test.new_transport();
    transport.capabilities.replies = Support::Unsupported;
    let bus = test.start_bus_on(&transport, Bus::builder()).await.unwrap();
    assert_contains_all(send_request(&bus, 1).await.unwrap_err(), &["replies"]);
}
