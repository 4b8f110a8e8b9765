//! Which rows a failed row delays, and which it does not.

use std::time::Duration;

use surebus::{
    MemoryStore, OutboxOptions,
    prelude::*,
    store::{DueRow, ReadLimit, RowFailure},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use tokio::time::sleep;

use super::fixtures::{
    MINUTE, TestStore, commit_jobs, create_outbox, keyed_options, on_sql_stores, start_bus,
    wait_for_dead_rows, wait_for_outbox_problem,
};

on_sql_stores!(
    a_dead_row_shows_in_health_and_blocks_no_scheduled_row,
    a_dead_scheduled_row_blocks_no_row_of_its_key,
    rows_that_keep_failing_leave_capacity_in_a_batch_for_the_others,
);

async fn a_dead_row_shows_in_health_and_blocks_no_scheduled_row(store: &impl TestStore) {
    let outbox = create_outbox(store, 1);
    let (bus, received) = start_bus(&outbox).await;
    commit_jobs(&bus, store, "missing", &[100], keyed_options()).await;
    wait_for_dead_rows(&outbox, 1).await;
    commit_jobs(&bus, store, "main", &[101], keyed_options()).await;
    commit_jobs(&bus, store, "main", &[102], keyed_options().delay(Duration::from_millis(20)))
        .await;
    let count_processed = async || outbox.status().await.map(|rows| rows.sent + rows.blocked);
    wait_for_value("the rows sent or blocked", 2, async || count_processed().await.unwrap()).await;
    assert_eq!(received.sorted_jobs(), [102]);
    assert_contains_all(
        wait_for_outbox_problem(&bus).await,
        &["1 dead row", "endpoint:missing", "`missing`"],
    );

    outbox.purge(&[outbox.dead().await.unwrap()[0].number]).await.unwrap();
    received.wait_for_jobs(&[101, 102]).await;
    wait_for_value("`outbox_problem`", None, async || bus.health().outbox_problem).await;
}

async fn a_dead_scheduled_row_blocks_no_row_of_its_key(store: &impl TestStore) {
    let outbox = create_outbox(store, 1);
    let (bus, received) = start_bus(&outbox).await;
    commit_jobs(&bus, store, "missing", &[100], keyed_options().delay(Duration::from_millis(20)))
        .await;
    wait_for_dead_rows(&outbox, 1).await;
    commit_jobs(&bus, store, "main", &[101], keyed_options()).await;
    let count_processed = async || outbox.status().await.map(|rows| rows.sent + rows.blocked);
    wait_for_value("the rows sent or blocked", 1, async || count_processed().await.unwrap()).await;
    assert_eq!(received.sorted_jobs(), [101]);
}

#[tokio::test(start_paused = true)]
async fn scheduled_rows_have_no_order_in_the_memory_store() {
    a_dead_row_shows_in_health_and_blocks_no_scheduled_row(&MemoryStore::new()).await;
    a_dead_scheduled_row_blocks_no_row_of_its_key(&MemoryStore::new()).await;
}

#[tokio::test(start_paused = true)]
async fn a_scheduled_row_does_not_wait_for_a_row_of_its_key_that_is_in_flight() {
    let store = MemoryStore::new();
    let (bus, received) = start_bus(&create_outbox(&store, 1)).await;
    commit_jobs(&bus, &store, "main", &[0], keyed_options()).await;
    commit_jobs(&bus, &store, "main", &[100], keyed_options().delay(Duration::from_secs(1))).await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(received.sorted_jobs(), [0, 100]);
}

async fn rows_that_keep_failing_leave_capacity_in_a_batch_for_the_others(store: &impl TestStore) {
    let options = OutboxOptions { relay: false, ..Default::default() };
    let (bus, _) = start_bus(&create_outbox(store, 1).options(options)).await;
    commit_jobs(&bus, store, "main", &Vec::from_iter(0..8), SendOptions::new()).await;
    let read_batch =
        async || store.fetch_due_rows("shop", &[], ReadLimit { rows: 4, bytes: 1 << 20 }).await;
    let to_failure = |row: DueRow| RowFailure {
        id: row.id,
        attempts: 0,
        error: "".into(),
        pending_handlers: None,
        retry_in: Some(Duration::ZERO),
    };
    let failures = Vec::from_iter(read_batch().await.unwrap().into_iter().map(to_failure));
    store.acquire_relay_lease("shop", 1, MINUTE).await.unwrap();
    store.record_results("shop", 1, &[], &failures).await.unwrap();
    let rows = read_batch().await.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.id.sequence)), [1, 2, 5, 6]);
}
