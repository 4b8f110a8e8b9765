//! The inbox of a [`MemoryStore`], and its transactions.

use std::{
    fmt, mem,
    ops::{Deref, DerefMut},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::Instant;

use super::{store::MemoryStore, tables::Entry};
use crate::{
    error::StoreError,
    store::{
        inbox::{
            BeginOutcome, InboxKey, InboxResponse, InboxStore, Lease, LeaseOutcome,
            TransactionalStore,
        },
        outbox::{NewRow, OutboxWriter},
    },
};

/// Returns the outcome if `requester` tries to lease a key whose record is `entry`.
fn check_lease(entry: Option<&Entry>, requester: Option<i64>, now: Instant) -> LeaseOutcome {
    match entry {
        Some(Entry::Done { .. }) => LeaseOutcome::Done,
        Some(Entry::InTransaction) => LeaseOutcome::Busy(Duration::from_secs(1)),
        Some(&Entry::Leased { owner, expires }) if Some(owner) != requester && expires > now => {
            LeaseOutcome::Busy(expires - now)
        }
        _ => LeaseOutcome::Acquired,
    }
}

fn build_entry(response: &InboxResponse, expires: Instant) -> (InboxKey, Entry) {
    (response.key.clone(), Entry::Done { expires, response: Some(response.bytes.clone()) })
}

#[async_trait]
impl InboxStore for MemoryStore {
    async fn acquire_leases(
        &self,
        leases: &[Lease],
        duration: Duration,
    ) -> Result<Vec<LeaseOutcome>, StoreError> {
        let (inbox, now) = (&mut self.lock_if_available()?.inbox, Instant::now());
        let acquire = |Lease { key, owner }: &Lease| {
            let outcome = check_lease(inbox.get(key), Some(*owner), now);
            if outcome == LeaseOutcome::Acquired {
                inbox.insert(key.clone(), Entry::Leased { owner: *owner, expires: now + duration });
            }
            outcome
        };
        Ok(leases.iter().map(acquire).collect())
    }

    async fn mark_done(&self, keys: &[InboxKey], retention: Duration) -> Result<(), StoreError> {
        let expires = Instant::now() + retention;
        let done = keys.iter().map(|key| (key.clone(), Entry::Done { expires, response: None }));
        self.lock_if_available()?.inbox.extend(done);
        Ok(())
    }

    async fn release_leases(&self, leases: &[Lease]) -> Result<(), StoreError> {
        let inbox = &mut self.lock_if_available()?.inbox;
        for Lease { key, owner: expected_owner } in leases {
            if matches!(inbox.get(key), Some(Entry::Leased { owner, .. }) if owner == expected_owner)
            {
                inbox.remove(key);
            }
        }
        Ok(())
    }

    async fn purge_expired(&self, limit: u32) -> Result<u64, StoreError> {
        let (inbox, now) = (&mut self.lock_if_available()?.inbox, Instant::now());
        let expired = inbox.extract_if(|_, entry| match entry {
            Entry::Leased { expires, .. } | Entry::Done { expires, .. } => *expires <= now,
            Entry::InTransaction => false,
        });
        Ok(expired.take(limit as usize).count() as u64)
    }

    async fn mark_done_with_responses(
        &self,
        responses: &[InboxResponse],
        retention: Duration,
    ) -> Result<(), StoreError> {
        let expires = Instant::now() + retention;
        self.lock_if_available()?
            .inbox
            .extend(responses.iter().map(|response| build_entry(response, expires)));
        Ok(())
    }

    async fn fetch_response(&self, keys: &[InboxKey]) -> Result<Option<Bytes>, StoreError> {
        let inbox = &self.lock_if_available()?.inbox;
        Ok(keys.iter().find_map(|key| match inbox.get(key)? {
            Entry::Done { response, .. } => response.clone(),
            _ => None,
        }))
    }

    async fn renew_in_background(
        &self,
        leases: &[Lease],
        duration: Duration,
    ) -> Result<(), StoreError> {
        let inbox = &mut self.lock_if_available()?.inbox;
        for lease in leases {
            if let Some(Entry::Leased { owner, expires }) = inbox.get_mut(&lease.key)
                && *owner == lease.owner
            {
                // The application's clock may be paused, and advanced past that of this runtime.
                *expires = (*expires).max(Instant::now() + duration);
            }
        }
        Ok(())
    }
}

/// A transaction of a [`MemoryStore`]. Dropping it rolls it back.
#[must_use = "nothing happens unless it is committed"]
pub struct MemoryTransaction {
    store: MemoryStore,
    keys: Vec<InboxKey>,
    responses: Vec<InboxResponse>,
    retention: Duration,
    writes: MemoryWrites,
}

/// The writes that a [`MemoryTransaction`] applies if it commits.
#[derive(Default)]
pub struct MemoryWrites {
    rows: Vec<(String, NewRow)>,
    effects: Vec<Box<dyn FnOnce() + Send + Sync>>,
}

impl MemoryWrites {
    /// Runs `effect` if the transaction commits. It simulates a write to a database.
    pub fn on_commit(&mut self, effect: impl FnOnce() + Send + Sync + 'static) {
        self.effects.push(Box::new(effect));
    }
}

impl MemoryTransaction {
    pub(super) fn new(store: MemoryStore) -> Self {
        let (keys, responses, retention, writes) = Default::default();
        Self { store, keys, responses, retention, writes }
    }

    /// Commits.
    pub fn commit(mut self) {
        let MemoryWrites { rows, effects } = mem::take(&mut self.writes);
        effects.into_iter().for_each(|effect| effect());
        let (mut tables, expires) = (self.store.tables.lock(), Instant::now() + self.retention);
        let done = self.keys.drain(..).map(|key| (key, Entry::Done { expires, response: None }));
        tables.inbox.extend(done);
        tables.inbox.extend(self.responses.iter().map(|response| build_entry(response, expires)));
        rows.into_iter().for_each(|(bus, row)| tables.insert_row(bus, row));
        self.store.commits.send_replace(());
    }
}

impl Drop for MemoryTransaction {
    fn drop(&mut self) {
        let inbox = &mut self.store.tables.lock().inbox;
        for key in &self.keys {
            inbox.remove(key);
        }
    }
}

impl Deref for MemoryTransaction {
    type Target = MemoryWrites;

    fn deref(&self) -> &MemoryWrites {
        &self.writes
    }
}

impl DerefMut for MemoryTransaction {
    fn deref_mut(&mut self) -> &mut MemoryWrites {
        &mut self.writes
    }
}

impl fmt::Debug for MemoryTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryTransaction").field(&self.writes).finish()
    }
}

impl fmt::Debug for MemoryWrites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryWrites").field("rows", &self.rows.len()).finish_non_exhaustive()
    }
}

#[async_trait]
impl OutboxWriter for MemoryStore {
    type Connection = MemoryWrites;

    async fn write_rows(
        &self,
        writes: &mut MemoryWrites,
        bus: &str,
        rows: &[NewRow],
    ) -> Result<(), StoreError> {
        self.lock_if_available().map(drop)?;
        writes.rows.extend(rows.iter().map(|row| (bus.to_owned(), row.clone())));
        Ok(())
    }
}

#[async_trait]
impl TransactionalStore for MemoryStore {
    type Transaction = MemoryTransaction;

    fn max_transactions(&self) -> usize {
        usize::MAX
    }

    async fn begin_transaction(
        &self,
        keys: &[InboxKey],
        retention: Duration,
        _: Duration,
    ) -> Result<BeginOutcome<MemoryTransaction>, StoreError> {
        let (inbox, now) = (&mut self.lock_if_available()?.inbox, Instant::now());
        match LeaseOutcome::combine(keys.iter().map(|key| check_lease(inbox.get(key), None, now))) {
            LeaseOutcome::Done => return Ok(BeginOutcome::Done),
            LeaseOutcome::Busy(duration) => return Ok(BeginOutcome::Busy(duration)),
            LeaseOutcome::Acquired => {}
        }
        inbox.extend(keys.iter().map(|key| (key.clone(), Entry::InTransaction)));
        let mut transaction = self.begin();
        (transaction.keys, transaction.retention) = (keys.to_vec(), retention);
        Ok(BeginOutcome::Open(transaction))
    }

    async fn write_responses(
        &self,
        transaction: &mut MemoryTransaction,
        responses: &[InboxResponse],
    ) -> Result<(), StoreError> {
        self.lock_if_available().map(drop)?;
        transaction.responses.extend_from_slice(responses);
        Ok(())
    }

    async fn commit_transaction(&self, transaction: MemoryTransaction) -> Result<(), StoreError> {
        self.lock_if_available().map(drop)?;
        transaction.commit();
        Ok(())
    }

    async fn rollback_transaction(&self, _: MemoryTransaction) -> Result<(), StoreError> {
        self.lock_if_available().map(drop)
    }
}

impl MemoryStore {
    /// Begins a transaction, to send [within](crate::Bus::within).
    pub fn begin(&self) -> MemoryTransaction {
        MemoryTransaction::new(self.clone())
    }
}
