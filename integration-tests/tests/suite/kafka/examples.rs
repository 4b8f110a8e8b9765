//! The examples, unchanged, on Kafka.

use std::collections::HashSet;

use surebus::{
    prelude::*,
    transport::{EndpointSpec, Name, Topology, Transport},
};
use surebus_integration_tests::{wait_for_value, wait_until};
use surebus_transport_kafka::Kafka;
use tokio::sync::{Mutex, MutexGuard};

use super::fixture::{SHORT_SESSION_TIMEOUT, get_shared_broker, start_bus};
use crate::examples::{
    ChargeCard, Process, run_billing_scenario, run_examples_twice, start_billing,
};

/// Removes the topology of `billing`. Returns the broker's URL, and a guard that reserves those
/// names.
async fn reset_billing_topology() -> (String, MutexGuard<'static, ()>) {
    static BILLING_LOCK: Mutex<()> = Mutex::const_new(());
    let (url, guard) = (get_shared_broker().await.url(), BILLING_LOCK.lock().await);
    let parse_name = |text| Name::new(text).unwrap();
    let topics = ["billing.charge-card", "billing.card-charged"].map(parse_name).into();
    let kafka = Kafka::from_url(&url).unwrap();
    kafka.connect().await.unwrap();
    let topology =
        Topology::from_endpoints(vec![EndpointSpec::new(parse_name("billing"), topics, false)]);
    kafka.admin().remove_topology(&topology).await.unwrap();
    (url, guard)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn the_tour_succeeds_twice() {
    run_examples_twice(&get_shared_broker().await.url()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn billing_serves_a_python_client_that_knows_only_the_wire_format() {
    let (url, _guard) = reset_billing_topology().await;
    run_billing_scenario(&url, "kafka_client.py", &[&url]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn none_of_100_000_orders_is_lost_while_three_instances_join_leave_and_are_killed() {
    const ROUND_SIZE: usize = 20_000;
    let (url, _guard) = reset_billing_topology().await;
    let url = format!("{url}?{SHORT_SESSION_TIMEOUT}");
    let bus = start_bus(Bus::builder().peer(Peer::new("billing")), &url).await.unwrap();
    let (mut instances, mut printed): (Vec<Process>, Vec<String>) = Default::default();
    for round in 0..5 {
        while instances.len() < (round + 1).min(3) {
            instances.push(start_billing(&url).await);
        }
        let build_order = |number: usize| ChargeCard {
            order_id: number.to_string(),
            amount_cents: 1,
            card: "ok".into(),
        };
        let orders: Vec<_> =
            (round * ROUND_SIZE..(round + 1) * ROUND_SIZE).map(build_order).collect();
        let stop_oldest_instance = async {
            if round < 2 {
                return;
            }
            // The oldest instance is stopped while it handles this round's orders.
            let initial_line_count = instances[0].lines().len();
            wait_until("work", || instances[0].lines().len() > initial_line_count + 200).await;
            let oldest = instances.remove(0);
            if round == 3 {
                oldest.terminate();
                printed.extend(oldest.wait_for_success().await);
            } else {
                printed.extend(oldest.kill().await);
            }
        };
        tokio::join!(bus.send_batch("billing", &orders), stop_oldest_instance).0.unwrap();
    }
    // The backlog takes a minute on two cores, so each round's share has its own timeout.
    for max_waiting in (0..5).rev().map(|round_count| (round_count * ROUND_SIZE) as u64) {
        let is_reached = async || bus.waiting("billing").await.unwrap() <= max_waiting;
        wait_for_value(&format!("at most {max_waiting} waiting orders"), true, is_reached).await;
    }
    for instance in instances {
        instance.terminate();
        printed.extend(instance.wait_for_success().await);
    }

    let charged: HashSet<_> = printed.iter().collect();
    let lost = (0..5 * ROUND_SIZE)
        .filter(|number| !charged.contains(&format!("charged {number}")))
        .count();
    assert_eq!((lost, bus.errors("billing").count().await.unwrap()), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka and PostgreSQL: run scripts/test"]
async fn a_kill_of_the_shop_loses_no_order() {
    crate::examples::check_shop_survives_kills(&format!(
        "{}?{SHORT_SESSION_TIMEOUT}",
        get_shared_broker().await.url()
    ))
    .await;
}
