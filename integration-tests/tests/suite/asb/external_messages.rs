//! Every message that another client can send is handled or parked.

use fe2o3_amqp::types::{
    messaging::{AmqpSequence, AmqpValue, ApplicationProperties, Body, Header, Message, MessageId},
    primitives::{SimpleValue, Value},
};

use super::{
    raw::{RawClient, RawMessage, build_raw_message},
    support::*,
};

fn with_headers(message: RawMessage, sizes: &[usize]) -> RawMessage {
    let header = |(index, size): (usize, &usize)| {
        (format!("h{index}"), SimpleValue::from("x".repeat(*size)))
    };
    let headers = ApplicationProperties(sizes.iter().enumerate().map(header).collect());
    Message { application_properties: Some(headers), ..message }
}

/// A JSON job, in a message that is within a few bytes of the service's size limit.
fn build_max_size_message(subject: &str) -> RawMessage {
    build_raw_message(subject, format!("1{}", " ".repeat((256 << 10) - 80 - subject.len())))
}

#[tokio::test(flavor = "multi_thread")]
async fn value_and_sequence_bodies_and_typed_ids_survive_parking_skipping_and_replay() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(&server.url(), build_endpoint(calls.succeeding_handler())).await;
    let mut raw = RawClient::connect(&server).await;
    let string =
        Message { body: Body::Value(AmqpValue("7".into())), ..build_raw_message("job", "") };
    raw.send(WORK, [string]).await;
    calls.wait_for_count(1).await;
    assert_eq!(calls.sorted_job_numbers(), [7]);

    let list = vec![Value::Long(1), Value::Map([("a".into(), Value::Null)].into_iter().collect())];
    let bodies = [
        Body::Value(AmqpValue(Value::List(list.clone()))),
        Body::Sequence(vec![AmqpSequence(list)].into()),
    ];
    for (subject, id) in
        [("job", MessageId::Ulong(1)), ("unknown", MessageId::Uuid([2; 16].into()))]
    {
        let mut message = build_raw_message(subject, "");
        message.properties.as_mut().unwrap().message_id = Some(id);
        raw.send(WORK, bodies.clone().map(|body| Message { body, ..message.clone() })).await;
    }
    wait_until_settled(&server, 2).await;
    bus.shutdown().await.unwrap();

    let bus = start_producer(&server.url()).await;
    let errors = bus.errors(WORK).replay(&Filter::all().id("1").reason(Reason::Undecodable)).await;
    let skipped =
        bus.skipped(WORK).replay(&Filter::all().id("02020202-0202-0202-0202-020202020202")).await;
    assert_eq!((errors.unwrap(), skipped.unwrap()), (2, 2));
    let mut copies = Vec::new();
    for _ in 0..4 {
        copies.push(raw.lock(WORK).await);
    }
    for body in bodies {
        assert_eq!(copies.iter().filter(|(copy, _)| copy.body == body).count(), 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_too_large_for_the_parking_headers_is_still_parked_with_its_reason() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let long_error = |_| Err(HandlerError::permanent("é".repeat(9000)));
    let bus =
        start_consumer(&server.url(), build_endpoint(calls.build_handler(false, long_error))).await;
    let header_sizes = [30_000, 35_000, 35_350]
        .map(|remaining_bytes| [30_000, remaining_bytes / 2, remaining_bytes / 2]);
    let large_messages =
        header_sizes.map(|sizes| with_headers(build_raw_message("job", "1"), &sizes));
    RawClient::connect(&server)
        .await
        .send(WORK, large_messages.into_iter().chain([build_max_size_message("job")]))
        .await;
    wait_until_settled(&server, 4).await;

    let parked = bus.errors(WORK).browse(&Filter::all().reason(Reason::Permanent)).await.unwrap();
    assert_eq!((parked.len(), calls.message_ids().len()), (4, 4));
    assert!(parked[..3].iter().all(|message| message.header("h0").unwrap().len() == 30_000));
    assert!(parked[1].error().unwrap().contains("ééé"));
    assert!(count_refusals(&server, "argument-out-of-range") > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_too_large_to_redeliver_or_skip_is_parked_and_not_held() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let handler = calls.failing_handler().redelivery(Redelivery::fixed(1, MIN_DELAY));
    let bus = start_consumer(&server.url(), build_endpoint(handler)).await;
    RawClient::connect(&server)
        .await
        .send(WORK, ["job", "unknown"].map(build_max_size_message))
        .await;
    wait_until_settled(&server, 2).await;

    let parked = bus.errors(WORK).browse(&Filter::all()).await.unwrap();
    assert_eq!(
        parked.iter().map(|message| message.reason()).collect::<Vec<_>>(),
        [Reason::TooLarge; 2]
    );
    assert_contains_all(
        bus.errors(WORK).replay(&Filter::all()).await.unwrap_err(),
        &["size limit"],
    );
    assert_eq!(bus.errors(WORK).purge(&Filter::all()).await.unwrap(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_message_is_parked_by_the_service_and_its_replay_does_not_expire() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_producer(&server.url()).await;
    let header = Some(Header { ttl: Some(1), ..Header::default() });
    RawClient::connect(&server)
        .await
        .send(WORK, [Message { header, ..build_raw_message("job", "1") }])
        .await;
    wait_until_settled(&server, 1).await;

    let parked = bus.errors(WORK).browse(&Filter::all().reason(Reason::Broker)).await.unwrap();
    assert_contains_all(parked[0].error().unwrap(), &["TTLExpiredException"]);
    assert_eq!(bus.errors(WORK).replay(&Filter::all()).await.unwrap(), 1);
    let _bus = start_consumer(&server.url(), build_endpoint(calls.succeeding_handler())).await;
    calls.wait_for_count(1).await;
    wait_until_settled(&server, 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_the_client_cannot_decode_is_parked_and_blocks_no_other() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let bus = start_consumer(&server.url(), build_endpoint(calls.failing_handler())).await;
    // The service does not parse a body, and the client cannot decode nested described types.
    let describe = |value| {
        Value::Described(Box::new(serde_amqp::described::Described {
            descriptor: serde_amqp::descriptor::Descriptor::Code(1),
            value,
        }))
    };
    let body = Body::Sequence(vec![AmqpSequence(vec![describe(describe(Value::Null))])].into());
    let undecodable = Message { body, ..build_raw_message("job", "") };
    RawClient::connect(&server)
        .await
        .send(WORK, [undecodable, build_raw_message("job", "1")])
        .await;
    wait_until_settled(&server, 2).await;

    let parked = bus.errors(WORK).browse(&Filter::all()).await.unwrap();
    assert_eq!(
        parked.iter().map(|message| message.reason()).collect::<Vec<_>>(),
        [Reason::Undecodable, Reason::Exhausted]
    );
    assert_contains_all(parked[0].error().unwrap(), &["AMQP"]);
    assert_eq!(bus.errors(WORK).purge(&Filter::all()).await.unwrap(), 1);
    wait_until_settled(&server, 1).await;
}
