//! The outbox after a database failover, which can lose rows and reuse their numbers.

use surebus::prelude::*;
use surebus_integration_tests::wait_for_value;

use super::fixtures::{
    HOUR, SqlTestStore, commit_jobs, create_outbox, keyed_options, on_sql_stores, start_bus,
    wait_for_dead_rows,
};

on_sql_stores!(
    the_relay_sends_new_rows_that_reuse_the_numbers_of_rows_in_flight,
    an_operator_cannot_retry_or_purge_a_row_that_reuses_a_number,
    queued_rows_that_a_failover_lost_are_not_sent,
);

async fn the_relay_sends_new_rows_that_reuse_the_numbers_of_rows_in_flight<T: SqlTestStore>(
    store: &T,
) {
    let outbox = create_outbox(store, 1);
    let (bus, received) = start_bus(&outbox).await;
    commit_jobs(&bus, store, "main", &[0, 1, 2], SendOptions::new()).await;
    received.wait_for_jobs(&[0, 1, 2]).await;
    store.execute(T::SIMULATE_FAILOVER).await;
    commit_jobs(&bus, store, "main", &[100, 101], SendOptions::new()).await;
    commit_jobs(&bus, store, "main", &[102], SendOptions::new().delay(HOUR)).await;
    received.handler_semaphore.close();

    wait_for_value("the rows sent", true, async || outbox.status().await.unwrap().sent >= 2).await;
    bus.shutdown().await.unwrap();
    assert_eq!(received.sorted_jobs(), [0, 1, 2, 100, 101]);
    let status = outbox.status().await.unwrap();
    assert_eq!((status.sent, status.scheduled), (2, 1));
}

async fn an_operator_cannot_retry_or_purge_a_row_that_reuses_a_number<T: SqlTestStore>(store: &T) {
    let outbox = create_outbox(store, 1);
    let (bus, _) = start_bus(&outbox).await;
    commit_jobs(&bus, store, "missing", &[0], SendOptions::new()).await;
    wait_for_dead_rows(&outbox, 1).await;
    let lost = outbox.dead().await.unwrap().remove(0);
    store.execute(T::SIMULATE_FAILOVER).await;
    commit_jobs(&bus, store, "missing", &[1], SendOptions::new()).await;
    wait_for_dead_rows(&outbox, 1).await;

    assert_eq!(outbox.purge(&[lost.number]).await.unwrap(), 0);
    assert_eq!(outbox.retry(&[lost.number]).await.unwrap(), 0);
    let current = outbox.dead().await.unwrap().remove(0);
    assert_eq!(outbox.purge(&[current.number]).await.unwrap(), 1);
}

async fn queued_rows_that_a_failover_lost_are_not_sent<T: SqlTestStore>(store: &T) {
    let outbox = create_outbox(store, 1);
    let (bus, received) = start_bus(&outbox).await;
    commit_jobs(&bus, store, "main", &Vec::from_iter(0..40), keyed_options()).await;
    received.wait_for_jobs(&[0]).await;
    store.execute("ALTER TABLE surebus_outbox RENAME TO unavailable").await;
    let relay_has_failed = async || {
        bus.health().outbox_problem.is_some_and(|problem| !problem.starts_with("cannot check"))
    };
    wait_for_value("the relay's store error", true, relay_has_failed).await;
    store.execute("DELETE FROM unavailable WHERE number > 2").await;
    store.execute("ALTER TABLE unavailable RENAME TO surebus_outbox").await;
    received.handler_semaphore.close();
    commit_jobs(&bus, store, "main", &[100], keyed_options()).await;

    wait_for_value("the rows sent", 3, async || outbox.status().await.unwrap().sent).await;
    assert_eq!(*received.jobs.lock(), [0, 1, 100]);
}
