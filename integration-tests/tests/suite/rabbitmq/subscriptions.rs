//! Exchanges and bindings that an operator deletes, and exchange types that `attach` cannot consume
//! completely.

use std::sync::Arc;

use lapin::ExchangeKind;
use surebus::{
    prelude::*,
    transport::{
        Envelope, ErrorKind, ExchangeRoute, Name, Outgoing, Provisioning, Route, SendOutcome,
        Topology, Transport, TransportError,
    },
};
use surebus_integration_tests::assert_contains_all;

use super::{
    brokers::url_with_management,
    fixture::{Fixture, Note},
};

async fn send_empty(
    transport: &dyn Transport,
    route: &Route,
) -> Result<SendOutcome, TransportError> {
    transport.send(&Outgoing::new(route.clone(), Envelope::default())).await?.await
}

fn topic_route(topic: &str) -> Route {
    Route::Topic(Name::new(topic).unwrap())
}

fn exchange_route(exchange: &str, key: &str) -> Route {
    Route::Exchange(ExchangeRoute { exchange: exchange.into(), key: key.into() }.into())
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_missing_external_exchange_does_not_prevent_restoring_the_other_bindings() {
    let fixture = Fixture::new().await;
    let [deleted, unbound] =
        ["deleted", "unbound"].map(|suffix| format!("{}.{suffix}", fixture.name));
    let [absent, attached, keyed] =
        ["Absent", "Attached", "Keyed"].map(|suffix| fixture.queue_name(suffix));
    for exchange in [&absent, &attached, &keyed] {
        fixture.raw.declare_exchange(exchange, ExchangeKind::Topic).await;
    }
    let (transport, mut spec) = fixture.open_transport(&[&deleted, &unbound]).await;
    spec.attached = [absent.clone(), attached.clone()].into();
    spec.bindings = [ExchangeRoute { exchange: keyed.clone(), key: "eu".into() }].into();
    transport
        .admin()
        .provision(&Topology::from_endpoints(vec![spec.clone()]), Provisioning::Create)
        .await
        .unwrap();

    fixture.raw.delete_exchange(&deleted).await;
    fixture.raw.delete_exchange(&absent).await;
    for (exchange, key) in [(&unbound, ""), (&attached, "#"), (&keyed, "eu")] {
        fixture.raw.unbind_queue(&fixture.name, exchange, key).await;
    }
    let restored = transport.admin().restore_subscriptions(&spec, Provisioning::Create).await;
    assert_contains_all(restored.unwrap_err(), &[&absent, "does not exist"]);
    for route in [
        topic_route(&deleted),
        topic_route(&unbound),
        exchange_route(&attached, "any"),
        exchange_route(&keyed, "eu"),
    ] {
        assert_eq!(send_empty(&*transport, &route).await.unwrap(), SendOutcome::Stored, "{route}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn verification_reports_a_deleted_binding_or_exchange_and_restores_neither() {
    let mut fixture = Fixture::new().await;
    fixture.url = url_with_management().await;
    let topic = format!("{}.topic", fixture.name);
    let (transport, spec) = fixture.open_transport(&[&topic]).await;
    let verify = || transport.admin().restore_subscriptions(&spec, Provisioning::Verify);
    verify().await.unwrap();
    let subscriptions =
        async || transport.admin().describe_endpoint(&spec.name).await.unwrap().subscriptions;
    assert_eq!(subscriptions().await, Some([(topic.clone(), 0)].into()));

    fixture.raw.unbind_queue(&fixture.name, &topic, "").await;
    let error = verify().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Missing);
    assert_contains_all(error, &[&topic, "not bound"]);
    assert_eq!(subscriptions().await, Some([].into()));

    fixture.raw.delete_exchange(&topic).await;
    let error = verify().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Missing);
    assert_contains_all(error, &[&topic, "no exchange"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn publishes_in_flight_to_a_deleted_topic_fail_as_missing() {
    let fixture = Fixture::new().await;
    let topic = format!("{}.topic", fixture.name);
    let (transport, _) = fixture.open_transport(&[&topic]).await;
    let message = Outgoing::new(topic_route(&topic), Arc::new(Envelope::default()));
    send_empty(&*transport, &message.route).await.unwrap();

    fixture.raw.delete_exchange(&topic).await;
    let mut confirmations = Vec::new();
    for _ in 0..20 {
        confirmations.push(transport.send(&message).await);
    }
    for confirmation in confirmations {
        let error = async { confirmation?.await }.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Missing, "{error}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_external_exchange_that_is_deleted_after_a_publish_is_an_outage() {
    let fixture = Fixture::new().await;
    let (exchange, (transport, _)) =
        (fixture.queue_name("Legacy"), fixture.open_transport(&[]).await);
    let route = exchange_route(&exchange, "key");
    fixture.raw.declare_exchange(&exchange, ExchangeKind::Topic).await;
    send_empty(&*transport, &route).await.unwrap();

    fixture.raw.delete_exchange(&exchange).await;
    for _ in 0..3 {
        let error = send_empty(&*transport, &route).await.unwrap_err();
        assert!(error.is_outage(), "{error}");
    }
    fixture.raw.declare_exchange(&exchange, ExchangeKind::Topic).await;
    send_empty(&*transport, &route).await.unwrap();
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn attach_refuses_a_direct_exchange_and_receives_all_of_a_headers_exchange() {
    let fixture = Fixture::new().await;
    let [direct, headers] = ["Direct", "Headers"].map(|suffix| fixture.queue_name(suffix));
    fixture.raw.declare_exchange(&direct, ExchangeKind::Direct).await;
    fixture.raw.declare_exchange(&headers, ExchangeKind::Headers).await;
    for exchange in [&*direct, "amq.direct"] {
        let builder = Bus::builder().endpoint(fixture.succeeding_endpoint().attach(exchange));
        let error = builder.connect(&fixture.url).await.map(drop).unwrap_err();
        assert!(!error.is_outage(), "{error}");
        assert_contains_all(error, &[exchange, "type is `direct`", "`bind("]);
    }

    let bus = fixture.start_bus(fixture.succeeding_endpoint().attach(&headers)).await;
    let options = SendOptions::new().exchange(&headers, "key").header("tenant", "acme");
    bus.publish_with(&Note(1), options).await.unwrap();
    fixture.wait_for_notes([1]).await;
}
