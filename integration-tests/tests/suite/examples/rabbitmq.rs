//! The examples use fixed endpoint names, so each test gets its own vhost on a dedicated broker.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};
use surebus::prelude::*;
use tokio::time::sleep;

use super::scenarios::{ChargeCard, run_billing_scenario, run_examples_twice, start_billing};
use crate::{rabbitmq::brokers::create_vhost, servers::rabbitmq::DedicatedServer};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "billing.card-charged")]
struct CardCharged {}

fn new_charge(order_id: impl ToString, card: &str) -> ChargeCard {
    ChargeCard { order_id: order_id.to_string(), amount_cents: 1200, card: card.into() }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_finite_examples_succeed_twice_in_a_row() {
    run_examples_twice(&create_vhost().await).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn billing_serves_a_python_client_that_knows_only_the_wire_format() {
    let url = create_vhost().await;
    run_billing_scenario(&url, "rabbitmq_client.py", &[&url]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn sigterm_during_a_backlog_charges_no_order_twice_and_loses_none() {
    let url = create_vhost().await;
    let ledger = Peer::new("ledger").subscribes::<CardCharged>();
    let bus = Bus::builder().peer(Peer::new("billing")).peer(ledger).connect(&url).await.unwrap();
    let (mut sent, mut charged) = (0, Vec::new());
    // A signal that arrives after the last order tests nothing, so the loop repeats.
    while charged.len() == sent {
        assert!(sent < 100_000, "the signal always came too late");
        let orders: Vec<_> = (sent..sent + 5000).map(|number| new_charge(number, "ok")).collect();
        bus.send_batch("billing", &orders).await.unwrap();
        let mut service = start_billing(&url).await;
        service.wait_for_line(&format!("charged {}", sent + 500)).await;
        service.terminate();
        let status = service.wait_for_exit().await;
        assert!(status.success() && !service.output().contains("ERROR"), "{}", service.output());
        charged.extend(service.lines().into_iter().skip(1));
        sent += orders.len();
    }
    assert_eq!(charged.iter().collect::<BTreeSet<_>>().len(), charged.len());
    assert_eq!(bus.waiting("billing").await.unwrap(), (sent - charged.len()) as u64);
    assert_eq!(bus.waiting("ledger").await.unwrap(), charged.len() as u64);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_redelivery_survives_a_kill_of_the_service_and_of_the_broker() {
    let broker = DedicatedServer::start("").await;
    let bus = Bus::builder().peer(Peer::new("billing")).connect(&broker.url()).await.unwrap();
    // A node that is killed within a second of creating a quorum queue can restart without it.
    sleep(Duration::from_secs(3)).await;

    // The redelivery delay is only 1s, so a slow machine may need several orders to kill within it.
    let mut orders = 0..20;
    let order = loop {
        let order = orders.next().expect("the service was never killed with a redelivery waiting");
        let service = start_billing(&broker.url()).await;
        bus.send("billing", &new_charge(order, "flaky")).await.unwrap();
        service.wait_for_stderr("redelivering").await;
        sleep(Duration::from_millis(200)).await;
        let printed = service.kill().await;
        // Once the original is acknowledged, only the delayed copy can charge the order.
        let only_the_copy =
            bus.waiting("billing").await.unwrap() == 0 && bus.delayed("billing").await.unwrap() > 0;
        if only_the_copy && printed == ["ready"] {
            break order;
        }
    };
    broker.kill().await;
    broker.restart().await;

    let service = start_billing(&broker.url()).await;
    service.wait_for_line(&format!("charged {order}")).await;
    assert!(!service.output().contains("redelivering"), "{}", service.output());
}
