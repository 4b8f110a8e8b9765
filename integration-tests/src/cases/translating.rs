//! Messages that only the endpoint's `translate` hook can read.

use surebus::{CodecError, Translation};

use super::prelude::*;

/// Parses a body of the form `id|type|body`. A message that has a type is not changed.
fn unframe(received: &Envelope) -> Result<Translation, CodecError> {
    if received.message_type.is_some() {
        return Ok(Translation::new());
    }
    match str::from_utf8(&received.body).unwrap().split('|').collect::<Vec<_>>()[..] {
        [id, name, body] => Ok(Translation::new().id(id).message_type(name).body(body.to_owned())),
        ["SECRET"] => panic!("SECRET"),
        _ => Err(CodecError::new("missing frame separator")),
    }
}

fn framed_job(id: &str, body: &'static str) -> Envelope {
    Envelope { message_type: None, body: body.into(), ..external_job(id, &[("tenant", "acme")]) }
}

pub async fn handlers_see_the_translation_and_every_copy_is_of_the_original(test: &TestContext) {
    let (calls, fixed) = (Calls::<Job>::new(), Latch::default());
    let flaky = with_retry_and_redelivery(test, calls.handler_failing_until("flaky", &fixed))
        .retry(Retry::none());
    let bus = test
        .start_endpoint(
            main_endpoint([flaky, calls.succeeding_handler("steady")]).translate(unframe),
        )
        .await;
    let sent = framed_job("outer", r#"inner|job|{"n":7,"text":""}"#);
    test.send_raw(&sent).await;

    let parked = test.wait_for_parked::<1>(QueueKind::Error).await;
    assert_eq!(find_copy(&sent, &parked).reason(), Reason::Exhausted);
    let [fault] = test.wait_for_parked(QueueKind::Fault).await;
    let fault = fault.decode::<Fault<Job>>().unwrap();
    assert_eq!((fault.message_id.as_str(), fault.message), ("outer", Some(job(7))));

    let failed = calls.len();
    fixed.open();
    test.client.errors(MAIN).replay(&Filter::all()).await.unwrap();
    calls.wait_for_count(failed + 1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.all().iter().filter(|call| call.handler == "steady").count(), 1);
    for call in calls.all() {
        assert_eq!(
            (&*call.id, &call.message, call.header("tenant")),
            ("inner", &job(7), Some("acme"))
        );
    }
}

pub async fn a_hook_that_fails_or_panics_parks_the_original_and_the_endpoint_continues(
    test: &TestContext,
) {
    let calls = Calls::<Job>::new();
    let bus = test
        .start_endpoint(
            main_endpoint([with_retry_and_redelivery(test, calls.succeeding_handler("work"))])
                .translate(unframe),
        )
        .await;
    let sent = [
        framed_job("refused", "invalid"),
        framed_job("fatal", "SECRET"),
        framed_job("odd", "a|b|c"),
    ];
    join_all(sent.iter().map(|envelope| test.send_raw(envelope))).await;

    let parked = test.wait_for_parked::<2>(QueueKind::Error).await;
    for (sent, cause) in sent.iter().zip(["missing frame separator", "panicked"]) {
        let copy = find_copy(sent, &parked);
        assert_eq!(copy.reason(), Reason::Undecodable);
        assert_contains_all(copy.error().unwrap(), &["`translate`", cause]);
    }
    assert_contains_all(
        find_copy(&sent[2], &test.wait_for_parked::<1>(QueueKind::Skipped).await).error().unwrap(),
        &["\"b\""],
    );
    let id = test.client.send(MAIN, &job(1)).await.unwrap();
    assert_eq!(calls.wait_for_count(1).await[0].id, id.as_str());
    test.shutdown_and_assert_counts(&bus, 2, 1).await;
    assert!(!test.logs().contains("SECRET"));
}
