//! The wire format. Brokers store it, so a change here breaks every deployment.

use std::time::Duration;

use serde::{
    Deserialize, Deserializer,
    de::{self, Visitor},
};
use serde_json::{Value, json};
use surebus::{Support, transport::Name};

use super::prelude::*;

/// Formats each header as `name: value`.
fn format_headers(envelope: &Envelope) -> Vec<String> {
    let line = |name: &String| format!("{name}: {}", envelope.header(name).unwrap());
    envelope.headers.keys().map(line).collect()
}

/// Replaces each digit of `time` with 0.
fn mask_digits(time: &str) -> String {
    time.replace(|c: char| c.is_ascii_digit(), "0")
}

pub async fn a_new_message_has_no_library_header(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    test.client.send_with(MAIN, &job(7), SendOptions::new().id("first")).await.unwrap();
    let expected = Envelope {
        id: Some("first".into()),
        message_type: Some("job".into()),
        content_type: Some("application/json".into()),
        body: r#"{"n":7,"text":""}"#.into(),
        ..Envelope::default()
    };
    assert_eq!(*test.client_transport.attempted_sends("job")[0].envelope, expected);
    let mut receiver = RawReceiver::open(test, 1).await;
    let deliveries = receiver.receive(1).await;
    assert_copy(deliveries[0].envelope(), &expected);
    receiver.close(deliveries).await;
}

pub async fn a_delayed_message_has_a_due_header_only_if_delays_are_emulated(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    let delayed = SendOptions::new().delay(Duration::from_secs(3600));
    test.client.send_with(MAIN, &note(0), delayed).await.unwrap();
    let due = mask_digits(
        &format_headers(&test.client_transport.attempted_sends("note")[0].envelope).concat(),
    );
    let emulated = test.client.capabilities().delayed_delivery == Support::Emulated;
    assert_eq!(due, if emulated { "surebus-due: 0000-00-00T00:00:00.000000Z" } else { "" });
}

pub async fn derived_ids_and_the_causation_header_are_frozen(test: &TestContext) {
    let (transport, notes) = (test.new_transport(), Calls::<Note>::new());
    let handler = Calls::<Job>::new().sync_handler("work", |_, ctx| {
        ctx.publish(&note(1))?;
        ctx.publish(&note(1))?;
        ctx.send(MAIN, &note(1)).map(drop)
    });
    let _bus = test
        .start_endpoint_on(&transport, main_endpoint([handler, notes.succeeding_handler("read")]))
        .await;
    test.send_raw(&external_job("first", &[])).await;

    notes.wait_for_count(3).await;
    let sent = transport.attempted_sends("note");
    assert_eq!(
        Vec::from_iter(sent.iter().map(|send| send.envelope.id.as_ref().unwrap().as_str())),
        [
            "244caeab-9f01-8e8b-b63c-3024ee02e8c0",
            "7d38bb8a-8ce5-8de5-8055-bf383ef9956a",
            "e74dcf68-f036-87a3-b6a2-46c2cb9dd6ce"
        ]
    );
    assert_eq!(format_headers(&sent[0].envelope), ["surebus-causation-id: first"]);
}

pub async fn derived_ids_of_sends_with_options_are_frozen(test: &TestContext) {
    let (transport, notes) = (test.new_transport(), Calls::<Note>::new());
    let handler = Calls::<Job>::new().sync_handler("work", |_, ctx| {
        let options = SendOptions::new().header("b", "2").header("a", "1");
        ctx.send_with(MAIN, &note(1), options.key("k").correlation_id("c"))?;
        let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        ctx.send_with(
            MAIN,
            &note(1),
            SendOptions::new().header("traceparent", trace).correlation_id("c"),
        )
        .map(drop)
    });
    let _bus = test
        .start_endpoint_on(&transport, main_endpoint([handler, notes.succeeding_handler("read")]))
        .await;
    test.send_raw(&external_job("first", &[])).await;

    notes.wait_for_count(2).await;
    let sent = transport.attempted_sends("note");
    assert_eq!(
        Vec::from_iter(sent.iter().map(|message| message.envelope.id.as_ref().unwrap().as_str())),
        ["71372564-e506-8941-aa76-3c030cbb612e", "e74dcf68-f036-87a3-b6a2-46c2cb9dd6ce"]
    );
}

pub async fn the_headers_of_copies_and_the_body_of_a_fault_are_frozen(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let failing =
        |name| calls.failing_handler(name).redelivery(Redelivery::fixed(1, Duration::ZERO));
    let _bus = test
        .start_endpoint(main_endpoint([failing("a"), calls.succeeding_handler("b"), failing("c")]))
        .await;
    test.send_raw(&external_job("first", &[])).await;
    test.send_raw(&Envelope { message_type: Some("unknown".into()), ..envelope(&job(0)) }).await;

    // A transport may add headers of its own, so this checks only the library's.
    let ([error], [skipped]) = (
        test.wait_for_parked(QueueKind::Error).await,
        test.wait_for_parked(QueueKind::Skipped).await,
    );
    let pending = r#"{"endpoint":"main","id":"first","handlers":["a","c"]}"#;
    let redelivered = &calls.all()[3];
    assert_eq!(redelivered.header("surebus-pending"), Some(pending));
    assert_eq!(redelivered.header("surebus-redeliveries"), Some("1"));
    let frozen = [
        (&error, "surebus-pending", pending),
        (&error, "surebus-redeliveries", "1"),
        (&error, "surebus-reason", "exhausted"),
        (&error, "surebus-handler", "a,c"),
        (&error, "surebus-error", "a: boom; c: boom"),
        (&error, "surebus-attempts", "2"),
        (&skipped, "surebus-reason", "unknown-type"),
        (&skipped, "surebus-attempts", "0"),
    ];
    for (parked, name, value) in frozen {
        assert_eq!(parked.header(name), Some(value), "{name}");
        assert_eq!(
            mask_digits(parked.header("surebus-parked-at").unwrap()),
            "0000-00-00T00:00:00.000000Z"
        );
        assert!(parked.header("surebus-host").is_some());
    }

    let [fault] = test.wait_for_parked(QueueKind::Fault).await;
    let mut body: Value = serde_json::from_slice(fault.body()).unwrap();
    assert!(mask_digits(body["time"].take().as_str().unwrap()).starts_with("0000-00-00T00:00:00"));
    let failure =
        |name| json!({ "handler": name, "reason": "exhausted", "attempts": 2, "errors": ["boom"] });
    let expected = json!({
        "message_id": "first",
        "message_type": "job",
        "message": { "n": 0, "text": "" },
        "endpoint": "main",
        "failures": [failure("a"), failure("c")],
        "time": null,
    });
    assert_eq!((fault.message_type(), body), (Some("job_fault"), expected));
}

/// Lists the serialized name of every variant of [`Reason`]. The enum is `#[non_exhaustive]`, so a
/// `match` in this crate would not detect a new variant.
fn list_reason_names() -> &'static [&'static str] {
    struct VariantRecorder<'a>(&'a mut &'static [&'static str]);

    impl<'de> Deserializer<'de> for VariantRecorder<'_> {
        type Error = de::value::Error;

        fn deserialize_enum<V: Visitor<'de>>(
            self,
            _: &'static str,
            variants: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = variants;
            self.deserialize_any(visitor)
        }

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("this deserializer has no input"))
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
        }
    }

    let mut names = &[][..];
    Reason::deserialize(VariantRecorder(&mut names)).unwrap_err();
    names
}

pub async fn the_spellings_of_reasons_and_queue_names_are_frozen(_: &TestContext) {
    let spellings = [
        (Reason::Exhausted, "exhausted"),
        (Reason::Permanent, "permanent"),
        (Reason::Undecodable, "undecodable"),
        (Reason::Crashed, "crashed"),
        (Reason::UnknownType, "unknown-type"),
        (Reason::UnknownHandler, "unknown-handler"),
        (Reason::TooLarge, "too-large"),
        (Reason::Expired, "expired"),
        (Reason::NoClaimCheck, "no-claim-check"),
        (Reason::ClaimInvalid, "claim-invalid"),
        (Reason::ClaimMissing, "claim-missing"),
        (Reason::ClaimOversize, "claim-oversize"),
        (Reason::ClaimAltered, "claim-altered"),
        (Reason::Broker, "broker"),
        (Reason::Other, "other"),
    ];
    for (reason, spelling) in spellings {
        assert_eq!((reason.as_str(), json!(reason)), (spelling, json!(spelling)));
        assert_eq!(Reason::deserialize(json!(spelling)).unwrap(), reason);
    }
    let names = list_reason_names();
    assert!(!names.is_empty());
    for name in names {
        assert!(spellings.iter().any(|(_, spelling)| spelling == name), "add the reason {name:?}");
    }

    let name = Name::new(MAIN).unwrap();
    let queue_names = QueueKind::ALL.map(|queue| queue.name(&name)).join(" ");
    assert_eq!(queue_names, "main_error main_skipped main_fault main main_suspect");
}
