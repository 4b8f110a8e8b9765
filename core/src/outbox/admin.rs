//! The administrative operations on an outbox.

use std::time::Duration;

use super::definition::Outbox;
use crate::{
    error::Error,
    runtime::call_store,
    store::{DeadRow, OutboxStatus, ReadLimit, RowId},
};

const PAGE_LIMIT: ReadLimit = ReadLimit { rows: 500, bytes: 16 << 20 };

impl Outbox {
    /// Returns the number of rows in each state.
    pub async fn status(&self) -> Result<OutboxStatus, Error> {
        Ok(call_store(self.store.fetch_status(&self.name)).await?)
    }

    /// Returns approximately how long the oldest unsent row has been due. It grows while the relay
    /// is stalled, or a row is dead.
    pub async fn oldest(&self) -> Result<Option<Duration>, Error> {
        Ok(call_store(self.store.fetch_oldest_age(&self.name)).await?)
    }

    /// Calls `visit` with every dead row, oldest first.
    pub async fn for_each_dead(&self, mut visit: impl FnMut(DeadRow)) -> Result<(), Error> {
        let mut after = 0;
        loop {
            let page =
                call_store(self.store.fetch_dead_rows(&self.name, after, PAGE_LIMIT)).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.number.sequence;
            page.into_iter().for_each(&mut visit);
        }
    }

    /// Returns every dead row, oldest first.
    pub async fn dead(&self) -> Result<Vec<DeadRow>, Error> {
        let mut rows = Vec::new();
        self.for_each_dead(|row| rows.push(row)).await.map(|()| rows)
    }

    /// Resets the attempts of the dead rows with these [ids](DeadRow::number), so that they are
    /// sent again. Returns the number of rows.
    pub async fn retry(&self, ids: &[RowId]) -> Result<u64, Error> {
        let mut retried = 0;
        for page in ids.chunks(PAGE_LIMIT.rows as usize) {
            retried += call_store(self.store.retry_dead_rows(&self.name, page)).await?;
        }
        Ok(retried)
    }

    /// Permanently deletes the dead rows with these ids, which unblocks their keys. Returns the
    /// number of rows.
    pub async fn purge(&self, ids: &[RowId]) -> Result<u64, Error> {
        let mut purged = 0;
        for page in ids.chunks(PAGE_LIMIT.rows as usize) {
            purged += call_store(self.store.discard_dead_rows(&self.name, page)).await?;
        }
        Ok(purged)
    }
}
