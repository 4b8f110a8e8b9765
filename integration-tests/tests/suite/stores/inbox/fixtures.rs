//! The helpers that the inbox tests share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use surebus::{
    MemoryStore,
    store::{
        BeginOutcome, InboxKey, InboxStore, Lease, LeaseOutcome, MemoryTransaction, MemoryWrites,
        NewRow, OutboxWriter, Store, StoreError, StoreId, TransactionalStore, async_trait,
    },
};

pub const SECOND: Duration = Duration::from_secs(1);

pub fn build_key(handler: &str, message_id: &str) -> InboxKey {
    InboxKey { endpoint: "main".into(), handler: handler.into(), message_id: message_id.into() }
}

/// A counter that clones share.
#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU32>);

impl Counter {
    /// Returns the new value.
    pub fn increment(&self) -> u32 {
        self.0.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn get(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

/// An application's store. It implements only the required methods, and allows one transaction.
#[derive(Clone, Default)]
pub struct CustomStore {
    inner: MemoryStore,
    /// The method whose next call panics.
    pub panicking_method: Arc<Mutex<Option<&'static str>>>,
}

impl CustomStore {
    fn enter_method(&self, method: &str) -> &MemoryStore {
        let injected = self.panicking_method.lock().take_if(|name| *name == method);
        assert!(injected.is_none(), "injected panic in {method}");
        &self.inner
    }
}

#[async_trait]
impl Store for CustomStore {
    fn id(&self) -> StoreId {
        self.inner.id()
    }

    async fn verify_schema(&self) -> Result<(), StoreError> {
        self.inner.verify_schema().await
    }
}

#[async_trait]
impl InboxStore for CustomStore {
    async fn acquire_leases(
        &self,
        leases: &[Lease],
        duration: Duration,
    ) -> Result<Vec<LeaseOutcome>, StoreError> {
        self.enter_method("acquire_leases").acquire_leases(leases, duration).await
    }

    async fn mark_done(&self, keys: &[InboxKey], retention: Duration) -> Result<(), StoreError> {
        self.enter_method("mark_done").mark_done(keys, retention).await
    }

    async fn release_leases(&self, leases: &[Lease]) -> Result<(), StoreError> {
        self.enter_method("release_leases").release_leases(leases).await
    }

    async fn purge_expired(&self, limit: u32) -> Result<u64, StoreError> {
        self.enter_method("purge_expired").purge_expired(limit).await
    }
}

#[async_trait]
impl OutboxWriter for CustomStore {
    type Connection = MemoryWrites;

    async fn write_rows(
        &self,
        writes: &mut MemoryWrites,
        bus: &str,
        rows: &[NewRow],
    ) -> Result<(), StoreError> {
        self.inner.write_rows(writes, bus, rows).await
    }
}

#[async_trait]
impl TransactionalStore for CustomStore {
    type Transaction = MemoryTransaction;

    fn max_transactions(&self) -> usize {
        1
    }

    async fn begin_transaction(
        &self,
        keys: &[InboxKey],
        retention: Duration,
        idle_timeout: Duration,
    ) -> Result<BeginOutcome<MemoryTransaction>, StoreError> {
        self.enter_method("begin_transaction")
            .begin_transaction(keys, retention, idle_timeout)
            .await
    }

    async fn commit_transaction(&self, transaction: MemoryTransaction) -> Result<(), StoreError> {
        self.enter_method("commit_transaction").commit_transaction(transaction).await
    }

    async fn rollback_transaction(&self, transaction: MemoryTransaction) -> Result<(), StoreError> {
        self.enter_method("rollback_transaction").rollback_transaction(transaction).await
    }
}
