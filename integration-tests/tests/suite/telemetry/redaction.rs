//! Secrets in a payload or a URL never appear in logs, spans, errors, headers or faults.

use std::future::pending;

use surebus::{
    BusBuilder, MemoryStore, OutboxOptions,
    prelude::*,
    store::MemoryBlobs,
    transport::{Envelope, Name, Outgoing, QueueKind, Route, Transport},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use surebus_transport_asb::ServiceBus;
use surebus_transport_kafka::Kafka;
use surebus_transport_memory::Memory;
use surebus_transport_rabbitmq::RabbitMq;
use tokio::time::sleep;

use super::fixtures::{
    Card, Charge, Charged, MINUTE, SECOND, SECRET, TelemetryCapture, new_charge,
};
use crate::servers::{self, Proxy};

#[track_caller]
fn assert_no_secret(output: &str) {
    for secret in ["hunter2", "90817263"] {
        let leak = output.lines().find(|line| line.contains(secret));
        assert!(leak.is_none(), "{leak:?}");
    }
}

/// Fails in the way that `charge.how` selects, and puts the card's secrets in the error.
async fn fail_and_leak(charge: Charge, ctx: Context) -> Result<Charged, HandlerError> {
    let Card { number, pin } = &charge.card;
    match &*charge.how {
        "transient" => Err(format!("{number} with {pin} was declined").into()),
        "panics" => panic!("{charge:?}"),
        "hangs" => pending().await,
        "sends" => ctx.send("missing", &charge).map(|_| Charged::Paid(number.clone())),
        "long" => Err(format!("{}{number}", "x".repeat(2033)).into()),
        _ => Err(HandlerError::permanent(format!("{:?}", charge.card))),
    }
}

fn build_service() -> BusBuilder {
    let work =
        Handler::responder("work", fail_and_leak).timeout(SECOND).retry(Retry::fixed(2, SECOND));
    let work = work
        .redelivery(Redelivery::fixed(1, SECOND))
        .circuit_breaker(CircuitBreaker::new(2, SECOND));
    Bus::builder().endpoint(Endpoint::new("main").handler(work))
}

#[tokio::test(start_paused = true)]
async fn no_failure_shows_a_field_that_is_not_logged() {
    let (capture, store, memory) = (TelemetryCapture::start(), MemoryStore::new(), Memory::new());
    let options = OutboxOptions { max_attempts: 1, ..Default::default() };
    let outbox = Outbox::new("shop", store.clone()).options(options);
    let builder = build_service().inbox(Inbox::new(store.clone())).outbox(outbox.clone());
    let builder = builder.claim_check(ClaimCheck::new(MemoryBlobs::new()).threshold(20_000));
    let bus = builder.start(memory.clone()).await.unwrap();

    let mut output = format!("{:?}", bus.dispatch(&new_charge("transient")).await);
    output += &format!("{:?}", bus.request("main", &new_charge("permanent")).await);
    output += &format!("{:?}", bus.send("missing", &new_charge("")).await);
    for how in ["transient", "panics", "hangs", "sends", "long", &"x".repeat(30_000)] {
        bus.send("main", &new_charge(how)).await.unwrap();
        for _ in 0..120 {
            sleep(SECOND / 2).await;
            output += &format!("{:?}\n", bus.health());
        }
    }
    bus.send("main", &Charged::Paid(SECRET.into())).await.unwrap();
    let body = format!(r#"{{"how": "", "card": {{"number": "", "pin": {SECRET:?}}}}}"#).into();
    let ill_typed = Envelope { message_type: Some("charge".into()), body, ..Default::default() };
    let route = Route::Endpoint(Name::new("main").unwrap(), QueueKind::Input);
    memory.send(&Outgoing::new(route, ill_typed)).await.unwrap().await.unwrap();
    let mut transaction = store.begin();
    for endpoint in ["main", "missing"] {
        bus.within(&store, &mut transaction).send(endpoint, &new_charge("")).await.unwrap();
    }
    transaction.commit();
    sleep(MINUTE).await;

    let (errors, dead) =
        (bus.errors("main").browse(&Filter::all()).await.unwrap(), outbox.dead().await.unwrap());
    assert_eq!((errors.len(), dead.len(), bus.skipped("main").count().await.unwrap()), (8, 2, 1));
    assert_eq!(
        errors[0].decode::<Charge>().unwrap().card,
        new_charge("").card,
        "a parked body is not redacted"
    );
    for (name, value) in errors.iter().flat_map(|parked| parked.headers()) {
        output += &format!("{name}: {}\n", value.as_str().unwrap());
    }
    let faults = bus.faults("main").browse(&Filter::all()).await.unwrap();
    output.extend(faults.iter().map(|fault| String::from_utf8_lossy(fault.body()) + "\n"));
    let content = faults[0].decode::<Fault<Charge>>().unwrap().message.unwrap();
    assert_eq!((&*content.how, content.card), ("permanent", Card::default()));
    output += &format!("{dead:?}\n{:#?}\n{}", capture.spans(), capture.log());
    assert_contains_all(
        &output,
        &["[redacted] with [redacted] was declined", "retrying", "circuit breaker"],
    );
    assert!(!output.contains("x4111"), "a secret was truncated before redaction");
    assert_no_secret(&output);
}

#[tokio::test(start_paused = true)]
async fn the_harness_prints_no_field_that_is_not_logged() {
    let harness = surebus::testing::start(build_service()).await.unwrap();
    harness.send("main", &new_charge("sends")).await.unwrap();
    harness.publish(&Charged::Paid(SECRET.into())).await.unwrap();
    harness.idle().await;
    assert_contains_all(format!("{harness:?}"), &[r#""how":"sends""#, r#"{"Paid":""}"#]);
    assert_no_secret(&format!("{harness:?}"));
}

/// Connects with `transport`, disconnects it, and returns the debug output of the failed sends.
async fn capture_outage_output(
    proxy: &Proxy,
    transport: impl Transport + std::fmt::Debug,
) -> String {
    let output = format!("{transport:?}\n");
    let bus = Bus::builder().send_timeout(SECOND).start_offline().start(transport).await;
    let bus = match bus {
        Ok(bus) => bus,
        Err(error) => return format!("{output}{error:?}\n"),
    };
    let first_error = bus.send("missing", &new_charge("")).await.unwrap_err();
    proxy.refuse_connections(true);
    proxy.close_connections();
    let error = bus.send("missing", &new_charge("")).await.unwrap_err();
    wait_for_value("a problem", true, async || bus.health().problem.is_some()).await;
    format!("{output}{first_error:?} {error:?} {bus:?}\n")
}

#[tokio::test]
#[ignore = "needs RabbitMQ and Kafka"]
async fn no_failure_shows_the_password_of_a_url() {
    let (capture, mut output) = (TelemetryCapture::start(), String::new());
    let with_password = |proxy: &Proxy| {
        let mut url = url::Url::parse(&proxy.url()).unwrap();
        url.set_username("user").and(url.set_password(Some("hunter2"))).unwrap();
        url.to_string()
    };
    let proxy = Proxy::start(&servers::rabbitmq::get_shared_url().await);
    output +=
        &capture_outage_output(&proxy, RabbitMq::from_url(&with_password(&proxy)).unwrap()).await;
    proxy.refuse_connections(true);
    output +=
        &capture_outage_output(&proxy, RabbitMq::from_url(&with_password(&proxy)).unwrap()).await;
    let proxy = Proxy::start(&servers::kafka::get_shared_url().await);
    output +=
        &capture_outage_output(&proxy, Kafka::from_url(&with_password(&proxy)).unwrap()).await;
    let stand_in = crate::servers::asb::DedicatedServer::start();
    let proxy = Proxy::start(&format!("sb://127.0.0.1:{}", stand_in.ports().amqp));
    let url = format!("{}?use_development_emulator=true", with_password(&proxy));
    output += &capture_outage_output(&proxy, ServiceBus::from_url(&url).unwrap()).await;
    for scheme in ["amqp", "kafka", "sb", "memory", "hunter2:"] {
        for suffix in
            ["user:hunter2@127.0.0.1:99999", "user:a/hunter2@127.0.0.1", "127.0.0.1?secret=hunter2"]
        {
            output +=
                &format!("{:?}\n", surebus::transport_for(&format!("{scheme}://{suffix}")).err());
        }
    }
    assert_contains_all(capture.log(), &["cannot send"]);
    assert_no_secret(&format!("{output}{:#?}\n{}", capture.spans(), capture.log()));
}
