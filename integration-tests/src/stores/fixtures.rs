//! The helpers that the store contracts share.

use std::time::Duration;

use surebus::store::{
    Bytes, DueRow, InboxKey, InboxResponse, InboxStore, Lease, LeaseOutcome, NewRow, OutboxRecord,
    OutboxStore, ReadLimit, RowId,
};
use tokio::time::sleep;

pub(super) const BUS: &str = "shop";
pub(super) const NO_LIMIT: ReadLimit = ReadLimit { rows: 10_000, bytes: 1 << 30 };
pub(super) const LONG_DURATION: Duration = Duration::from_secs(3600);
pub(super) const SHORT_DURATION: Duration = Duration::from_millis(1);

pub(super) fn build_key(id: &str) -> InboxKey {
    InboxKey { endpoint: "main".into(), handler: "work".into(), message_id: id.into() }
}

pub(super) fn build_lease(id: &str, owner: i64) -> Lease {
    Lease { key: build_key(id), owner }
}

pub(super) async fn acquire_lease(
    store: &impl InboxStore,
    id: &str,
    owner: i64,
    duration: Duration,
) -> LeaseOutcome {
    store.acquire_leases(&[build_lease(id, owner)], duration).await.unwrap()[0]
}

pub(super) fn build_response(id: &str, bytes: impl Into<Bytes>) -> InboxResponse {
    InboxResponse { key: build_key(id), bytes: bytes.into() }
}

pub(super) async fn fetch_response(store: &impl InboxStore, id: &str) -> Option<Bytes> {
    store.fetch_response(&[build_key(id)]).await.unwrap()
}

pub(super) async fn sleep_past_short_duration() {
    sleep(20 * SHORT_DURATION).await;
}

/// Builds a row whose key is `id` without its digits. If `id` has only digits, the row has no key.
pub(super) fn build_row(id: &str) -> NewRow {
    let record = OutboxRecord {
        message_id: id.into(),
        destination: "topic:orders".into(),
        key: Some(id.replace(char::is_numeric, "")).filter(|key| !key.is_empty()),
        envelope: "{}".into(),
        body: "12345678".into(),
    };
    NewRow { record, delay: Duration::ZERO, ticket: None }
}

/// Fetches rows as a relay does, until the store reports that no more are due.
pub(super) async fn fetch_ready_rows(store: &impl OutboxStore) -> Vec<DueRow> {
    let mut rows = Vec::new();
    for _ in 0..100 {
        if store.fetch_next_due_delay(BUS, &row_ids(&rows)).await.unwrap() != Some(Duration::ZERO) {
            return rows;
        }
        rows.extend(store.fetch_due_rows(BUS, &row_ids(&rows), NO_LIMIT).await.unwrap());
    }
    panic!("`fetch_next_due_delay` still reports due rows after 100 calls of `fetch_due_rows`");
}

pub(super) fn row_ids(rows: &[DueRow]) -> Vec<RowId> {
    rows.iter().map(|row| row.id).collect()
}

pub(super) fn message_ids(rows: &[DueRow]) -> Vec<&str> {
    rows.iter().map(|row| &*row.record.message_id).collect()
}
