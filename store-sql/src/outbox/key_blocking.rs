//! The state changes of rows, and the blocking of a key after one of its rows has failed.
//!
//! The column `lane` groups the rows of such a key. The failed row is the head of its lane, in the
//! state `retrying` or `dead`. When the relay reads a later row of that key, it sets it to
//! `blocked`, which excludes it from further reads. When the lane has no head row left, the next
//! [`UNBLOCK_BATCH_SIZE`] rows become `retrying`, so no statement has to update all rows of a key.
//!
//! A lane always has a head row, because every change to a lane is made under [`lock_bus`]. A
//! scheduled row is never in a lane.

use std::collections::BTreeSet;

use surebus_core::store::{RowFailure, RowId, StoreError};

use super::row_id::{RowIds, fingerprint_sql};
use crate::{dialect::Dialect, driver::Param, store::SqlStore, transaction::Transaction};

/// The maximum number of rows of one lane that are unblocked at a time.
const UNBLOCK_BATCH_SIZE: u32 = 1000;

const LANE_VALUE: &str = "bus || ':' || key";

/// A condition that a waiting or retrying row is sent in the order of its key. A scheduled row has
/// a `due` above 0 while it is waiting, and no lane afterwards.
pub(super) const IS_ORDERED: &str =
    "(lane IS NOT NULL OR (key IS NOT NULL AND state || '' = 'waiting' AND due <= 0))";

/// A condition that the key of a waiting row has a lane.
pub(super) const IS_KEY_BLOCKED: &str = "(SELECT 1 FROM surebus_outbox AS other \
     WHERE other.lane = surebus_outbox.bus || ':' || surebus_outbox.key LIMIT 1) IS NOT NULL";

// Statements that select by `number` compare `bus || ''` and `state || ''`, so that the planner
// cannot choose the index on those columns.

pub(super) async fn block_rows<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
    ids: &[RowId],
) -> Result<(), StoreError> {
    let mut transaction = store.begin_write().await?;
    lock_bus(&mut transaction, bus).await?;
    let update = format!(
        "UPDATE surebus_outbox SET state = 'blocked', due = 0, lane = {LANE_VALUE} \
         WHERE {} AND state || '' = 'waiting' AND {IS_KEY_BLOCKED}",
        RowIds::included_sql::<DB>()
    );
    transaction.session().execute(update, &RowIds::new(ids).to_params(bus)).await?;
    transaction.commit_internal().await
}

pub(super) async fn record_results<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
    owner: i64,
    sent: &[RowId],
    failures: &[RowFailure],
) -> Result<(), StoreError> {
    let mark_sent = format!(
        "UPDATE surebus_outbox SET state = 'sent', due = {}, lane = NULL \
         WHERE {} AND state <> 'sent'",
        DB::NOW,
        RowIds::included_sql::<DB>()
    );
    let sent_ids = RowIds::new(sent);
    let (mut transaction, params) = (store.begin_write().await?, sent_ids.to_params(bus));
    let marked_count =
        transaction.session().execute(format!("{mark_sent} AND lane IS NULL"), &params).await?;
    if marked_count < sent.len() as u64 || !failures.is_empty() {
        let lease_owner = lock_bus(&mut transaction, bus).await?;
        let mark_sent = format!("{mark_sent} RETURNING {LANE_VALUE}");
        let lanes =
            transaction.session().fetch(mark_sent, &params, |row| row.read_optional_text()).await?;
        for failure in failures.iter().filter(|_| lease_owner == Some(owner)) {
            record_failure(&mut transaction, bus, failure).await?;
        }
        unblock_lanes(&mut transaction, lanes).await?;
    }
    transaction.commit_internal().await
}

pub(super) async fn retry_dead_rows<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
    ids: &[RowId],
) -> Result<u64, StoreError> {
    let (is_dead, notify) = (is_dead_sql::<DB>(), DB::NOTIFY_CLAUSE);
    let update = format!(
        "UPDATE surebus_outbox SET state = 'retrying', attempts = 0 WHERE {is_dead} {notify}"
    );
    let mut transaction = store.begin_write().await?;
    lock_bus(&mut transaction, bus).await?;
    let retried_count =
        transaction.session().execute(update, &RowIds::new(ids).to_params(bus)).await?;
    transaction.commit().await.map(|()| retried_count)
}

pub(super) async fn discard_dead_rows<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
    ids: &[RowId],
) -> Result<u64, StoreError> {
    let delete = format!("DELETE FROM surebus_outbox WHERE {} RETURNING lane", is_dead_sql::<DB>());
    let ids = RowIds::new(ids);
    let (mut transaction, params) = (store.begin_write().await?, ids.to_params(bus));
    lock_bus(&mut transaction, bus).await?;
    let lanes =
        transaction.session().fetch(delete, &params, |row| row.read_optional_text()).await?;
    let discarded_count = lanes.len() as u64;
    unblock_lanes(&mut transaction, lanes).await?;
    transaction.commit().await.map(|()| discarded_count)
}

fn is_dead_sql<DB: Dialect>() -> String {
    format!("{} AND state || '' = 'dead'", RowIds::included_sql::<DB>())
}

/// Locks the row of `bus` in `surebus_relay`, and returns the latest owner of the relay lease.
async fn lock_bus<DB: Dialect>(
    transaction: &mut Transaction<DB>,
    bus: &str,
) -> Result<Option<i64>, StoreError> {
    let update = "UPDATE surebus_relay SET owner = owner WHERE bus = $1 RETURNING owner";
    transaction.session().fetch_i64(update.into(), &[bus.into()]).await
}

async fn record_failure<DB: Dialect>(
    transaction: &mut Transaction<DB>,
    bus: &str,
    RowFailure { id, attempts, error, pending_handlers, retry_in }: &RowFailure,
) -> Result<(), StoreError> {
    let update = format!(
        "UPDATE surebus_outbox SET state = $3, due = coalesce({} + $4, 0), attempts = $5, \
         error = $6, owed = $7, lane = CASE WHEN {IS_ORDERED} THEN {LANE_VALUE} END \
         WHERE number = $1 AND {} = $8 AND bus || '' = $2 \
         AND state || '' IN ('waiting', 'retrying') RETURNING lane",
        DB::NOW,
        fingerprint_sql::<DB>()
    );
    let params = [
        id.sequence.into(),
        bus.into(),
        if retry_in.is_some() { "retrying" } else { "dead" }.into(),
        retry_in.map_or(Param::Integer(None), Param::from),
        (*attempts).into(),
        error.as_str().into(),
        Param::Text(pending_handlers.as_deref()),
        id.fingerprint.into(),
    ];
    let lanes =
        transaction.session().fetch(update, &params, |row| row.read_optional_text()).await?;
    for lane in lanes.iter().flatten() {
        let block_others = "UPDATE surebus_outbox SET state = 'blocked', due = 0 \
                            WHERE lane = $1 AND state = 'retrying' AND number <> $2";
        transaction
            .session()
            .execute(block_others.into(), &[lane.as_str().into(), params[0]])
            .await?;
    }
    Ok(())
}

/// Unblocks the next rows of each of `lanes` that has no `retrying` or `dead` row left.
async fn unblock_lanes<DB: Dialect>(
    transaction: &mut Transaction<DB>,
    lanes: Vec<Option<String>>,
) -> Result<(), StoreError> {
    let from_lane = "FROM surebus_outbox WHERE lane = $1 AND state";
    // `<= 'blocked'` matches no other state. With `=`, the planner could scan the primary key for
    // the order instead.
    let next_rows = format!(
        "SELECT number {from_lane} <= 'blocked' ORDER BY state, number LIMIT {UNBLOCK_BATCH_SIZE}"
    );
    let update = format!(
        "UPDATE surebus_outbox SET state = 'retrying' WHERE {} \
         AND NOT EXISTS (SELECT 1 {from_lane} IN ('retrying', 'dead')) {}",
        DB::in_subquery("number", &next_rows),
        DB::NOTIFY_CLAUSE
    );
    for lane in lanes.into_iter().flatten().collect::<BTreeSet<_>>() {
        transaction.session().execute(update.clone(), &[lane.as_str().into()]).await?;
    }
    Ok(())
}
