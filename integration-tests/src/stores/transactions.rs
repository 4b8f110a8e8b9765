//! The contract tests of [`TransactionalStore`].

use futures_util::future::join_all;
use surebus::store::{BeginOutcome, LeaseOutcome, OutboxStore, TransactionalStore};

use super::fixtures::{
    BUS, LONG_DURATION, SHORT_DURATION, acquire_lease, build_key, build_response, build_row,
    fetch_ready_rows, fetch_response, message_ids, row_ids, sleep_past_short_duration,
};

/// A store that implements all the traits that these cases use.
pub trait FullStore: TransactionalStore + OutboxStore {}

impl<T: TransactionalStore + OutboxStore> FullStore for T {}

async fn begin_transaction<T: FullStore>(store: &T, ids: &[&str]) -> BeginOutcome<T::Transaction> {
    store
        .begin_transaction(
            &Vec::from_iter(ids.iter().map(|id| build_key(id))),
            LONG_DURATION,
            LONG_DURATION,
        )
        .await
        .unwrap()
}

async fn open_transaction<T: FullStore>(store: &T, ids: &[&str]) -> T::Transaction {
    // The rollback of a dropped transaction is asynchronous, so its key can be busy briefly.
    for _ in 0..1000 {
        match begin_transaction(store, ids).await {
            BeginOutcome::Open(transaction) => return transaction,
            BeginOutcome::Busy(_) => sleep_past_short_duration().await,
            BeginOutcome::Done => break,
        }
    }
    panic!("cannot open a transaction for the message ids {ids:?}");
}

pub async fn the_inbox_record_and_the_outbox_rows_commit_atomically(store: &impl FullStore) {
    let expected_ids: Vec<_> = (0..300).map(|n| format!("k{n}")).collect();
    let rows: Vec<_> = expected_ids.iter().map(|id| build_row(id)).collect();
    for ending in ["rollback", "drop", "commit"] {
        assert!(fetch_ready_rows(store).await.is_empty());
        let mut transaction = open_transaction(store, &["id"]).await;
        store.write_rows(&mut transaction, BUS, &rows).await.unwrap();
        match ending {
            "rollback" => store.rollback_transaction(transaction).await.unwrap(),
            "drop" => drop(transaction),
            _ => store.commit_transaction(transaction).await.unwrap(),
        }
    }
    assert_eq!(message_ids(&fetch_ready_rows(store).await), expected_ids);
    assert!(matches!(begin_transaction(store, &["id"]).await, BeginOutcome::Done));
    assert_eq!(acquire_lease(store, "id", 1, LONG_DURATION).await, LeaseOutcome::Done);
    assert_eq!(store.id(), store.clone().id());
}

pub async fn a_response_and_its_record_commit_atomically(store: &impl FullStore) {
    for ending in ["rollback", "drop", "commit"] {
        assert_eq!(fetch_response(store, "request").await, None);
        let mut transaction = open_transaction(store, &["request"]).await;
        store
            .write_responses(&mut transaction, &[build_response("request", ending)])
            .await
            .unwrap();
        match ending {
            "rollback" => store.rollback_transaction(transaction).await.unwrap(),
            "drop" => drop(transaction),
            _ => store.commit_transaction(transaction).await.unwrap(),
        }
    }
    assert_eq!(fetch_response(store, "request").await, Some("commit".into()));
}

pub async fn work_with_several_keys_is_done_if_any_is(store: &impl FullStore) {
    store.commit_transaction(open_transaction(store, &["a", "b"]).await).await.unwrap();
    assert!(matches!(begin_transaction(store, &["b", "c"]).await, BeginOutcome::Done));
    assert!(matches!(begin_transaction(store, &["a"]).await, BeginOutcome::Done));
    open_transaction(store, &["c"]).await;
}

pub async fn a_lease_blocks_a_transaction_until_it_expires(store: &impl FullStore) {
    acquire_lease(store, "running", 1, LONG_DURATION).await;
    acquire_lease(store, "expired", 1, SHORT_DURATION).await;
    sleep_past_short_duration().await;
    assert!(matches!(begin_transaction(store, &["running"]).await, BeginOutcome::Busy(_)));
    store.commit_transaction(open_transaction(store, &["expired"]).await).await.unwrap();
    assert_eq!(acquire_lease(store, "expired", 1, LONG_DURATION).await, LeaseOutcome::Done);
}

pub async fn one_of_many_concurrent_transactions_on_a_key_commits(store: &impl FullStore) {
    let run_transaction = async |_| {
        // PostgreSQL's advisory locks span schemas, so no other test may use this id.
        if let BeginOutcome::Open(mut transaction) = begin_transaction(store, &["contended"]).await
        {
            sleep_past_short_duration().await;
            store.write_rows(&mut transaction, BUS, &[build_row("1")]).await.unwrap();
            store.commit_transaction(transaction).await.unwrap();
        }
    };
    join_all((0..8).map(run_transaction)).await;
    assert_eq!(fetch_ready_rows(store).await.len(), 1);
}

pub async fn a_row_that_commits_late_is_not_skipped(store: &impl FullStore) {
    let mut slow = open_transaction(store, &["slow"]).await;
    store.write_rows(&mut slow, BUS, &[build_row("1")]).await.unwrap();
    // With one writer at a time, no row can commit before the open transaction.
    if store.max_transactions() > 1 {
        store.insert_row(BUS, build_row("2")).await.unwrap();
        let rows = fetch_ready_rows(store).await;
        assert_eq!(message_ids(&rows), ["2"]);
        store.record_results(BUS, 1, &row_ids(&rows), &[]).await.unwrap();
    }
    store.commit_transaction(slow).await.unwrap();
    assert_eq!(message_ids(&fetch_ready_rows(store).await), ["1"]);
}
