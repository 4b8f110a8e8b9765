//! The outbox. Every query that the relay repeats scans a short range of one index, regardless of
//! how many rows are sent, scheduled or blocked.

mod backlog;
mod key_blocking;
mod read;
mod row_id;
mod write;

use std::time::Duration;

use row_id::RowIds;
use surebus_core::store::{
    DeadRow, DueRow, NewRow, OutboxBacklog, OutboxStatus, OutboxStore, OutboxWriter, ReadLimit,
    RowFailure, RowId, StoreError, async_trait,
};
use tokio::sync::Notify;

use crate::{
    dialect::Dialect, driver::duration_from_millis, error::convert_error, state::Access,
    store::SqlStore,
};

/// A query for `column` of the first row of the bus `$1` that meets `condition`.
fn select_first_sql(column: &str, condition: &str) -> String {
    format!(
        "SELECT (SELECT {column} FROM surebus_outbox WHERE bus = $1 AND {condition} \
         ORDER BY due, number LIMIT 1) AS time"
    )
}

#[async_trait]
impl<DB: Dialect> OutboxStore for SqlStore<DB> {
    async fn list_buses(&self) -> Result<Vec<String>, StoreError> {
        let select =
            "SELECT bus FROM surebus_outbox UNION SELECT bus FROM surebus_broker ORDER BY bus"
                .into();
        self.open_session(Access::Read).await?.fetch(select, &[], |row| row.read_text()).await
    }

    async fn insert_row(&self, bus: &str, row: NewRow) -> Result<(), StoreError> {
        let mut transaction = self.begin().await?;
        self.write_rows(&mut transaction, bus, &[row]).await?;
        transaction.commit().await
    }

    async fn cancel_row(&self, bus: &str, ticket: i64) -> Result<(), StoreError> {
        let delete = "DELETE FROM surebus_outbox WHERE bus = $1 AND ticket = $2 \
                      AND state <> 'sent' AND lane IS NULL AND error IS NULL";
        self.execute_in_transaction(delete.into(), &[bus.into(), ticket.into()]).await.map(drop)
    }

    async fn watch_commits(&self, bus: &str, wake: &Notify) -> StoreError {
        convert_error::<DB>(match DB::listen_for_commits(self.pool(), bus, wake).await {
            Ok(()) => self.state.watch_local_commits(wake).await,
            Err(error) => error,
        })
    }

    async fn acquire_relay_lease(
        &self,
        bus: &str,
        owner: i64,
        duration: Duration,
    ) -> Result<bool, StoreError> {
        let now = DB::NOW;
        let upsert = format!(
            "INSERT INTO surebus_relay (bus, owner, expires) VALUES ($1, $2, {now} + $3) \
             ON CONFLICT (bus) DO UPDATE SET owner = excluded.owner, expires = excluded.expires \
             WHERE surebus_relay.owner = $2 OR surebus_relay.expires <= {now}"
        );
        let params = [bus.into(), owner.into(), duration.into()];
        Ok(self.open_session(Access::Write).await?.execute(upsert, &params).await? > 0)
    }

    async fn release_relay_lease(&self, bus: &str, owner: i64) -> Result<(), StoreError> {
        let update = "UPDATE surebus_relay SET expires = 0 WHERE bus = $1 AND owner = $2".into();
        self.open_session(Access::Write)
            .await?
            .execute(update, &[bus.into(), owner.into()])
            .await
            .map(drop)
    }

    async fn fetch_next_due_delay(
        &self,
        bus: &str,
        excluded_ids: &[RowId],
    ) -> Result<Option<Duration>, StoreError> {
        let excluded = RowIds::excluded_sql::<DB>();
        let [retrying, waiting] = ["retrying", "waiting"]
            .map(|state| select_first_sql("due", &format!("state = '{state}' AND {excluded}")));
        let select = format!(
            "SELECT min(time) - {} FROM ({retrying} UNION ALL {waiting}) AS firsts",
            DB::NOW
        );
        Ok(self
            .fetch_i64_in_transaction(select, &RowIds::new(excluded_ids).to_params(bus))
            .await?
            .map(duration_from_millis))
    }

    async fn fetch_due_rows(
        &self,
        bus: &str,
        excluded_ids: &[RowId],
        limit: ReadLimit,
    ) -> Result<Vec<DueRow>, StoreError> {
        let (rows, blocked_ids) = read::fetch_due_rows(self, bus, excluded_ids, limit).await?;
        if !blocked_ids.is_empty() {
            key_blocking::block_rows(self, bus, &blocked_ids).await?;
        }
        Ok(rows)
    }

    async fn record_results(
        &self,
        bus: &str,
        owner: i64,
        sent: &[RowId],
        failures: &[RowFailure],
    ) -> Result<(), StoreError> {
        key_blocking::record_results(self, bus, owner, sent, failures).await
    }

    async fn purge_sent(&self, bus: &str, age: Duration, limit: u32) -> Result<u64, StoreError> {
        let (now, skip_locked) = (DB::NOW, DB::SKIP_LOCKED);
        let expired = format!(
            "SELECT number FROM surebus_outbox WHERE bus = $1 AND state = 'sent' \
             AND due <= {now} - $2 ORDER BY due LIMIT $3 {skip_locked}"
        );
        let delete =
            format!("DELETE FROM surebus_outbox WHERE {}", DB::in_subquery("number", &expired));
        self.execute_in_transaction(delete, &[bus.into(), age.into(), limit.into()]).await
    }

    async fn fetch_status(&self, bus: &str) -> Result<OutboxStatus, StoreError> {
        read::fetch_status(self, bus).await
    }

    async fn fetch_oldest_age(&self, bus: &str) -> Result<Option<Duration>, StoreError> {
        let now = DB::NOW;
        let first_rows = [
            &format!("state = 'waiting' AND due <= {now}"),
            "state = 'retrying'",
            "state = 'dead'",
        ]
        .map(|condition| select_first_sql("first_due", condition));
        let select =
            format!("SELECT {now} - min(time) FROM ({}) AS firsts", first_rows.join(" UNION ALL "));
        Ok(self.fetch_i64_in_transaction(select, &[bus.into()]).await?.map(duration_from_millis))
    }

    async fn fetch_dead_rows(
        &self,
        bus: &str,
        after: i64,
        limit: ReadLimit,
    ) -> Result<Vec<DeadRow>, StoreError> {
        read::fetch_dead_rows(self, bus, after, limit).await
    }

    async fn retry_dead_rows(&self, bus: &str, ids: &[RowId]) -> Result<u64, StoreError> {
        key_blocking::retry_dead_rows(self, bus, ids).await
    }

    async fn discard_dead_rows(&self, bus: &str, ids: &[RowId]) -> Result<u64, StoreError> {
        key_blocking::discard_dead_rows(self, bus, ids).await
    }

    async fn inspect_backlog(&self, bus: &str) -> Result<OutboxBacklog, StoreError> {
        backlog::inspect_backlog(self, bus).await
    }

    async fn fetch_broker(&self, bus: &str) -> Result<Option<String>, StoreError> {
        let select = "SELECT broker FROM surebus_broker WHERE bus = $1".into();
        let mut session = self.open_session(Access::Read).await?;
        Ok(session.fetch(select, &[bus.into()], |row| row.read_text()).await?.pop())
    }

    async fn swap_broker(
        &self,
        bus: &str,
        expected: Option<&str>,
        broker: &str,
    ) -> Result<bool, StoreError> {
        let row_count = match expected {
            Some(expected) => {
                let update = "UPDATE surebus_broker SET broker = $2 WHERE bus = $1 AND broker = $3";
                self.execute_in_transaction(
                    update.into(),
                    &[bus.into(), broker.into(), expected.into()],
                )
                .await?
            }
            None => {
                let insert = "INSERT INTO surebus_broker (bus, broker) VALUES ($1, $2) ON CONFLICT DO NOTHING";
                self.execute_in_transaction(insert.into(), &[bus.into(), broker.into()]).await?
            }
        };
        Ok(row_count > 0)
    }

    async fn delete_broker(&self, bus: &str) -> Result<(), StoreError> {
        let delete = "DELETE FROM surebus_broker WHERE bus = $1".into();
        self.execute_in_transaction(delete, &[bus.into()]).await.map(drop)
    }

    async fn fetch_scheduled_rows(&self, bus: &str) -> Result<Vec<NewRow>, StoreError> {
        read::fetch_scheduled_rows(self, bus).await
    }

    async fn advance_due_times(&self, bus: &str, duration: Duration) -> Result<(), StoreError> {
        // `due` stays above 0, which marks a scheduled row. `first_due` is part of the fingerprint.
        let update = "UPDATE surebus_outbox SET due = CASE WHEN due > $2 THEN due - $2 ELSE 1 END \
                      WHERE bus = $1 AND state IN ('waiting', 'retrying') AND due > 0";
        self.execute_in_transaction(update.into(), &[bus.into(), duration.into()]).await.map(drop)
    }
}
