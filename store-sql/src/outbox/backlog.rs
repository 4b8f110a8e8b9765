//! Finds dead, failed and overdue rows for the health check. Each query scans a bounded range of
//! one index.

use surebus_core::store::{FailedRows, OutboxBacklog, StoreError};

use crate::{
    dialect::Dialect, driver::duration_from_millis, store::SqlStore, transaction::Transaction,
};

pub(super) async fn inspect_backlog<DB: Dialect>(
    store: &SqlStore<DB>,
    bus: &str,
) -> Result<OutboxBacklog, StoreError> {
    let now = DB::NOW;
    let mut transaction = store.begin_read().await?;
    let dead = fetch_failed_rows(&mut transaction, bus, "state = 'dead'").await?;
    // A `retrying` row with a `due` of 0 was unblocked or retried by an operator, and has not failed.
    let failed = fetch_failed_rows(&mut transaction, bus, "state = 'retrying' AND due > 0").await?;

    let conditions = [
        "state = 'waiting' AND due <= 0",
        &format!("state = 'waiting' AND due > 0 AND due <= {now}"),
        &format!("state = 'retrying' AND due <= {now}"),
    ];
    let first_rows = conditions.map(|condition| {
        format!(
            "SELECT * FROM (SELECT {now} - CASE WHEN due > 0 THEN due ELSE first_due END, destination \
             FROM surebus_outbox WHERE bus = $1 AND {condition} ORDER BY due, number LIMIT 1) AS part"
        )
    });
    let params = [bus.into()];
    let waits = transaction.session().fetch(first_rows.join(" UNION ALL "), &params, |row| {
        Ok((duration_from_millis(row.read_i64()?), row.read_text()?))
    });
    let max_wait = waits.await?.into_iter().max();

    let select = format!("SELECT owner FROM surebus_relay WHERE bus = $1 AND expires > {now}");
    let is_leased = transaction.session().fetch_i64(select, &params).await?.is_some();
    transaction.commit_internal().await?;
    Ok(OutboxBacklog { dead, failed, max_wait, is_leased })
}

async fn fetch_failed_rows<DB: Dialect>(
    transaction: &mut Transaction<DB>,
    bus: &str,
    condition: &str,
) -> Result<Option<FailedRows>, StoreError> {
    let rows = format!("FROM surebus_outbox WHERE bus = $1 AND {condition} ORDER BY due, number");
    let select = format!(
        "SELECT (SELECT count(*) FROM (SELECT 1 {rows} LIMIT {}) AS counted), destination, \
         CASE WHEN lane IS NOT NULL THEN key END, error {rows} LIMIT 1",
        FailedRows::MAX_COUNT
    );
    let params = [bus.into()];
    let summaries = transaction.session().fetch(select, &params, |row| {
        Ok(FailedRows {
            count: row.read_count()?,
            destination: row.read_text()?,
            blocked_key: row.read_optional_text()?,
            error: row.read_text()?,
        })
    });
    Ok(summaries.await?.pop())
}
