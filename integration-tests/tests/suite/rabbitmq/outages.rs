//! A broker that is down, unreachable or out of memory.

use std::time::Duration;

use surebus::{SendErrorKind, prelude::*};
use surebus_integration_tests::{assert_contains_all, wait_for_value, wait_until};

use super::fixture::{Fixture, Note, build_notes};
use crate::servers::{Proxy, rabbitmq::DedicatedServer};

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_memory_alarm_blocks_sends_and_is_reported_in_health_while_consumers_drain() {
    let broker = DedicatedServer::start("").await;
    let fixture = Fixture::connect(broker.url()).await;
    let bus =
        Bus::builder().send_timeout(Duration::from_secs(3)).endpoint(fixture.succeeding_endpoint());
    let bus = bus.connect(&fixture.url).await.unwrap();
    fixture.block_handlers(true);
    fixture.start_producer().await.send_batch(&fixture.name, &build_notes(0..500)).await.unwrap();
    broker.run_ctl(&["set_vm_memory_high_watermark", "0"]).await;

    // The broker notifies a connection of the alarm only when that connection publishes.
    let other_fixture = Fixture::connect(broker.url()).await;
    let _other_producer = other_fixture.start_producer().await;
    wait_for_value("a send", false, async || bus.send(&other_fixture.name, &Note(0)).await.is_ok())
        .await;
    wait_until("the problem in health", || {
        bus.health().problem.is_some_and(|problem| problem.contains("memory"))
    })
    .await;
    assert!(bus.health().is_live() && !bus.health().is_ready());
    let error = bus.send(&fixture.name, &Note(1000)).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Unavailable);
    assert_contains_all(&error, &["blocked", "memory"]);

    // 500 messages are several times the prefetch count, so the broker must be accepting
    // acknowledgements.
    fixture.block_handlers(false);
    fixture.wait_for_notes(0..500).await;

    broker.run_ctl(&["set_vm_memory_high_watermark", "0.6"]).await;
    wait_until("readiness", || bus.health().is_ready()).await;
    bus.send(&fixture.name, &Note(500)).await.unwrap();
    fixture.wait_for_notes(0..=500).await;
    fixture.shutdown_and_assert_empty(bus).await;
}

/// The hosts are proxies to one node, so this tests the client's failover and not a cluster.
#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_bus_starts_on_the_reachable_host_and_fails_over_to_another() {
    let fixture = Fixture::new().await;
    let [refusing, unresponsive, working] = &[(); 3].map(|()| Proxy::start(&fixture.url));
    refusing.refuse_connections(true);
    unresponsive.set_black_hole(true);
    let hosts = [refusing, unresponsive, working].map(|host| format!("127.0.0.1:{}", host.port()));
    let url = format!("amqp://guest:guest@{}?connection_timeout=2s", hosts.join(","));
    let bus = Bus::builder().endpoint(fixture.succeeding_endpoint()).connect(&url).await.unwrap();
    bus.send(&fixture.name, &Note(1)).await.unwrap();
    fixture.wait_for_notes([1]).await;

    working.refuse_connections(true);
    working.close_connections();
    let names_every_host = |problem: String| hosts.iter().all(|host| problem.contains(host));
    wait_until("the problem in health", || bus.health().problem.is_some_and(names_every_host))
        .await;
    refusing.refuse_connections(false);
    wait_until("readiness", || bus.health().is_ready()).await;
    bus.send(&fixture.name, &Note(2)).await.unwrap();
    wait_until("the notes", || fixture.received_notes().contains(&2)).await;
    fixture.shutdown_and_assert_empty(bus).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_bus_that_starts_offline_provisions_and_consumes_once_the_broker_is_reachable() {
    let fixture = Fixture::new().await;
    let proxy = Proxy::start(&fixture.url);
    proxy.refuse_connections(true);
    let error = Bus::builder().connect(&proxy.url()).await.unwrap_err();
    assert!(error.is_outage(), "{error}");
    assert_contains_all(&error, &[&format!("127.0.0.1:{}", proxy.port())]);

    let bus = Bus::builder().start_offline().endpoint(fixture.succeeding_endpoint());
    let bus = bus.connect(&proxy.url()).await.unwrap();
    assert!(bus.health().is_live() && !bus.health().is_ready());
    assert!(fixture.raw.find_queue(&fixture.name).await.is_none());

    proxy.refuse_connections(false);
    wait_until("readiness", || bus.health().is_ready()).await;
    bus.send(&fixture.name, &Note(1)).await.unwrap();
    fixture.wait_for_notes([1]).await;
}
