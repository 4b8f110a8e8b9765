//! The contract tests of [`OutboxStore`].

use std::time::Duration;

use surebus::store::{
    DueRow, FailedRows, NewRow, OutboxBacklog, OutboxRecord, OutboxStatus, OutboxStore, ReadLimit,
    RowFailure, RowId,
};
use tokio::{sync::Notify, time::Instant};

use super::fixtures::{
    BUS, LONG_DURATION, NO_LIMIT, SHORT_DURATION, build_row, fetch_ready_rows, message_ids,
    row_ids, sleep_past_short_duration,
};
use crate::{wait_for_value, with_timeout};

const OWNER: i64 = 1;

/// Inserts a row for each of `ids`, acquires the relay lease, and returns the ids of the ready rows.
async fn insert_rows(store: &impl OutboxStore, ids: &[&str]) -> Vec<RowId> {
    for id in ids {
        store.insert_row(BUS, build_row(id)).await.unwrap();
    }
    assert!(store.acquire_relay_lease(BUS, OWNER, LONG_DURATION).await.unwrap());
    row_ids(&fetch_ready_rows(store).await)
}

fn build_failure(id: RowId, retry_in: Option<Duration>) -> RowFailure {
    RowFailure {
        id,
        attempts: 3,
        error: "it's \"off\"".into(),
        pending_handlers: Some("audit".into()),
        retry_in,
    }
}

async fn record_failure(store: &impl OutboxStore, id: RowId, retry_in: Option<Duration>) {
    store.record_results(BUS, OWNER, &[], &[build_failure(id, retry_in)]).await.unwrap();
}

async fn mark_sent(store: &impl OutboxStore, ids: &[RowId]) {
    store.record_results(BUS, OWNER, ids, &[]).await.unwrap();
}

pub async fn rows_are_returned_unchanged_in_order_and_within_the_limit(store: &impl OutboxStore) {
    assert_eq!(store.fetch_next_due_delay(BUS, &[]).await.unwrap(), None);
    assert_eq!(store.fetch_oldest_age(BUS).await.unwrap(), None);
    let inserted = insert_rows(store, &["1", "2", "3", "4"]).await;
    let fetch_due_ids = async |excluded_ids: &[RowId], rows, bytes| {
        row_ids(&store.fetch_due_rows(BUS, excluded_ids, ReadLimit { rows, bytes }).await.unwrap())
    };
    assert_eq!(fetch_due_ids(&[], 3, 1000).await, inserted[..3]);
    assert_eq!(fetch_due_ids(&[], 9, 15).await, inserted[..2]);
    assert_eq!(
        fetch_due_ids(&[], 9, 1).await,
        inserted[..1],
        "a single row over the limit must be returned"
    );
    assert_eq!(
        fetch_due_ids(&[inserted[0], inserted[2]], 2, 1000).await,
        [inserted[1], inserted[3]]
    );
    assert!(store.fetch_oldest_age(BUS).await.unwrap().is_some());
    mark_sent(store, &inserted).await;

    let bodies = [Vec::new(), (0..=255).cycle().take(3 << 20).collect()];
    let records = bodies.map(|body| OutboxRecord {
        message_id: "007 '); -- é".into(),
        key: Some("é".repeat(surebus::store::MAX_KEY_BYTES / 2)),
        envelope: r#"{ "b": "\u0000",  "a": 1.0 }"#.into(),
        body: body.into(),
        ..build_row("").record
    });
    for record in records.clone() {
        store.insert_row(BUS, NewRow { record, ..build_row("") }).await.unwrap();
    }
    let rows = fetch_ready_rows(store).await;
    assert!(rows.iter().all(|row| row.attempts == 0 && row.pending_handlers.is_none()));
    assert_eq!(Vec::from_iter(rows.into_iter().map(|row| row.record)), records);
}

pub async fn the_rows_of_different_buses_are_isolated(store: &impl OutboxStore) {
    let [dead, sent, waiting] = insert_rows(store, &["k1", "2", "3"]).await[..] else { panic!() };
    store
        .insert_row(BUS, NewRow { delay: LONG_DURATION, ticket: Some(7), ..build_row("4") })
        .await
        .unwrap();
    store.record_results(BUS, OWNER, &[sent], &[build_failure(dead, None)]).await.unwrap();
    sleep_past_short_duration().await;

    store.insert_row("other", build_row("k2")).await.unwrap();
    assert!(store.acquire_relay_lease("other", 2, LONG_DURATION).await.unwrap());
    assert_eq!(message_ids(&store.fetch_due_rows("other", &[], NO_LIMIT).await.unwrap()), ["k2"]);
    store.record_results("other", 2, &[waiting], &[build_failure(waiting, None)]).await.unwrap();
    store.cancel_row("other", 7).await.unwrap();
    assert!(store.fetch_dead_rows("other", 0, NO_LIMIT).await.unwrap().is_empty());
    assert_eq!(store.retry_dead_rows("other", &[dead]).await.unwrap(), 0);
    assert_eq!(store.discard_dead_rows("other", &[dead]).await.unwrap(), 0);
    assert_eq!(store.purge_sent("other", SHORT_DURATION, 9).await.unwrap(), 0);
    let status = OutboxStatus { waiting: 1, scheduled: 1, blocked: 0, dead: 1, sent: 1 };
    assert_eq!(store.fetch_status(BUS).await.unwrap(), status);
    assert_eq!(store.list_buses().await.unwrap(), ["other", BUS]);
}

pub async fn one_owner_holds_the_relay_lease_until_it_is_released_or_expires(
    store: &impl OutboxStore,
) {
    let acquire =
        async |owner, duration| store.acquire_relay_lease(BUS, owner, duration).await.unwrap();
    let is_acquired =
        futures_util::future::join_all((0..8).map(|owner| acquire(owner, LONG_DURATION))).await;
    assert_eq!(is_acquired.iter().filter(|is_acquired| **is_acquired).count(), 1);
    let holder = is_acquired.iter().position(|is_acquired| *is_acquired).unwrap() as i64;
    store.release_relay_lease(BUS, 9).await.unwrap();
    assert!(!acquire(9, LONG_DURATION).await && acquire(holder, LONG_DURATION).await);
    store.release_relay_lease(BUS, holder).await.unwrap();
    assert!(acquire(9, SHORT_DURATION).await);
    sleep_past_short_duration().await;
    assert!(acquire(holder, LONG_DURATION).await && !acquire(9, LONG_DURATION).await);
}

pub async fn a_replaced_owner_can_mark_rows_sent_but_not_failed(store: &impl OutboxStore) {
    let inserted = insert_rows(store, &["1", "2", "k3", "k4"]).await;
    record_failure(store, inserted[2], None).await;
    assert_eq!(message_ids(&fetch_ready_rows(store).await), ["1", "2"]);
    store
        .record_results(
            BUS,
            OWNER + 1,
            &[inserted[0], inserted[2]],
            &[build_failure(inserted[1], None)],
        )
        .await
        .unwrap();
    record_failure(store, inserted[0], Some(Duration::ZERO)).await;
    let mut rows = fetch_ready_rows(store).await;
    rows.sort_by_key(|row| row.id);
    assert_eq!(message_ids(&rows), ["2", "k4"]);
}

pub async fn a_failed_row_blocks_only_its_key_until_it_is_sent(store: &impl OutboxStore) {
    let inserted = insert_rows(store, &["a1", "2", "a3", "b4", "5"]).await;
    record_failure(store, inserted[0], Some(LONG_DURATION)).await;
    record_failure(store, inserted[1], Some(LONG_DURATION)).await;
    store.insert_row(BUS, build_row("a6")).await.unwrap();
    assert_eq!(message_ids(&fetch_ready_rows(store).await), ["b4", "5"]);
    let wait = store.fetch_next_due_delay(BUS, &inserted[3..]).await.unwrap().unwrap();
    assert!(wait > LONG_DURATION / 2 && wait <= LONG_DURATION, "{wait:?}");
    mark_sent(store, &inserted[3..]).await;

    record_failure(store, inserted[0], Some(SHORT_DURATION)).await;
    sleep_past_short_duration().await;
    let rows = fetch_ready_rows(store).await;
    assert_eq!(message_ids(&rows), ["a1"]);
    assert_eq!((rows[0].attempts, rows[0].pending_handlers.as_deref()), (3, Some("audit")));
    store.insert_row(BUS, build_row("a7")).await.unwrap();
    mark_sent(store, &inserted[..1]).await;
    assert_eq!(relay_rows(store, |_| false).await, ["a3", "a6", "a7"]);
}

pub async fn many_blocked_rows_are_sent_in_order_despite_further_failures(
    store: &impl OutboxStore,
) {
    let inserted: Vec<_> = (0..1100).map(|n| format!("k{n}")).collect();
    let ids = insert_rows(store, &Vec::from_iter(inserted.iter().map(String::as_str))).await;
    record_failure(store, ids[0], Some(SHORT_DURATION)).await;
    sleep_past_short_duration().await;
    let fails_once = |row: &DueRow| row.attempts == 0 && row.record.message_id.ends_with("7");
    assert_eq!(relay_rows(store, |row| fails_once(row) && row.id < ids[30]).await, inserted);
    assert_eq!(
        store.fetch_status(BUS).await.unwrap(),
        OutboxStatus { sent: 1100, ..Default::default() }
    );
}

/// Relays the rows of one key, and returns their message ids in the order of sending.
async fn relay_rows(
    store: &impl OutboxStore,
    should_fail: impl Fn(&DueRow) -> bool,
) -> Vec<String> {
    let mut sent = Vec::new();
    loop {
        let rows = fetch_ready_rows(store).await;
        if rows.is_empty() {
            return sent;
        }
        let (succeeded, rest) =
            rows.split_at(rows.iter().position(&should_fail).unwrap_or(rows.len()));
        let failed = rest.first().map(|row| build_failure(row.id, Some(Duration::ZERO)));
        store.record_results(BUS, OWNER, &row_ids(succeeded), failed.as_slice()).await.unwrap();
        sent.extend(message_ids(succeeded).into_iter().map(String::from));
    }
}

pub async fn a_dead_row_stays_until_it_is_retried_or_discarded(store: &impl OutboxStore) {
    let inserted = insert_rows(store, &["a1", "b2", "a3", "b4"]).await;
    record_failure(store, inserted[0], None).await;
    record_failure(store, inserted[1], None).await;
    assert!(fetch_ready_rows(store).await.is_empty());
    sleep_past_short_duration().await;
    assert_eq!(store.purge_sent(BUS, SHORT_DURATION, 9).await.unwrap(), 0);
    let status = OutboxStatus { blocked: 2, dead: 2, ..Default::default() };
    assert_eq!(store.fetch_status(BUS).await.unwrap(), status);
    assert!(store.fetch_oldest_age(BUS).await.unwrap().unwrap() > SHORT_DURATION);
    let [first] =
        &store.fetch_dead_rows(BUS, 0, ReadLimit { rows: 1, ..NO_LIMIT }).await.unwrap()[..]
    else {
        panic!()
    };
    assert_eq!(
        (first.number, first.attempts, &first.record),
        (inserted[0], 3, &build_row("a1").record)
    );
    assert!(first.error == build_failure(inserted[0], None).error && first.age > SHORT_DURATION);
    assert_eq!(
        store.fetch_dead_rows(BUS, inserted[0].sequence, NO_LIMIT).await.unwrap()[0].number,
        inserted[1]
    );

    assert_eq!(
        store
            .retry_dead_rows(
                BUS,
                &[inserted[0], inserted[2], RowId { sequence: 0, fingerprint: 0 }]
            )
            .await
            .unwrap(),
        1
    );
    let rows = fetch_ready_rows(store).await;
    assert_eq!((message_ids(&rows), rows[0].attempts), (vec!["a1"], 0));
    assert_eq!(rows[0].pending_handlers.as_deref(), Some("audit"));
    assert_eq!(store.discard_dead_rows(BUS, &inserted).await.unwrap(), 1);
    assert_eq!(message_ids(&fetch_ready_rows(store).await), ["a1", "b4"]);
}

pub async fn a_scheduled_row_is_not_early_blocks_nothing_and_can_be_cancelled(
    store: &impl OutboxStore,
) {
    let (delay, started_at) = (Duration::from_millis(300), Instant::now());
    for (id, delay, ticket) in
        [("k1", LONG_DURATION, 1), ("k2", LONG_DURATION, 2), ("k3", delay, 3)]
    {
        store
            .insert_row(BUS, NewRow { delay, ticket: Some(ticket), ..build_row(id) })
            .await
            .unwrap();
    }
    store.insert_row(BUS, build_row("k4")).await.unwrap();
    wait_for_value("the rows that are due", 2, async || fetch_ready_rows(store).await.len()).await;
    assert!(started_at.elapsed() >= delay);
    mark_sent(store, &row_ids(&fetch_ready_rows(store).await)).await;
    assert_eq!(store.fetch_oldest_age(BUS).await.unwrap(), None);
    for ticket in [1, 1, 3, 9] {
        store.cancel_row(BUS, ticket).await.unwrap();
    }
    let status = OutboxStatus { scheduled: 1, sent: 2, ..Default::default() };
    assert_eq!(store.fetch_status(BUS).await.unwrap(), status);
}

pub async fn a_purge_deletes_only_old_sent_rows_up_to_its_limit(store: &impl OutboxStore) {
    let inserted = insert_rows(store, &["1", "2", "3", "4", "5"]).await;
    store
        .record_results(
            BUS,
            OWNER,
            &inserted[2..],
            &[build_failure(inserted[0], Some(SHORT_DURATION))],
        )
        .await
        .unwrap();
    sleep_past_short_duration().await;
    assert_eq!(store.purge_sent(BUS, LONG_DURATION, 9).await.unwrap(), 0);
    for expected_count in [2, 1, 0] {
        assert_eq!(store.purge_sent(BUS, SHORT_DURATION, 2).await.unwrap(), expected_count);
    }
    store.insert_row(BUS, build_row("6")).await.unwrap();
    let rows = fetch_ready_rows(store).await;
    assert_eq!(message_ids(&rows), ["1", "2", "6"]);
    assert!(rows[2].id > inserted[4], "a sequence number was reused");
}

pub async fn an_insert_wakes_a_watcher(store: &impl OutboxStore) {
    let wake = Notify::new();
    let inserts = async {
        with_timeout("the watcher to listen", wake.notified()).await;
        for id in ["1", "2"] {
            store.insert_row(BUS, build_row(id)).await.unwrap();
            with_timeout("a wake-up", wake.notified()).await;
        }
    };
    tokio::select! {
        error = store.watch_commits(BUS, &wake) => panic!("{error}"),
        () = inserts => {}
    }
}

pub async fn an_id_with_another_fingerprint_matches_no_row(store: &impl OutboxStore) {
    let inserted = insert_rows(store, &["1", "2", "3"]).await;
    record_failure(store, inserted[2], None).await;
    let stale =
        Vec::from_iter(inserted.iter().map(|id| RowId { fingerprint: !id.fingerprint, ..*id }));
    store.record_results(BUS, OWNER, &stale[..1], &[build_failure(stale[1], None)]).await.unwrap();
    assert_eq!(store.retry_dead_rows(BUS, &stale).await.unwrap(), 0);
    assert_eq!(store.discard_dead_rows(BUS, &stale).await.unwrap(), 0);
    assert_eq!(store.fetch_next_due_delay(BUS, &stale).await.unwrap(), Some(Duration::ZERO));
    assert_eq!(row_ids(&store.fetch_due_rows(BUS, &stale, NO_LIMIT).await.unwrap()), inserted[..2]);
    assert_eq!(store.fetch_dead_rows(BUS, 0, NO_LIMIT).await.unwrap()[0].number, inserted[2]);
    assert_eq!(stale[0].to_string().parse::<RowId>().unwrap(), stale[0]);
}

pub async fn a_scheduled_row_neither_blocks_nor_is_blocked(store: &impl OutboxStore) {
    record_failure(store, insert_rows(store, &["a1"]).await[0], None).await;
    for id in ["a2", "b3"] {
        store
            .insert_row(BUS, NewRow { delay: LONG_DURATION, ticket: Some(7), ..build_row(id) })
            .await
            .unwrap();
    }
    let scheduled = store.fetch_scheduled_rows(BUS).await.unwrap();
    let [first, _] = &scheduled[..] else { panic!("{scheduled:?}") };
    assert_eq!((&first.record, first.ticket), (&build_row("a2").record, Some(7)));
    assert!(first.delay > LONG_DURATION / 2);
    store.cancel_row(BUS, 7).await.unwrap();

    for id in ["a4", "b5"] {
        store.insert_row(BUS, NewRow { delay: SHORT_DURATION, ..build_row(id) }).await.unwrap();
    }
    wait_for_value("the rows that are due", 2, async || fetch_ready_rows(store).await.len()).await;
    for retry_in in [Some(Duration::ZERO), None] {
        let rows = fetch_ready_rows(store).await;
        assert!(rows.len() == 2 && rows.iter().all(|row| !row.is_ordered), "{rows:?}");
        for id in row_ids(&rows) {
            record_failure(store, id, retry_in).await;
        }
    }
    for id in ["a6", "b7"] {
        store.insert_row(BUS, build_row(id)).await.unwrap();
    }
    let rows = fetch_ready_rows(store).await;
    assert_eq!((message_ids(&rows), rows[0].is_ordered), (vec!["b7"], true));
}

pub async fn the_backlog_shows_dead_failed_and_waiting_rows(store: &impl OutboxStore) {
    store.insert_row(BUS, NewRow { delay: LONG_DURATION, ..build_row("0") }).await.unwrap();
    assert_eq!(store.inspect_backlog(BUS).await.unwrap(), OutboxBacklog::default());
    let inserted = insert_rows(store, &["a1", "b2", "3", "4"]).await;
    for (id, retry_in) in inserted.iter().zip([None, None, Some(LONG_DURATION)]) {
        record_failure(store, *id, retry_in).await;
    }
    sleep_past_short_duration().await;
    let expected = |count, blocked_key: Option<&str>| FailedRows {
        count,
        destination: "topic:orders".into(),
        blocked_key: blocked_key.map(String::from),
        error: build_failure(inserted[0], None).error,
    };
    let backlog = store.inspect_backlog(BUS).await.unwrap();
    assert_eq!(
        (backlog.dead, backlog.failed),
        (Some(expected(2, Some("a"))), Some(expected(1, None)))
    );
    assert!(backlog.is_leased && backlog.max_wait.unwrap().0 > SHORT_DURATION);

    store.retry_dead_rows(BUS, &inserted).await.unwrap();
    store.release_relay_lease(BUS, OWNER).await.unwrap();
    let backlog = store.inspect_backlog(BUS).await.unwrap();
    assert_eq!(
        (backlog.dead, backlog.failed, backlog.is_leased),
        (None, Some(expected(1, None)), false)
    );
    assert_eq!(store.inspect_backlog("other").await.unwrap(), OutboxBacklog::default());
}

pub async fn a_broker_is_swapped_only_from_the_expected_value(store: &impl OutboxStore) {
    let swap = async |expected, broker| store.swap_broker(BUS, expected, broker).await.unwrap();
    assert!(!swap(Some("first"), "second").await);
    let swapped = futures_util::future::join_all((0..8).map(|_| swap(None, "first"))).await;
    assert_eq!(swapped.into_iter().filter(|swapped| *swapped).count(), 1);
    assert!(!swap(Some("other"), "third").await && swap(Some("first"), "second").await);
    store.delete_broker("other").await.unwrap();
    assert_eq!(store.fetch_broker("other").await.unwrap(), None);
    assert_eq!(store.fetch_broker(BUS).await.unwrap().as_deref(), Some("second"));
    assert_eq!(store.list_buses().await.unwrap(), [BUS]);
    store.delete_broker(BUS).await.unwrap();
    assert_eq!(store.fetch_broker(BUS).await.unwrap(), None);
}
