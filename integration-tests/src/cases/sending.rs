//! Sends, and their three kinds of error: refused, unavailable and unknown.

use std::time::Duration;

use surebus::{SendErrorKind, transport::ErrorKind};

use super::prelude::*;

pub async fn a_sent_message_is_handled_once_under_its_id(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let message = Job { n: 7, text: "Zoë \"✓\"\n".into() };
    let id = test.client.send(MAIN, &message).await.unwrap();

    let call = &calls.wait_for_count(1).await[0];
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_calls(|call| call.message), [message]);
    assert_eq!((&*call.id, &*call.endpoint, &*call.handler), (id.as_str(), MAIN, "work"));
    assert_eq!((call.attempt, call.redeliveries), (1, 0));
    assert_eq!((&call.key, &call.correlation_id, &call.causation_id), (&None, &None, &None));
    assert_eq!((id.as_str().len(), &id.as_str()[14..15]), (36, "7"), "{id} is not a UUIDv7");
}

pub async fn id_key_correlation_and_headers_arrive_verbatim(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let _bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let max_length_text = "i".repeat(test.limits().property_bytes.min(1024));
    for (n, text) in [" Order/Ünï 7 ", &max_length_text].into_iter().enumerate() {
        let options = SendOptions::new().id(text).key(text).correlation_id(text);
        let options = options.header("Tenant", text).header("empty", "");
        let id = test.client.send_with(MAIN, &job(0), options).await.unwrap();

        let call = &calls.wait_for_count(n + 1).await[n];
        assert_eq!((id.as_str(), &*call.id), (text, text));
        assert_eq!((call.key.as_deref(), call.correlation_id.as_deref()), (Some(text), Some(text)));
        assert_eq!((call.header("Tenant"), call.header("empty")), (Some(text), Some("")));
    }
}

pub async fn an_empty_id_key_or_correlation_id_is_none(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let _bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let options = SendOptions::new().id("").key("").correlation_id("");
    let id = test.client.send_with(MAIN, &job(0), options).await.unwrap();

    let call = &calls.wait_for_count(1).await[0];
    assert_eq!((&*call.id, call.id.len()), (id.as_str(), 36));
    assert_eq!((&call.key, &call.correlation_id), (&None, &None));
}

pub async fn a_caller_cannot_set_the_librarys_headers(test: &TestContext) {
    for name in ["surebus-pending", "Surebus-Redeliveries", "surebus-new", ""] {
        let options = SendOptions::new().header(name, "1");
        let error = test.client.publish_with(&job(0), options).await.unwrap_err();
        assert_eq!(error.kind(), SendErrorKind::Refused);
        assert_contains_all(error, &[&format!("{name:?} cannot name a header")]);
    }
    assert!(test.client_transport.attempted_sends(Job::NAME).is_empty());
}

pub async fn a_send_to_a_missing_endpoint_is_refused_and_creates_nothing(test: &TestContext) {
    for _ in 0..2 {
        let error = test.client.send("nowhere", &job(0)).await.unwrap_err();
        assert_eq!(error.kind(), SendErrorKind::Refused, "{error}");
        assert_contains_all(error, &["`nowhere`", "`Peer`"]);
    }
    assert!(!test.client.waiting("nowhere").await.unwrap_err().is_outage());

    let error = test.client.send("main_error", &job(0)).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Refused);
    assert_contains_all(error, &["cannot name an endpoint"]);
}

pub async fn a_refusal_is_returned_to_its_own_sender_among_many_in_flight(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let is_unroutable = |n: u32| n % 10 == 3;
    let send =
        async |n| test.client.send(if is_unroutable(n) { "nowhere" } else { MAIN }, &job(n)).await;
    for (n, outcome) in (0..).zip(join_all((0..100).map(send)).await) {
        let expected = is_unroutable(n).then_some(SendErrorKind::Refused);
        assert_eq!(outcome.err().map(|error| error.kind()), expected, "message {n}");
    }
    calls.wait_for_count(90).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert!(
        calls
            .map_sorted(|call| call.message.n)
            .into_iter()
            .eq((0..100).filter(|n| !is_unroutable(*n)))
    );
}

pub async fn a_message_over_a_size_limit_is_refused_with_that_limit(test: &TestContext) {
    let limits = test.limits();
    let (long, plain) = ("x".repeat(limits.property_bytes + 1), SendOptions::new);
    let oversized = [
        (Job::of_size(limits.body_bytes + 1), plain(), limits.body_bytes),
        (job(0), plain().id(&*long), limits.property_bytes),
        (job(0), plain().key(&long), limits.property_bytes),
        (job(0), plain().correlation_id(&long), limits.property_bytes),
        (job(0), plain().header(&long, ""), limits.property_bytes),
        (job(0), plain().header("h", "x".repeat(limits.header_bytes)), limits.header_bytes - 8192),
    ];
    for (message, options, limit) in oversized {
        let error = test.client.send_with(MAIN, &message, options).await.unwrap_err();
        assert_eq!(error.kind(), SendErrorKind::Refused);
        assert_contains_all(error, &[&format!("size limit of {limit} bytes")]);
    }
    assert!(test.client_transport.attempted_sends(Job::NAME).is_empty());
}

pub async fn an_unknown_outcome_carries_the_id_to_resend_under(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    test.client_transport.on_send(|_| SendBehavior::Fail(ErrorKind::Unknown));
    let error = test.client.send(MAIN, &job(0)).await.unwrap_err();
    let id = error.id().unwrap();
    assert_eq!(error.kind(), SendErrorKind::Unknown);
    assert_contains_all(&error, &[id.as_str()]);

    test.client_transport.on_send(|_| SendBehavior::Forward);
    test.client.send_with(MAIN, &job(0), SendOptions::new().id(id)).await.unwrap();
    calls.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_calls(|call| call.id), [id.as_str()]);
}

pub async fn a_send_that_times_out_reports_whether_it_may_have_been_stored(test: &TestContext) {
    let transport = test.new_transport();
    let builder = Bus::builder().peer(Peer::new(MAIN)).send_timeout(Duration::from_secs(1));
    let bus = test.start_bus_on(&transport, builder).await.unwrap();
    transport.on_send(|_| SendBehavior::ConfirmAfter(Latch::default()));
    // On a slow broker, the first sends may time out before they start.
    let send_for_error_kind = async || bus.send(MAIN, &job(0)).await.unwrap_err().kind();
    wait_for_value("an unconfirmed send", SendErrorKind::Unknown, send_for_error_kind).await;

    transport.disconnect();
    assert_eq!(send_for_error_kind().await, SendErrorKind::Unavailable);
    test.wait_for_count(QueueKind::Input, 1).await;
}

pub async fn a_send_is_retried_through_a_short_outage(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    test.client_transport.disconnect();
    let end_outage = async {
        wait_until("a second send attempt", || {
            test.client_transport.attempted_sends(Job::NAME).len() > 1
        })
        .await;
        test.client_transport.reconnect();
    };
    tokio::join!(async { test.client.send(MAIN, &job(0)).await.unwrap() }, end_outage);
    test.wait_for_count(QueueKind::Input, 1).await;
}

pub async fn every_message_of_a_batch_is_handled_under_its_returned_id(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let all = jobs(1500);
    let mut ids = test.client.send_batch(MAIN, &all[..1200]).await.unwrap();
    ids.extend(test.client.publish_batch(&all[1200..]).await.unwrap());
    assert!(test.client.send_batch(MAIN, &all[..0]).await.unwrap().is_empty());

    calls.wait_for_count(all.len()).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let sent: Vec<_> = (0..).zip(ids.into_iter().map(String::from)).collect();
    assert_eq!(calls.map_sorted(|call| (call.message.n, call.id)), sent);
}

pub async fn a_batch_reports_the_outcome_of_each_message(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    test.client_transport.on_send(|message| match message.envelope.id.as_ref().unwrap().as_str() {
        "refused" => SendBehavior::Fail(ErrorKind::Refused),
        "unknown" => SendBehavior::Fail(ErrorKind::Unknown),
        _ => SendBehavior::Forward,
    });
    let with_id = |id| SendOptions::new().id(id);
    let unsendable = with_id("reserved").header("surebus-x", "");
    let options = [with_id("a"), unsendable, with_id("refused"), with_id("unknown"), with_id("b")];
    let error = test.client.send_batch_with(MAIN, jobs(5).iter().zip(options)).await.unwrap_err();

    let outcomes = error.outcomes().iter().cloned();
    let outcomes: Vec<_> = outcomes.map(|outcome| outcome.map_err(|error| error.kind())).collect();
    let (refused, unknown) = (Err(SendErrorKind::Refused), Err(SendErrorKind::Unknown));
    assert_eq!(outcomes, [Ok("a".into()), refused.clone(), refused, unknown, Ok("b".into())]);
    assert_contains_all(error, &["3 of 5"]);
    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.id), ["a", "b"]);
}
