//! The message format, the limits on messages in flight, and duplicate detection.

use fe2o3_amqp::types::{messaging::MessageId, primitives::SimpleValue};

use super::{raw::RawClient, support::*};

#[tokio::test(flavor = "multi_thread")]
async fn the_subject_is_the_type_and_the_session_id_is_the_key_or_else_the_id() {
    let server = DedicatedServer::start();
    let (bus, mut raw) = (start_producer(&server.url()).await, RawClient::connect(&server).await);
    bus.send_with(WORK, &Job(1), SendOptions::new().id("a").key("order-1")).await.unwrap();
    bus.send_with(WORK, &Job(2), SendOptions::new().id("b")).await.unwrap();

    let locked = [raw.lock(WORK).await, raw.lock(WORK).await];
    for ((message, _), (id, session)) in locked.iter().zip([("a", "order-1"), ("b", "b")]) {
        let properties = message.properties.clone().unwrap();
        assert_eq!(properties.message_id, Some(MessageId::String(id.into())));
        assert_eq!(
            (properties.subject.unwrap(), properties.group_id.unwrap()),
            ("job".into(), session.into())
        );
        assert!(
            message.application_properties.as_ref().is_none_or(|properties| properties.is_empty())
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn duplicate_detection_drops_a_repeated_send_and_no_redelivery_or_replay() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let url = format!("{};DuplicateDetection=10m", server.url());
    let bus = start_consumer(
        &url,
        build_endpoint(calls.failing_handler().redelivery(Redelivery::fixed(2, MIN_DELAY))),
    )
    .await;
    for _ in 0..2 {
        bus.send_with(WORK, &Job(1), SendOptions::new().id("once")).await.unwrap();
    }
    wait_until_settled(&server, 1).await;
    assert_eq!(bus.errors(WORK).replay(&Filter::all()).await.unwrap(), 1);
    calls.wait_for_count(6).await;
    wait_until_settled(&server, 1).await;
    assert_eq!(calls.message_ids(), ["once"; 6]);

    let (parked, _) = RawClient::connect(&server).await.lock("work/$DeadLetterQueue").await;
    assert_ne!(parked.properties.unwrap().message_id, Some(MessageId::String("once".into())));
    assert_eq!(
        parked.application_properties.unwrap().get("surebus-id"),
        Some(&SimpleValue::from("once"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_schedule_is_kept_and_cancelled_under_duplicate_detection() {
    let server = DedicatedServer::start();
    let bus = start_producer(&format!("{};DuplicateDetection=10m", server.url())).await;
    let delay_by = |seconds| SendOptions::new().delay(Duration::from_secs(seconds));
    let cancelled = bus.schedule_send(WORK, &Job(1), delay_by(3000)).await.unwrap();
    bus.schedule_send(WORK, &Job(2), delay_by(1)).await.unwrap();
    bus.cancel(&cancelled).await.unwrap();
    let counts = || server.counts(WORK).map(|counts| (counts.active, counts.scheduled));
    wait_until("the uncancelled message", || counts() == Some((1, 0))).await;
}

/// With a long round trip, messages that arrive together were sent without waiting for an outcome.
#[tokio::test(flavor = "multi_thread")]
async fn hundreds_of_sends_and_deliveries_are_in_flight_within_their_limits() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let (proxy, url) = server.start_proxy();
    let bus = start_producer(&format!("{url};MaxInFlight=300")).await;
    bus.send(WORK, &Job(0)).await.unwrap();
    proxy.set_round_trip_delay(Duration::from_secs(6));

    let sending = tokio::spawn(async move { bus.send_batch(WORK, &build_jobs(1000)).await });
    wait_until("the first sends", || server.activity().transfers > 1).await;
    wait_until("`max_in_flight` sends", || server.activity().transfers >= 301).await;
    assert_eq!(server.activity().transfers, 301);
    proxy.set_round_trip_delay(Duration::ZERO);
    sending.await.unwrap().unwrap();

    let _bus =
        start_consumer(&url, build_endpoint(calls.blocking_handler()).concurrency(200)).await;
    calls.wait_for_count(200).await;
    proxy.set_round_trip_delay(Duration::from_secs(6));
    calls.release();
    wait_until("the completions", || server.counts(WORK).unwrap().active <= 801).await;
    assert_eq!((server.counts(WORK).unwrap().active, calls.message_ids().len()), (801, 200));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_oversized_message_does_not_fail_the_rest_of_its_batch() {
    let server = DedicatedServer::start();
    let bus = start_producer(&format!("{};MaxMessageSize=1048576", server.url())).await;

    #[derive(serde::Serialize, serde::Deserialize, Message)]
    #[message(name = "text")]
    struct Text(String);
    let (small, large) = (Text(String::new()), Text("x".repeat(300 << 10)));
    let (default_options, long_header) =
        (SendOptions::new, SendOptions::new().header("h", "x".repeat(40 << 10)));
    let batch = [
        (&small, default_options()),
        (&large, default_options()),
        (&small, long_header),
        (&small, default_options()),
    ];
    let error = bus.send_batch_with(WORK, batch).await.unwrap_err();

    let [Ok(_), Err(body), Err(header), Ok(_)] = error.outcomes() else { panic!("{error:?}") };
    assert_eq!([body.kind(), header.kind()], [SendErrorKind::Refused; 2]);
    assert_contains_all(body, &["size limit of 262144"]);
    assert_eq!(server.counts(WORK).unwrap().active, 2);
}
