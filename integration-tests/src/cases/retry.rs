//! Retry, redelivery and parking.

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::prelude::*;

pub async fn with_no_policy_a_failure_parks_the_original_immediately(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.failing_handler("work")])).await;
    let sent = Envelope {
        key: Some("key".into()),
        correlation_id: Some("conversation".into()),
        reply_to: Some("requester_reply".into()),
        headers: [("tenant".into(), "acme".into())].into(),
        body: r#" { "text": "", "n": 1, "unknown": [] } "#.into(),
        ..envelope(&job(0))
    };
    let before = SystemTime::now() - Duration::from_millis(1);
    test.send_raw(&sent).await;

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_copy(parked.envelope(), &sent);
    assert_eq!((parked.reason(), parked.attempts(), calls.len()), (Reason::Exhausted, Some(1), 1));
    assert_eq!((parked.handlers().collect(), parked.error()), (vec!["work"], Some("work: boom")));
    assert!((before..=SystemTime::now()).contains(&parked.parked_at().unwrap()));
    assert!(!parked.host().unwrap().is_empty());
}

pub async fn a_retry_waits_its_backoff_and_ends_at_the_first_success(test: &TestContext) {
    let (calls, base) = (Calls::<Job>::new(), Duration::from_millis(40));
    let handler = calls.sync_handler("work", |_, ctx| fail_if(ctx.attempt() < 3));
    let bus =
        test.start_endpoint(main_endpoint([handler.retry(Retry::exponential(5, base))])).await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    let seen = calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    test.wait_for_count(QueueKind::Fault, 0).await;
    assert_eq!(calls.map_calls(|call| call.attempt), [1, 2, 3]);
    assert!(
        seen[1].started_at - seen[0].started_at >= base
            && seen[2].started_at - seen[1].started_at >= 2 * base
    );
}

pub async fn retry_3_with_redelivery_3_is_12_invocations(test: &TestContext) {
    let (calls, base) = (Calls::<Job>::new(), Duration::from_millis(200));
    let handler = calls.failing_handler("work").retry(Retry::fixed(3, MIN_DELAY));
    let bus = test
        .start_endpoint(main_endpoint([handler.redelivery(Redelivery::exponential(3, base))]))
        .await;
    let options = SendOptions::new().id("same").key("key").header("tenant", "acme");
    test.client.send_with(MAIN, &job(0), options).await.unwrap();

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    test.wait_for_count(QueueKind::Fault, 1).await;
    let steps: Vec<_> =
        (0..=3).flat_map(|redelivery| [1, 2, 3].map(|attempt| (redelivery, attempt))).collect();
    assert_eq!(calls.map_calls(|call| (call.redeliveries, call.attempt)), steps);
    assert_eq!((parked.attempts(), parked.id()), (Some(12), Some(&"same".into())));
    let seen = calls.all();
    for call in &seen {
        let properties = (&*call.id, call.key.as_deref(), call.header("tenant"));
        assert_eq!(properties, ("same", Some("key"), Some("acme")));
    }
    for (first, factor) in [(3, 1), (6, 2), (9, 4)] {
        assert!(
            seen[first].started_at - seen[first - 1].started_at >= base * factor,
            "call {first} was early"
        );
    }
}

pub async fn a_redelivery_outlives_the_bus_that_scheduled_it(test: &TestContext) {
    let (calls, delay) = (Calls::<Job>::new(), Duration::from_secs(1));
    let (transport, confirmed) = (test.new_transport(), Latch::default());
    let endpoint = || {
        let handler = calls.sync_handler("work", |_, ctx| fail_if(ctx.redeliveries() == 0));
        main_endpoint([handler.redelivery(Redelivery::fixed(1, delay))]).concurrency(1)
    };
    // The only worker waits for this confirmation, so it cannot take the redelivery.
    let confirmation_latch = confirmed.clone();
    transport.on_send(move |_| SendBehavior::ConfirmAfter(confirmation_latch.clone()));
    let first = test.start_endpoint_on(&transport, endpoint()).await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    // A failure that is processed after the shutdown has begun releases the message, with no copy.
    wait_until("the delayed copy", || !transport.attempted_sends(Job::NAME).is_empty()).await;
    tokio::join!(async { first.shutdown().await.unwrap() }, async { confirmed.open() });
    assert_eq!(calls.len(), 1);

    let second = test.start_endpoint(endpoint()).await;
    let seen = calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&second, 0, 0).await;
    assert_eq!(calls.map_calls(|call| call.redeliveries), [0, 1]);
    assert!(seen[1].started_at - seen[0].started_at >= delay);
}

pub async fn a_permanent_error_skips_retry_and_redelivery(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let handler = calls.sync_handler("work", |job, _| match job.n {
        0 => Err(HandlerError::permanent("declined")),
        _ => Err("declined").or_permanent(),
    });
    let bus = test.start_endpoint(main_endpoint([with_retry_and_redelivery(test, handler)])).await;
    test.client.send_batch(MAIN, &jobs(2)).await.unwrap();

    for parked in test.wait_for_parked::<2>(QueueKind::Error).await {
        assert_eq!((parked.reason(), parked.attempts()), (Reason::Permanent, Some(1)));
        assert_eq!(parked.error(), Some("work: declined"));
    }
    test.shutdown_and_assert_counts(&bus, 2, 0).await;
    assert_eq!(calls.len(), 2);
}

pub async fn a_timeout_cancels_the_attempt_and_counts_as_a_failure(test: &TestContext) {
    let (calls, running) = (Calls::<Job>::new(), Arc::new(()));
    let token = Arc::downgrade(&running);
    let handler = calls.async_handler("work", move |_, _| {
        let guard = token.upgrade();
        async move {
            let _guard = guard;
            pending().await
        }
    });
    let handler = handler.timeout(Duration::from_millis(50)).retry(Retry::fixed(2, MIN_DELAY));
    let bus = test.start_endpoint(main_endpoint([handler])).await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    assert_eq!(Arc::strong_count(&running), 1, "an attempt is still running");
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_eq!((parked.reason(), parked.attempts(), calls.len()), (Reason::Exhausted, Some(2), 2));
    assert_contains_all(parked.error().unwrap(), &["timed out after 50ms"]);
}

pub async fn a_panic_is_a_failed_attempt_and_the_endpoint_continues(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let handler =
        calls.sync_handler("work", |job, _| if job.n == 0 { panic!("oops") } else { Ok(()) });
    let bus = test
        .start_endpoint(main_endpoint([handler.retry(Retry::fixed(2, MIN_DELAY))]).concurrency(1))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    test.client.send(MAIN, &job(1)).await.unwrap();

    calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_eq!(calls.map_calls(|call| call.message.n), [0, 0, 1]);
    assert_eq!(parked.reason(), Reason::Exhausted);
    assert_contains_all(parked.error().unwrap(), &["panicked: oops"]);
}

pub async fn an_undecodable_body_is_parked_intact_without_an_attempt(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test
        .start_endpoint(main_endpoint([with_retry_and_redelivery(
            test,
            calls.succeeding_handler("work"),
        )]))
        .await;
    let bodies: [Vec<u8>; 5] = [
        br#"{"n": 1, "text": "cut"#.into(),
        br#"{"n": "one", "text": ""}"#.into(),
        (0..=255).collect(),
        b"[".repeat(100_000),
        Vec::new(),
    ];
    let sent = bodies.map(|body| Envelope { body: body.into(), ..envelope(&job(0)) });
    join_all(sent.iter().map(|envelope| test.send_raw(envelope))).await;

    let parked = test.wait_for_parked::<5>(QueueKind::Error).await;
    test.shutdown_and_assert_counts(&bus, 5, 0).await;
    for original in &sent {
        let copy = find_copy(original, &parked);
        assert_eq!((copy.reason(), copy.attempts()), (Reason::Undecodable, Some(0)));
        assert_contains_all(copy.error().unwrap(), &[r#"not a valid "job""#]);
    }
    assert_eq!(calls.len(), 0);
}
