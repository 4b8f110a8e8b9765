//! Terminates a handler's transaction from another connection, when the handler's connection no
//! longer responds.
//!
//! The transaction holds an advisory lock on a random tag. That identifies its backend at no extra
//! round trip, also behind a pooler, and never matches a later transaction or another server.

use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor, Row, postgres::PgConnectOptions};

use crate::transaction_tag::{BackendState, TransactionTag};

pub(super) fn build_begin_statement(TransactionTag(high, low): TransactionTag) -> String {
    format!("BEGIN; SELECT pg_advisory_xact_lock_shared({high}, {low})")
}

pub(super) async fn terminate_transaction(
    options: &PgConnectOptions,
    TransactionTag(high, low): TransactionTag,
) -> sqlx::Result<BackendState> {
    // Terminating a backend that waits for a synchronous standby would make an unreplicated commit
    // visible.
    let terminate = format!(
        "SELECT state, wait_event_type, pg_terminate_backend(pid) \
         FROM pg_locks JOIN pg_stat_activity USING (pid) \
         WHERE locktype = 'advisory' AND classid = {high} AND objid = {low} AND objsubid = 2 \
         AND wait_event IS DISTINCT FROM 'SyncRep'"
    );
    let mut connection = options.connect().await?;
    let rows = connection.fetch_all(sqlx::raw_sql(AssertSqlSafe(terminate))).await?;
    connection.close().await?;
    let Some(row) = rows.first() else { return Ok(BackendState::Disconnected) };
    let (state, wait_type): (Option<&str>, Option<&str>) = (row.try_get(0)?, row.try_get(1)?);
    Ok(match (state, wait_type) {
        (Some("active"), Some("Lock")) => BackendState::WaitingForLock,
        (Some("active"), wait_type) if wait_type != Some("Client") => BackendState::Running,
        _ => BackendState::Disconnected,
    })
}
