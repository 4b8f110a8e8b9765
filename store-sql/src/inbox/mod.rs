//! The inbox: [`InboxStore`] for leased handlers, and in `transactional` the handlers' transactions.

mod records;
mod responses;
mod transactional;

use std::time::Duration;

use records::{
    ELEMENT_FIELDS, KEY_COLUMNS, acquire_keys, done_entries, encode_entries, lease_entries,
    upsert_sql,
};
use responses::insert_responses;
use surebus_core::store::{
    Bytes, InboxKey, InboxResponse, InboxStore, Lease, LeaseOutcome, StoreError, async_trait,
};

use crate::{dialect::Dialect, driver::Param, state::Access, store::SqlStore};

#[async_trait]
impl<DB: Dialect> InboxStore for SqlStore<DB> {
    async fn acquire_leases(
        &self,
        leases: &[Lease],
        duration: Duration,
    ) -> Result<Vec<LeaseOutcome>, StoreError> {
        acquire_keys(
            &mut self.open_session(Access::Write).await?,
            &lease_entries(leases),
            duration,
            None,
        )
        .await
    }

    async fn mark_done(&self, keys: &[InboxKey], retention: Duration) -> Result<(), StoreError> {
        let elements = encode_entries(&done_entries(keys));
        let params = [elements.as_str().into(), retention.into()];
        self.open_session(Access::Write)
            .await?
            .execute(upsert_sql::<DB>("true"), &params)
            .await
            .map(drop)
    }

    async fn release_leases(&self, leases: &[Lease]) -> Result<(), StoreError> {
        let delete = format!(
            "DELETE FROM surebus_inbox WHERE ({KEY_COLUMNS}, owner) IN (SELECT {ELEMENT_FIELDS} FROM {})",
            DB::JSON_ELEMENTS
        );
        let elements = encode_entries(&lease_entries(leases));
        self.open_session(Access::Write)
            .await?
            .execute(delete, &[elements.as_str().into()])
            .await
            .map(drop)
    }

    /// Returns the larger of the two tables' counts, so that a purge continues until neither has
    /// expired rows.
    async fn purge_expired(&self, limit: u32) -> Result<u64, StoreError> {
        let (now, row, skip_locked) = (DB::NOW, DB::ROW_LOCATOR, DB::SKIP_LOCKED);
        let (mut transaction, mut max_count) = (self.begin_write().await?, 0);
        for table in ["surebus_inbox", "surebus_inbox_response"] {
            let expired =
                format!("SELECT {row} FROM {table} WHERE expires <= {now} LIMIT $1 {skip_locked}");
            let delete = format!("DELETE FROM {table} WHERE {}", DB::in_subquery(row, &expired));
            max_count =
                max_count.max(transaction.session().execute(delete, &[limit.into()]).await?);
        }
        transaction.commit_internal().await.map(|()| max_count)
    }

    async fn mark_done_with_responses(
        &self,
        responses: &[InboxResponse],
        retention: Duration,
    ) -> Result<(), StoreError> {
        let entries: Vec<_> = responses.iter().map(|response| (&response.key, None)).collect();
        let elements = encode_entries(&entries);
        let mut transaction = self.begin_write().await?;
        let params = [elements.as_str().into(), retention.into()];
        transaction.session().execute(upsert_sql::<DB>("true"), &params).await?;
        insert_responses(transaction.session(), responses).await?;
        transaction.commit_internal().await
    }

    async fn fetch_response(&self, keys: &[InboxKey]) -> Result<Option<Bytes>, StoreError> {
        let select = format!(
            "SELECT response FROM surebus_inbox_response JOIN surebus_inbox USING ({KEY_COLUMNS}, expires) \
             WHERE endpoint = $1 AND handler = $2 AND message_id = $3 AND owner IS NULL"
        );
        let mut session = self.open_session(Access::Read).await?;
        for key in keys {
            let params = [&*key.endpoint, &*key.handler, key.message_id.as_str()].map(Param::from);
            let mut rows = session.fetch(select.clone(), &params, |row| row.read_bytes()).await?;
            if let Some(response) = rows.pop() {
                return Ok(Some(response.into()));
            }
        }
        Ok(None)
    }

    /// Opens a new connection for each call, since calls are rare and a retained connection could
    /// have become unresponsive.
    async fn renew_in_background(
        &self,
        leases: &[Lease],
        duration: Duration,
    ) -> Result<(), StoreError> {
        let (now, row, skip_locked) = (DB::NOW, DB::ROW_LOCATOR, DB::SKIP_LOCKED);
        let is_owned = format!(
            "({KEY_COLUMNS}, owner) IN (SELECT {ELEMENT_FIELDS} FROM {})",
            DB::JSON_ELEMENTS
        );
        // A transaction of the blocked runtime may have locked some rows, and must not delay the rest.
        let owned = format!("SELECT {row} FROM surebus_inbox WHERE {is_owned} {skip_locked}");
        let update = format!(
            "UPDATE surebus_inbox SET expires = {now} + $2 WHERE {}",
            DB::in_subquery(row, &owned)
        );
        let (store, elements) = (self.with_separate_pool(), encode_entries(&lease_entries(leases)));
        let params = [elements.as_str().into(), duration.into()];
        let mut session = store.open_session(Access::Write).await?;
        let renewed_count = session.execute(update, &params).await?;
        // Another instance's attempt to acquire a lease also locks its row briefly. The error makes
        // the bus retry.
        let count = format!("SELECT count(*) FROM surebus_inbox WHERE {is_owned}");
        let owned_count = session.fetch_i64(count, &params[..1]).await?.unwrap_or(0).unsigned_abs();
        if renewed_count < owned_count {
            return Err(StoreError::conflict(format!(
                "renewed {renewed_count} of {owned_count} leases; another transaction has locked \
                 the rest"
            )));
        }
        Ok(())
    }
}
