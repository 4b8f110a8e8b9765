//! Messages from producers that do not use this library.

use std::{collections::BTreeSet, time::Duration};

use surebus::{
    HeaderValue,
    transport::{Name, Outgoing, Route, Transport},
};

use super::prelude::*;

fn job_with_type(id: &str, message_type: Option<&'static str>) -> Envelope {
    Envelope {
        message_type: message_type.map(Into::into),
        ..external_job(id, &[("tenant", "acme")])
    }
}

pub async fn unknown_fields_and_any_content_type_are_ordinary_input(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let utf8 = r#"{"extra": [{"a": null}], "text": "Zoë", "n": 1}"#;
    let encodings: [(_, Vec<u8>); 4] = [
        (None, utf8.into()),
        (Some("application/json; charset=utf-8"), format!("\u{feff}{utf8}\r\n").into()),
        (Some("application/octet-stream"), utf8.into()),
        (Some("text/plain; charset=ISO-8859-1"), utf8.chars().map(|c| c as u8).collect()),
    ];
    for (content_type, body) in encodings {
        let content_type = content_type.map(Into::into);
        test.send_raw(&Envelope { content_type, body: body.into(), ..envelope(&job(0)) }).await;
    }

    calls.wait_for_count(4).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_calls(|call| call.message), vec![Job { n: 1, text: "Zoë".into() }; 4]);
}

pub async fn a_header_that_is_not_text_is_handled_and_kept_by_a_copy(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.failing_handler("work")])).await;
    let raw = HeaderValue::Other { text: None, encoded: vec![0xff, 0xfe, 0, 1].into() };
    let headers = ["raw", "surebus-pending"].map(|name| (name.into(), raw.clone())).into();
    test.send_raw(&Envelope { headers, ..envelope(&job(0)) }).await;

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    // Each transport has its own encoding, so the copy is compared with what arrived.
    let received = &calls.all()[0].headers["raw"];
    assert_eq!((received.as_str(), &parked.headers()["raw"]), (None, received));
}

pub async fn an_unknown_type_is_skipped_intact_and_can_be_replayed_to_a_new_handler(
    test: &TestContext,
) {
    let calls = Calls::<Job>::new();
    let old =
        test.start_endpoint(main_endpoint([Calls::<Note>::new().succeeding_handler("read")])).await;
    let sent = [
        job_with_type("job", Some("job")),
        job_with_type("none", None),
        job_with_type("blank", Some(" ")),
    ];
    join_all(sent.iter().map(|envelope| test.send_raw(envelope))).await;

    let skipped = test.wait_for_parked::<3>(QueueKind::Skipped).await;
    test.shutdown_and_assert_counts(&old, 0, 3).await;
    test.wait_for_count(QueueKind::Fault, 0).await;
    assert!(
        sent.iter().all(|original| find_copy(original, &skipped).reason() == Reason::UnknownType)
    );
    assert_contains_all(find_copy(&sent[1], &skipped).error().unwrap(), &["assume_type"]);

    let new = test
        .start_endpoint(main_endpoint([calls.succeeding_handler("work")]).assume_type::<Job>())
        .await;
    assert_eq!(test.client.skipped(MAIN).replay(&Filter::all()).await.unwrap(), 3);
    calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&new, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.id), ["blank", "job", "none"]);
}

pub async fn an_ignored_type_is_counted_and_assume_type_applies_only_to_untyped_messages(
    test: &TestContext,
) {
    let calls = Calls::<Job>::new();
    let endpoint =
        main_endpoint([calls.succeeding_handler("work")]).ignore("noise").assume_type::<Job>();
    let bus = test.start_endpoint(endpoint).await;
    let types = [("a", None), ("b", Some(" JOB ")), ("c", Some("noise")), ("d", Some("unknown"))];
    for (id, message_type) in types {
        test.send_raw(&job_with_type(id, message_type)).await;
    }

    assert_eq!(collect_ids(&test.wait_for_parked::<1>(QueueKind::Skipped).await), ["d"]);
    wait_for_value("the ignored count", 1, async || bus.counters().ignored).await;
    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 1).await;
    assert_eq!(calls.map_sorted(|call| call.id), ["a", "b"]);
}

pub async fn ignoring_unknown_types_still_keeps_a_message_with_no_type(test: &TestContext) {
    let bus = test
        .start_endpoint(
            main_endpoint([Calls::<Job>::new().succeeding_handler("work")]).ignore_unknown(),
        )
        .await;
    test.send_raw(&job_with_type("named", Some("unknown"))).await;
    test.send_raw(&job_with_type("untyped", None)).await;

    assert_eq!(collect_ids(&test.wait_for_parked::<1>(QueueKind::Skipped).await), ["untyped"]);
    wait_for_value("the ignored count", 1, async || bus.counters().ignored).await;
    test.shutdown_and_assert_counts(&bus, 0, 1).await;
}

pub async fn a_message_with_no_id_gets_a_generated_one_that_its_copies_keep(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let handler = calls.failing_handler("work").redelivery(Redelivery::fixed(1, Duration::ZERO));
    let bus = test.start_endpoint(main_endpoint([handler])).await;
    for id in [None, None, Some("".into()), Some("".into())] {
        test.send_raw(&Envelope { id, ..envelope(&job(0)) }).await;
    }

    let parked = test.wait_for_parked::<4>(QueueKind::Error).await;
    test.shutdown_and_assert_counts(&bus, 4, 0).await;
    let generated_ids = BTreeSet::from_iter(collect_ids(&parked));
    assert!(generated_ids.len() == 4 && !generated_ids.contains(""), "{generated_ids:?}");
    assert_eq!(
        calls.map_sorted(|call| call.id),
        Vec::from_iter(generated_ids.iter().flat_map(|id| [*id; 2]))
    );
}

pub async fn every_mutated_message_is_handled_or_parked(test: &TestContext) {
    const SAMPLES: [&str; 5] = [
        "job|application/json; charset=utf-16|tenant|acme|{\"n\":1,\"text\":\"a\"}",
        "job|application/json|surebus-redeliveries|1|{\"n\":2,\"text\":\"b\"}",
        "job||surebus-expires|2001-01-01T00:00:00.5Z|{\"n\":3,\"text\":\"\"}",
        "job||surebus-pending|{\"endpoint\":\"main\",\"id\":\"3\",\"handlers\":[\"x\"]}|{}",
        "job|text/plain|x-claim-check|claim-checks/0.bin|[4,\"d\"]",
    ];
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let route = Route::Endpoint(Name::new(MAIN).unwrap(), QueueKind::Input);
    let mut confirmations = Vec::new();
    for (id, input) in test_kit::generate_mutations(&SAMPLES).take(300).enumerate() {
        let mut parts = input.splitn(5, |byte| *byte == b'|');
        let mut text = || Some(String::from_utf8_lossy(parts.next()?).into_owned());
        let envelope = Envelope {
            id: Some(id.to_string().into()),
            message_type: text().map(Into::into),
            content_type: text().map(Into::into),
            headers: text().zip(text().map(Into::into)).into_iter().collect(),
            body: parts.next().unwrap_or_default().to_vec().into(),
            ..Envelope::default()
        };
        // A message that the broker refuses is not expected to arrive.
        if let Ok(confirmation) =
            test.client_transport.send(&Outgoing::new(route.clone(), envelope)).await
        {
            confirmations.push(async move { confirmation.await.ok().map(|_| id.to_string()) });
        }
    }
    let accepted = BTreeSet::from_iter(join_all(confirmations).await.into_iter().flatten());
    assert!(accepted.len() > 250, "only {} were accepted", accepted.len());

    let unsettled = async || {
        let mut unsettled = accepted.clone();
        for queue in [test.client.errors(MAIN), test.client.skipped(MAIN)] {
            let parked = queue.browse(&Filter::all()).await.unwrap();
            unsettled.retain(|id| !collect_ids(&parked).contains(&id.as_str()));
        }
        &unsettled - &BTreeSet::from_iter(calls.map_calls(|call| call.id))
    };
    wait_for_value("the unsettled ids", BTreeSet::new(), unsettled).await;
    assert!(bus.health().is_ready() && !calls.all().is_empty());
}

pub async fn a_charset_in_the_content_encoding_is_used_to_decode_the_body(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    for header in ["surebus-amqp-content-encoding", "Content-Encoding"] {
        let body = b"{\"n\":0,\"text\":\"Zo\xeb\"}".as_slice().into();
        test.send_raw(&Envelope { body, ..external_job(header, &[(header, "ISO-8859-1")]) }).await;
    }
    let count_settled = async || calls.len() as u64 + bus.errors(MAIN).count().await.unwrap();
    wait_for_value("the handled and parked count", 2, count_settled).await;
    assert_eq!(calls.map_calls(|call| call.message.text), ["Zoë", "Zoë"]);
}
