//! An outbox is registered to one broker, and refuses a bus on any other.

use surebus::{Memory, MemoryStore, SendErrorKind, prelude::*, store::OutboxStore};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use tokio::time::sleep;

use super::{
    fixtures::{
        MINUTE, SqlTestStore, commit_jobs, create_outbox, start_bus, wait_for_outbox_problem,
    },
    restricted_broker::RestrictedBroker,
};
use crate::{
    servers::{self, Proxy},
    stores::{
        databases::{create_postgres_store, create_sqlite_store},
        fixtures::Job,
    },
};

async fn connect_bus(outbox: &Outbox, url: &str) -> Result<Bus, surebus::Error> {
    Bus::builder().outbox(outbox.clone()).connect(url).await
}

#[tokio::test(start_paused = true)]
async fn any_readable_marker_proves_the_broker_and_a_refusal_names_the_denied_access() {
    let (outbox, memory) = (create_outbox(&MemoryStore::new(), 1), Memory::new());
    let start_at = async |address, denied_check_count: usize| {
        let (memory, denied_check_count) = (memory.clone(), denied_check_count.into());
        let broker = RestrictedBroker { memory, address, denied_check_count, ..Default::default() };
        Bus::builder().outbox(outbox.clone()).start(broker).await
    };
    let _buses = [start_at("a", 0).await.unwrap(), start_at("b", 0).await.unwrap()];
    let _bus = start_at("c", 1).await.unwrap();
    assert_contains_all(
        start_at("d", 3).await.unwrap_err(),
        &["reset-broker", "may not use the topic"],
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_migration_grants_the_broker_table_to_the_roles_that_use_the_outbox() {
    let (store, _schema) = create_postgres_store().await;
    // Two predefined roles, whose privileges here end with the schema.
    let revert_and_grant = "DROP TABLE surebus_broker; \
        DELETE FROM surebus_migrations WHERE version >= 3; \
        GRANT INSERT ON surebus_outbox TO pg_checkpoint; GRANT SELECT ON surebus_outbox TO pg_monitor";
    store.execute(revert_and_grant).await;
    store.migrate().await.unwrap();
    let select = "SELECT has_table_privilege('pg_checkpoint', 'surebus_broker', 'UPDATE'), \
        has_table_privilege('pg_monitor', 'surebus_broker', 'SELECT'), \
        has_table_privilege('pg_monitor', 'surebus_broker', 'UPDATE')";
    let privileges: (bool, bool, bool) =
        sqlx::query_as(select).fetch_one(store.pool()).await.unwrap();
    assert_eq!(privileges, (true, true, false));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ"]
async fn an_outbox_refuses_another_transport_and_accepts_its_broker_at_another_address() {
    let (store, _directory) = create_sqlite_store().await;
    let (outbox, url) = (create_outbox(&store, 1), servers::rabbitmq::get_shared_url().await);
    let _first = connect_bus(&outbox, &url).await.unwrap();
    let error = connect_bus(&outbox, "memory://").await.unwrap_err();
    assert_contains_all(error, &["\"shop\"", "rabbitmq", "memory", "reset-broker"]);
    let proxy = Proxy::start(&url);
    connect_bus(&outbox, &proxy.url()).await.unwrap().shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outbox_refuses_a_second_broker_of_the_same_transport() {
    let (production, staging) =
        (servers::asb::DedicatedServer::start(), servers::asb::DedicatedServer::start());
    let outbox = create_outbox(&MemoryStore::new(), 1);
    connect_bus(&outbox, &production.url()).await.unwrap().shutdown().await.unwrap();
    assert_contains_all(connect_bus(&outbox, &staging.url()).await.unwrap_err(), &["reset-broker"]);
    let (_proxy, proxied_url) = production.start_proxy();
    for url in [production.url(), proxied_url] {
        connect_bus(&outbox, &url).await.unwrap().shutdown().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn an_outbox_recognizes_a_kafka_cluster_by_its_id() {
    let (outbox, url) =
        (create_outbox(&MemoryStore::new(), 1), servers::kafka::get_shared_url().await);
    connect_bus(&outbox, &url).await.unwrap().shutdown().await.unwrap();
    let registered = outbox.describe_broker().await.unwrap().unwrap();
    assert_contains_all(&registered, &["kafka [\""]);
    let proxy = Proxy::start(&url);
    connect_bus(&outbox, &proxy.url()).await.unwrap().shutdown().await.unwrap();
    assert_eq!(outbox.describe_broker().await.unwrap(), Some(registered));
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_reset_the_outbox_moves_to_the_next_broker_and_the_old_relay_stops() {
    let (store, broker) = (MemoryStore::new(), servers::asb::DedicatedServer::start());
    let outbox = create_outbox(&store, 1);
    let old_bus = connect_bus(&outbox, &broker.url()).await.unwrap();
    outbox.reset_broker().await.unwrap();
    let (_new_bus, received) = start_bus(&outbox).await;
    assert_contains_all(wait_for_outbox_problem(&old_bus).await, &["has moved to memory"]);
    for job in 100..110 {
        commit_jobs(&old_bus, &store, "main", &[job], SendOptions::new()).await;
    }
    received.wait_for_jobs(&Vec::from_iter(100..110)).await;
    assert_contains_all(connect_bus(&outbox, &broker.url()).await.unwrap_err(), &["reset-broker"]);
}

#[tokio::test(start_paused = true)]
async fn a_bus_that_started_offline_relays_nothing_and_stops_if_its_broker_is_refused() {
    let store = MemoryStore::new();
    let outbox = create_outbox(&store, 1);
    let registration = r#"{"transport":"kafka","identifiers":["production"]}"#;
    store.swap_broker("shop", None, registration).await.unwrap();
    store.set_down(true);
    let builder = Bus::builder().start_offline().outbox(outbox.clone());
    let bus = builder.connect("memory://").await.unwrap();
    sleep(MINUTE).await;
    store.set_down(false);
    // The clock is paused, so this row is written before the bus checks its broker again.
    let mut transaction = store.begin();
    bus.within(&store, &mut transaction).publish(&Job { n: 0 }).await.unwrap();
    transaction.commit();

    wait_for_value("liveness", false, async || bus.health().is_live()).await;
    assert_contains_all(
        bus.health().outbox_problem.unwrap(),
        &["kafka [\"production\"]", "memory"],
    );
    assert_eq!(outbox.status().await.unwrap().waiting, 1);
    let error = bus.within(&store, &mut store.begin()).publish(&Job { n: 1 }).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Refused);
}
