//! The fault reports of parked messages.

use std::time::SystemTime;

use surebus::{Error, transport::ErrorKind};

use super::prelude::*;

#[derive(Debug, thiserror::Error)]
#[error("the charge failed")]
struct ChargeFailed(#[source] std::io::Error);

pub async fn a_fault_is_stored_and_published_with_each_handlers_errors(test: &TestContext) {
    let (calls, faults) = (Calls::<Job>::new(), Calls::<Fault<Job>>::new());
    let charge = calls
        .sync_handler("charge", |_, _| Err(ChargeFailed(std::io::Error::other("no route")).into()));
    let audit = calls.sync_handler("audit", |_, _| Err(HandlerError::permanent("declined")));
    let failing = main_endpoint([
        charge.retry(Retry::fixed(2, MIN_DELAY)),
        calls.succeeding_handler("works"),
        audit,
    ]);
    let watching = Endpoint::new(OTHER).handler(faults.succeeding_handler("watch"));
    let bus = test.start_bus(Bus::builder().endpoint(failing).endpoint(watching)).await.unwrap();
    let before = SystemTime::now();
    let options = SendOptions::new().id("failed").correlation_id("conversation");
    test.client.send_with(MAIN, &job(7), options).await.unwrap();

    let (published, [stored]) =
        (&faults.wait_for_count(1).await[0], test.wait_for_parked(QueueKind::Fault).await);
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_eq!(published.causation_id.as_deref(), Some("failed"));
    assert_eq!(published.correlation_id.as_deref(), Some("conversation"));
    for fault in [&published.message, &stored.decode::<Fault<Job>>().unwrap()] {
        assert_eq!((fault.message_id.as_str(), &*fault.message_type), ("failed", "job"));
        assert_eq!((&*fault.endpoint, &fault.message), (MAIN, &Some(job(7))));
        assert!((before..=SystemTime::now()).contains(&fault.time));
        let failures = fault
            .failures
            .iter()
            .map(|failure| format!("{failure} ({} x{})", failure.reason, failure.attempts));
        assert_eq!(
            Vec::from_iter(failures),
            [
                "charge: the charge failed: no route (exhausted x2)",
                "audit: declined (permanent x1)"
            ]
        );
    }
    assert_eq!((faults.len(), bus.counters().lost_faults), (1, 0));
}

pub async fn a_fault_omits_a_large_or_undecodable_body(test: &TestContext) {
    let bus =
        test.start_endpoint(main_endpoint([Calls::<Job>::new().failing_handler("work")])).await;
    let size = test.limits().body_bytes.min((64 << 10) + 1);
    test.client.send(MAIN, &Job::of_size(size)).await.unwrap();
    test.send_raw(&Envelope { body: "{".into(), ..envelope(&job(0)) }).await;

    for stored in test.wait_for_parked::<2>(QueueKind::Fault).await {
        assert!(stored.decode::<Fault<Job>>().unwrap().message.is_none());
    }
    test.shutdown_and_assert_counts(&bus, 2, 0).await;
}

pub async fn a_fault_omits_a_body_that_would_exceed_the_size_limit(test: &TestContext) {
    let mut transport = test.new_transport();
    transport.capabilities.limits.body_bytes = 4096;
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([Calls::<Job>::new().failing_handler("work")]))
        .await;
    bus.send(MAIN, &Job::of_size(4096)).await.unwrap();

    let [stored] = test.wait_for_parked(QueueKind::Fault).await;
    assert!(stored.body().len() <= 4096, "the fault has {} bytes", stored.body().len());
    assert_eq!(stored.decode::<Fault<Job>>().unwrap().failures[0].errors, ["boom"]);
}

pub async fn a_fault_never_causes_another(test: &TestContext) {
    let faults = Calls::<Fault<Job>>::new();
    let bus = test
        .start_endpoint(main_endpoint([
            Calls::<Job>::new().failing_handler("work"),
            faults.failing_handler("watch"),
        ]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    let parked = test.wait_for_parked::<2>(QueueKind::Error).await;
    test.shutdown_and_assert_counts(&bus, 2, 0).await;
    test.wait_for_count(QueueKind::Fault, 1).await;
    assert!(parked.iter().any(|message| message.message_type() == Some("job_fault")));
    assert_eq!(faults.len(), 1);
}

pub async fn a_fault_that_cannot_be_sent_is_counted_and_blocks_nothing(test: &TestContext) {
    let (transport, calls) = (test.new_transport(), Calls::<Job>::new());
    transport.on_send(|message| match message.envelope.message_type.as_deref() {
        Some("job_fault") => SendBehavior::Fail(ErrorKind::Unknown),
        _ => SendBehavior::Forward,
    });
    let bus = test
        .start_endpoint_on(
            &transport,
            main_endpoint([calls.failing_handler("work")]).concurrency(1),
        )
        .await;
    test.client.send_batch(MAIN, &jobs(2)).await.unwrap();

    test.wait_for_count(QueueKind::Error, 2).await;
    test.shutdown_and_assert_counts(&bus, 2, 0).await;
    // Each fault is lost twice: the copy for `_fault`, and the publish to its subscribers.
    assert_eq!((calls.len(), bus.counters().lost_faults), (2, 4));
}

pub async fn faults_can_be_purged_and_not_replayed(test: &TestContext) {
    let bus =
        test.start_endpoint(main_endpoint([Calls::<Job>::new().failing_handler("work")])).await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    test.wait_for_count(QueueKind::Fault, 1).await;

    let error = test.client.faults(MAIN).replay(&Filter::all()).await.unwrap_err();
    assert!(matches!(error, Error::Config(_)));
    assert_contains_all(error, &["cannot be replayed"]);
    assert_eq!(test.client.faults(MAIN).purge(&Filter::all()).await.unwrap(), 1);
    test.wait_for_count(QueueKind::Fault, 0).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_eq!(bus.counters().unrouted, 0, "a fault with no subscriber must not count as unrouted");
}
