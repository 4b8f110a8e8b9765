//! A send succeeds only if the broker confirms it and does not return it.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use futures_util::future::join_all;
use lapin::types::{AMQPValue, FieldTable};
use serde::{Deserialize, Serialize};
use surebus::{
    SendErrorKind,
    prelude::*,
    transport::{
        Envelope, ErrorKind, Name, Outgoing, QueueKind, Route, ScanOptions, SendOutcome, Transport,
        TransportError,
    },
};
use surebus_integration_tests::{assert_contains_all, wait_for_value, wait_until};
use tokio::time::sleep;

use super::{
    brokers::{CHANNEL_LIMIT, MESSAGE_LIMIT},
    fixture::{Fixture, Note, build_notes, decode_numbers},
    raw::{field_table, long_string},
};
use crate::servers::Proxy;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "test.note")]
struct LargeNote(String);

type SendResult = Result<SendOutcome, TransportError>;

/// Keeps many sends in flight from before `disruption` until after it. Each message's id is the
/// index of its result.
async fn send_burst(
    transport: &dyn Transport,
    route: Route,
    disruption: impl Future,
) -> Vec<SendResult> {
    let is_finished = AtomicBool::new(false);
    let sending = async {
        let mut confirmations = Vec::new();
        loop {
            let is_last_round = is_finished.load(Ordering::Relaxed);
            for _ in 0..20 {
                let number = confirmations.len().to_string();
                let envelope = Envelope {
                    id: Some(number.as_str().into()),
                    body: number.into(),
                    ..Envelope::default()
                };
                let message = Outgoing::new(route.clone(), envelope);
                confirmations.push(transport.send(&message).await.unwrap());
            }
            if is_last_round {
                return join_all(confirmations).await;
            }
            sleep(Duration::from_millis(1)).await;
        }
    };
    let disrupting = async {
        disruption.await;
        is_finished.store(true, Ordering::Relaxed);
    };
    tokio::join!(sending, disrupting).0
}

/// Returns the ids of the messages in the input queue of `endpoint`, which must be numbers.
pub async fn scan_message_ids(transport: &dyn Transport, endpoint: &Name) -> BTreeSet<usize> {
    let options = ScanOptions::new(QueueKind::Input);
    let mut scan = transport.admin().open_scan(endpoint, options).await.unwrap();
    let mut ids = BTreeSet::new();
    while let Some(delivery) = scan.next().await.unwrap() {
        ids.insert(delivery.envelope().id.as_ref().unwrap().as_str().parse().unwrap());
    }
    scan.finish().await.unwrap();
    ids
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn each_return_is_matched_to_its_own_publish_with_many_in_flight() {
    let fixture = Fixture::new().await;
    let topic = format!("{}.topic", fixture.name);
    let (transport, spec) = fixture.open_transport(&[&topic]).await;
    let toggle_binding = async {
        let (channel, queue, topic) = (&fixture.raw.channel, fixture.name.as_str(), topic.as_str());
        for _ in 0..10 {
            sleep(Duration::from_millis(10)).await;
            channel
                .queue_unbind(queue.into(), topic.into(), "".into(), FieldTable::default())
                .await
                .unwrap();
            sleep(Duration::from_millis(10)).await;
            let (options, arguments) = Default::default();
            channel
                .queue_bind(queue.into(), topic.into(), "".into(), options, arguments)
                .await
                .unwrap();
        }
    };
    let results =
        send_burst(&*transport, Route::Topic(Name::new(&topic).unwrap()), toggle_binding).await;

    let is_stored = |index: &usize| *results[*index].as_ref().unwrap() == SendOutcome::Stored;
    let stored: BTreeSet<_> = (0..results.len()).filter(is_stored).collect();
    assert!(!stored.is_empty() && stored.len() < results.len());
    let queued_ids = scan_message_ids(&*transport, &spec.name).await;
    assert_eq!(stored.symmetric_difference(&queued_ids).count(), 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn no_send_is_reported_stored_while_its_queue_is_deleted_in_mid_burst() {
    let fixture = Fixture::new().await;
    let (transport, spec) = fixture.open_transport(&[]).await;
    let route = Route::Endpoint(spec.name.clone(), QueueKind::Input);
    let recreate_queue = async {
        sleep(Duration::from_millis(50)).await;
        fixture.raw.delete_queue(&fixture.name).await;
        let probe = Outgoing::new(route.clone(), Envelope::default());
        assert!(transport.send(&probe).await.unwrap().await.is_err());
        sleep(Duration::from_millis(50)).await;
        fixture.open_transport(&[]).await;
    };
    let results = send_burst(&*transport, route.clone(), recreate_queue).await;

    let is_returned = |result: &SendResult| {
        result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Missing)
    };
    let first_return = results.iter().position(is_returned).unwrap();
    let queued_ids = scan_message_ids(&*transport, &spec.name).await;
    for (number, result) in results.iter().enumerate().skip(first_return) {
        assert!(
            result.is_err() || queued_ids.contains(&number),
            "{number} was confirmed, but is not in the queue"
        );
        assert!(
            !(is_returned(result) && queued_ids.contains(&number)),
            "{number} was returned, but is in the queue"
        );
    }
    assert!(results.last().unwrap().is_ok());
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_missing_confirm_is_an_unknown_outcome_and_the_send_can_be_repeated() {
    let fixture = Fixture::new().await;
    let proxy = Proxy::start(&fixture.url);
    let _consumer = fixture.start_bus(fixture.succeeding_endpoint()).await;
    let bus = Bus::builder().send_timeout(Duration::from_secs(3));
    let bus = bus.connect(&format!("{}?heartbeat=2", proxy.url())).await.unwrap();
    bus.send(&fixture.name, &Note(1)).await.unwrap();

    proxy.set_black_hole(true);
    let error = bus.send(&fixture.name, &Note(2)).await.unwrap_err();
    let id = error.id().unwrap();
    assert_eq!(error.kind(), SendErrorKind::Unknown);
    assert_contains_all(&error, &["may or may not", id.as_str()]);
    wait_for_value("readiness", false, async || bus.health().is_ready()).await;
    assert!(bus.health().is_live());

    proxy.close_connections();
    proxy.set_black_hole(false);
    wait_until("readiness", || bus.health().is_ready()).await;
    let resent_id =
        bus.send_with(&fixture.name, &Note(2), SendOptions::new().id(id)).await.unwrap();
    assert_eq!(&resent_id, id);
    wait_until("the notes", || fixture.received_notes().contains(&2)).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_send_to_a_full_queue_fails_with_backpressure() {
    let fixture = Fixture::new().await;
    let full_arguments =
        [("x-max-length", AMQPValue::LongInt(1)), ("x-overflow", long_string("reject-publish"))];
    fixture.raw.declare_queue(&fixture.name, field_table(full_arguments)).await;
    let bus = fixture.start_producer().await;
    bus.send(&fixture.name, &Note(1)).await.unwrap();
    let error = bus.send(&fixture.name, &Note(2)).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Unknown);
    assert_contains_all(&error, &["full"]);

    let transport = surebus::transport_for(&fixture.url).unwrap();
    transport.connect().await.unwrap();
    let route = Route::Endpoint(Name::new(&fixture.name).unwrap(), QueueKind::Input);
    let confirmation = transport.send(&Outgoing::new(route, Envelope::default())).await.unwrap();
    let error = confirmation.await.unwrap_err();
    assert!(error.is_backpressure());
    assert_contains_all(&error, &[&fixture.name, "max-length"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn every_body_in_flight_that_is_over_the_brokers_limit_is_too_large() {
    let mut fixture = Fixture::new().await;
    let proxy = Proxy::start(&fixture.url);
    fixture.url = proxy.url();
    let (transport, spec) = fixture.open_transport(&[]).await;
    let start_send = async |body_bytes| {
        let envelope = Envelope { body: vec![0; body_bytes].into(), ..Envelope::default() };
        let message = Outgoing::new(Route::Endpoint(spec.name.clone(), QueueKind::Error), envelope);
        transport.send(&message).await
    };
    // The broker closes the channel at the first oversize body, so both must be published before it
    // receives either.
    start_send(1).await.unwrap().await.unwrap();
    proxy.set_black_hole(true);
    let confirmations = [start_send(MESSAGE_LIMIT + 1).await, start_send(MESSAGE_LIMIT + 2).await]
        .map(Result::unwrap);
    sleep(Duration::from_secs(1)).await;
    proxy.set_black_hole(false);
    for result in join_all(confirmations).await {
        assert!(result.as_ref().is_err_and(TransportError::is_too_large), "{result:?}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn more_destinations_than_channel_max_are_all_reached() {
    let fixture = Fixture::new().await;
    let (transport, spec) = fixture.open_transport(&[]).await;
    let send_to = async |endpoint: &str| {
        let route = Route::Endpoint(Name::new(endpoint).unwrap(), QueueKind::Input);
        transport.send(&Outgoing::new(route, Envelope::default())).await?.await
    };
    send_to(&fixture.name).await.unwrap();
    // Only the broker knows that a queue is missing, so each of these has used a channel.
    let absent: Vec<_> =
        (0..CHANNEL_LIMIT + 50).map(|index| format!("{}-{index}", fixture.name)).collect();
    for result in join_all(absent.iter().map(|endpoint| send_to(endpoint))).await {
        assert!(
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Missing),
            "{result:?}"
        );
    }
    send_to(&fixture.name).await.unwrap();

    let counts =
        absent.iter().map(|_| transport.admin().count_messages(&spec.name, QueueKind::Input));
    for count in join_all(counts).await {
        assert_eq!(count.unwrap(), 2);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn only_the_body_over_the_brokers_limit_is_refused_in_a_batch() {
    let fixture = Fixture::new().await;
    let bus = fixture.start_producer().await;
    let large_notes = [10, MESSAGE_LIMIT, 20].map(|size| LargeNote("x".repeat(size)));
    let batch_error = bus.send_batch(&fixture.name, &large_notes).await.unwrap_err();
    let [before, Err(oversize), after] = batch_error.outcomes() else { panic!("{batch_error}") };
    assert_eq!(oversize.kind(), SendErrorKind::Refused);
    assert_contains_all(oversize, &["size limit", "max_message_size", &MESSAGE_LIMIT.to_string()]);
    assert!(after.is_err());
    for error in [before, after].into_iter().filter_map(|outcome| outcome.as_ref().err()) {
        assert_ne!(error.kind(), SendErrorKind::Refused, "{error}");
    }
    bus.send(&fixture.name, &large_notes[2]).await.unwrap();
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn only_the_handler_that_sends_an_oversize_body_is_parked() {
    let (fixture, target) = (Fixture::new().await, Fixture::new().await);
    let _target = target.start_producer().await;
    let target_name: &'static str = target.name.clone().leak();
    let handler = fixture.recording_handler(move |Note(number), ctx| {
        let size = if number % 10 == 5 { MESSAGE_LIMIT } else { 1 };
        ctx.send(target_name, &LargeNote("x".repeat(size))).map(drop)
    });
    let bus = fixture.start_bus(Endpoint::new(&fixture.name).handler(handler)).await;
    bus.send_batch(&fixture.name, &build_notes(0..30)).await.unwrap();

    let mut parked = decode_numbers(&fixture.wait_for_parked(&bus, 3).await);
    parked.sort_unstable();
    assert_eq!(parked, [5, 15, 25]);
    fixture.wait_for_notes(0..30).await;
    fixture.shutdown_and_assert_empty(bus).await;
    assert!(fixture.raw.wait_for_settled_count(target_name).await >= 27);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_header_that_the_broker_would_route_by_is_refused() {
    let fixture = Fixture::new().await;
    let bus = fixture.start_producer().await;
    for header in ["CC", "x-opt-delivery-time"] {
        let options = SendOptions::new().header(header, "elsewhere");
        let error = bus.send_with(&fixture.name, &Note(1), options).await.unwrap_err();
        assert_eq!(error.kind(), SendErrorKind::Refused);
        assert_contains_all(&error, &[&format!("{header:?}"), "another name"]);
    }
}
