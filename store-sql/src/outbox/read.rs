//! Reads outbox rows. Their sizes are read first, so that only the rows within the `ReadLimit` are
//! loaded into memory.

use std::collections::HashMap;

use surebus_core::store::{
    DeadRow, DueRow, NewRow, OutboxRecord, OutboxStatus, ReadLimit, RowId, StoreError,
};

use super::{
    key_blocking::{IS_KEY_BLOCKED, IS_ORDERED},
    row_id::{RowIds, fingerprint_sql, number_in_sql},
};
use crate::{
    dialect::Dialect, driver::duration_from_millis, row_reader::RowReader, state::Access,
    store::SqlStore, transaction::Transaction,
};

const ROW_SIZE: &str = "CAST(length(body) + octet_length(envelope) AS BIGINT)";
const RECORD_COLUMNS: &str = "message_id, destination, key, envelope, body";

/// Returns the ready rows, and the ids of the scanned rows that a failed row of their key blocks.
pub(super) async fn fetch_due_rows<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
    excluded_ids: &[RowId],
    limit: ReadLimit,
) -> Result<(Vec<DueRow>, Vec<RowId>), StoreError> {
    let (now, excluded, fingerprint) =
        (DB::NOW, RowIds::excluded_sql::<DB>(), fingerprint_sql::<DB>());
    let scheduled = format!("state = 'waiting' AND due > 0 AND due <= {now}");
    // Rows with a due time come first, so that a backlog does not delay them.
    let parts = [
        (&*format!("state = 'retrying' AND due <= {now}"), "false"),
        (&scheduled, "false"),
        // With `due = 0`, the planner could scan the primary key for the order, which includes
        // every sent row.
        ("state = 'waiting' AND due <= 0", IS_KEY_BLOCKED),
    ]
    .into_iter()
    .zip(0..)
    .map(|((condition, is_blocked), part): (_, u8)| {
        format!(
            "SELECT * FROM (SELECT CAST({part} AS BIGINT), due, number, {fingerprint}, \
             CASE WHEN {is_blocked} THEN NULL ELSE {ROW_SIZE} END \
             FROM surebus_outbox WHERE bus = $1 AND {condition} AND {excluded} \
             ORDER BY due, number LIMIT $4) AS part"
        )
    })
    .collect::<Vec<_>>();

    let mut transaction = store.begin_read().await?;
    let excluded_ids = RowIds::new(excluded_ids);
    let params = [&excluded_ids.to_params(bus)[..], &[limit.rows.into()]].concat();
    let candidates = transaction.session().fetch(parts.join(" UNION ALL "), &params, |row| {
        Ok(((row.read_i64()?, row.read_i64()?), read_id(row)?, row.read_optional_i64()?))
    });
    let mut candidates = candidates.await?;
    candidates.sort_unstable();
    let blocked_ids =
        candidates.iter().filter(|(.., size)| size.is_none()).map(|&(_, id, _)| id).collect();
    let ready_sizes = |is_retrying: bool| {
        let matching = candidates.iter().filter(move |((part, _), ..)| (*part == 0) == is_retrying);
        matching.filter_map(|&(_, id, size)| Some((id.sequence, size?)))
    };
    // Retrying rows get at most half of the limit, so that they cannot starve the other rows.
    let retry_limit = ReadLimit { rows: limit.rows.div_ceil(2), bytes: limit.bytes.div_ceil(2) };
    let sizes = ready_sizes(true)
        .take(take_within_limit(retry_limit, ready_sizes(true)).len())
        .chain(ready_sizes(false));
    let columns = format!("owed, CAST(CASE WHEN {IS_ORDERED} THEN 1 ELSE 0 END AS BIGINT)");
    let rows = fetch_rows_and_commit(
        transaction,
        take_within_limit(limit, sizes),
        &columns,
        |id, record, attempts, row| {
            let (pending_handlers, is_ordered) = (row.read_optional_text()?, row.read_i64()? == 1);
            Ok(DueRow { id, record, attempts, pending_handlers, is_ordered })
        },
    );
    Ok((rows.await?, blocked_ids))
}

pub(super) async fn fetch_dead_rows<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
    after: i64,
    limit: ReadLimit,
) -> Result<Vec<DeadRow>, StoreError> {
    let select = format!(
        "SELECT number, {ROW_SIZE} FROM surebus_outbox WHERE bus = $1 AND state = 'dead' \
         AND (due, number) > (0, $2) ORDER BY due, number LIMIT $3"
    );
    let mut transaction = store.begin_read().await?;
    let params = [bus.into(), after.into(), limit.rows.into()];
    let candidates =
        transaction.session().fetch(select, &params, |row| Ok((row.read_i64()?, row.read_i64()?)));
    let sequences = take_within_limit(limit, candidates.await?.into_iter());
    let columns = format!("error, {} - first_due", DB::NOW);
    let rows =
        fetch_rows_and_commit(transaction, sequences, &columns, |id, record, attempts, row| {
            Ok(DeadRow {
                number: id,
                record,
                attempts,
                error: row.read_text()?,
                age: duration_from_millis(row.read_i64()?),
            })
        });
    rows.await
}

pub(super) async fn fetch_scheduled_rows<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
) -> Result<Vec<NewRow>, StoreError> {
    let select = format!(
        "SELECT {RECORD_COLUMNS}, due - {}, ticket FROM surebus_outbox \
         WHERE bus = $1 AND state = 'waiting' AND due > 0 ORDER BY number",
        DB::NOW
    );
    let (mut session, params) = (store.open_session(Access::Read).await?, [bus.into()]);
    let rows = session.fetch(select, &params, |row| {
        let (record, delay) = (read_record(row)?, duration_from_millis(row.read_i64()?));
        Ok(NewRow { record, delay, ticket: row.read_optional_i64()? })
    });
    rows.await
}

pub(super) async fn fetch_status<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
) -> Result<OutboxStatus, StoreError> {
    let select = format!(
        "SELECT CASE WHEN state = 'waiting' AND due > {} THEN 'scheduled' ELSE state END, count(*) \
         FROM surebus_outbox WHERE bus = $1 GROUP BY 1",
        DB::NOW
    );
    let (mut session, params) = (store.open_session(Access::Read).await?, [bus.into()]);
    let counts =
        session.fetch(select, &params, |row| Ok((row.read_text()?, row.read_count::<u64>()?)));
    let mut status = OutboxStatus::default();
    for (state, count) in counts.await? {
        *match state.as_str() {
            "scheduled" => &mut status.scheduled,
            "blocked" => &mut status.blocked,
            "dead" => &mut status.dead,
            "sent" => &mut status.sent,
            _ => &mut status.waiting,
        } += count;
    }
    Ok(status)
}

/// Takes `(sequence, size)` pairs until `limit` is reached, and returns their sequence numbers.
fn take_within_limit(limit: ReadLimit, sizes: impl Iterator<Item = (i64, i64)>) -> Vec<i64> {
    let mut remaining_bytes = i64::try_from(limit.bytes).unwrap_or(i64::MAX);
    let take_if_capacity_remains = |(sequence, size)| {
        let remaining_before = remaining_bytes;
        remaining_bytes -= size;
        (remaining_before > 0).then_some(sequence)
    };
    sizes.take(limit.rows as usize).map_while(take_if_capacity_remains).collect()
}

/// Reads the rows of `sequences` in that order, and commits. `build_row` reads `extra_columns`.
async fn fetch_rows_and_commit<DB: Dialect, T: Send>(
    mut transaction: Transaction<DB>,
    sequences: Vec<i64>,
    extra_columns: &str,
    build_row: impl Fn(RowId, OutboxRecord, u32, &mut RowReader<'_, DB>) -> sqlx::Result<T>
    + Send
    + Sync,
) -> Result<Vec<T>, StoreError> {
    let select = format!(
        "SELECT number, {}, {RECORD_COLUMNS}, attempts, {extra_columns} \
         FROM surebus_outbox WHERE {}",
        fingerprint_sql::<DB>(),
        number_in_sql::<DB>("$1")
    );
    let read_row = |row: &mut RowReader<'_, DB>| {
        let (id, record) = (read_id(row)?, read_record(row)?);
        Ok((id.sequence, build_row(id, record, row.read_count()?, row)?))
    };
    let mut rows = HashMap::new();
    if !sequences.is_empty() {
        rows.extend(transaction.session().fetch(select, &[sequences[..].into()], read_row).await?);
    }
    transaction.commit_internal().await?;
    Ok(sequences.iter().filter_map(|sequence| rows.remove(sequence)).collect())
}

fn read_id<DB: Dialect>(row: &mut RowReader<'_, DB>) -> sqlx::Result<RowId> {
    Ok(RowId { sequence: row.read_i64()?, fingerprint: row.read_i64()? })
}

/// Reads the [`RECORD_COLUMNS`].
fn read_record<DB: Dialect>(row: &mut RowReader<'_, DB>) -> sqlx::Result<OutboxRecord> {
    Ok(OutboxRecord {
        message_id: row.read_text()?,
        destination: row.read_text()?,
        key: row.read_optional_text()?,
        envelope: row.read_text()?,
        body: row.read_bytes()?.into(),
    })
}
