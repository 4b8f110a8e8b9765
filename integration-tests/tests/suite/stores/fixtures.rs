//! The message and the bus helpers that the store tests share.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use surebus::prelude::*;
use surebus_integration_tests::{wait_for_value, with_timeout};
use surebus_store_sql::{Dialect, SqlStore};
use tokio::time::sleep;

use super::databases::query_number;

#[derive(Clone, Serialize, Deserialize, Message)]
#[message(name = "job")]
pub struct Job {
    pub n: i64,
}

pub const CREATE_EFFECTS: &str = "CREATE TABLE effects (n BIGINT)";

pub async fn insert_effect(connection: &mut PgConnection, n: i64) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO effects VALUES ($1)").bind(n).execute(connection).await.map(drop)
}

/// Opens `count` connections, and leaves them idle in `pool`.
pub async fn fill_pool(pool: &PgPool, count: usize) {
    drop(futures_util::future::try_join_all((0..count).map(|_| pool.acquire())).await.unwrap());
    wait_for_value("idle connections", true, async || pool.num_idle() >= count).await;
}

/// Starts a bus with the endpoint `main`, whose inbox and outbox are in `store`.
pub async fn start_bus<DB: Dialect>(store: &SqlStore<DB>, handler: Handler<()>) -> Bus {
    let builder = Bus::builder().inbox(Inbox::new(store.clone()));
    let builder = builder.outbox(Outbox::new("shop", store.clone()));
    builder.endpoint(Endpoint::new("main").handler(handler)).connect("memory://").await.unwrap()
}

async fn assert_none_parked(bus: &Bus, description: &str) {
    let parked = bus.errors("main").browse(&Filter::all()).await.unwrap();
    assert!(parked.is_empty(), "{description}: parked with {:?}", parked[0].error());
}

/// Waits until `condition` holds, and fails as soon as `main` has a parked message.
pub async fn wait_without_parking(bus: &Bus, description: &str, condition: impl AsyncFn() -> bool) {
    wait_for_value(description, true, async || {
        let is_met = condition().await;
        assert_none_parked(bus, description).await;
        is_met
    })
    .await;
}

/// Waits until the health of `main` contains `cause`. It polls at a fixed interval, since a pause
/// may last only a second.
pub async fn wait_for_health_cause(bus: &Bus, cause: &str) {
    let description = format!("{cause:?} in health");
    with_timeout(&description, async {
        while !format!("{:?}", bus.health().endpoints[0]).contains(cause) {
            assert_none_parked(bus, &description).await;
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

/// Waits until the table `effects` has exactly the rows `0..count`.
pub async fn wait_for_effects(bus: &Bus, url: &str, count: i64) {
    let distinct = "SELECT count(DISTINCT n) FROM effects";
    wait_without_parking(bus, "the effects", async || query_number(url, distinct).await == count)
        .await;
    assert_eq!(query_number(url, "SELECT count(*) FROM effects").await, count);
}
