//! The transaction of an attempt, with its store's type erased.

use std::{
    any::{Any, type_name},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio::sync::Mutex;

use crate::{
    error::StoreError,
    store::{BeginOutcome, InboxKey, InboxResponse, InboxStore, NewRow, TransactionalStore},
};

/// Downcasts an inbox's store to the type that a handler's transaction has, or describes the mismatch.
pub(crate) type BindStoreFn = fn(&dyn InboxStore) -> Result<Box<dyn TransactionFactory>, String>;

pub(super) fn bind_store<T: TransactionalStore>(
    store: &dyn InboxStore,
) -> Result<Box<dyn TransactionFactory>, String> {
    let store: &T = (store as &dyn Any).downcast_ref().ok_or_else(|| {
        format!(
            "takes a transaction of `{}`, but its inbox is in a store of another type; use one store type for both",
            type_name::<T>()
        )
    })?;
    Ok(Box::new(StoreTransactionFactory(store.clone())))
}

#[async_trait]
pub(crate) trait TransactionFactory: Send + Sync {
    fn max_transactions(&self) -> usize;

    /// See [`TransactionalStore::begin_transaction`].
    async fn begin(
        &self,
        keys: &[InboxKey],
        retention: Duration,
        idle_timeout: Duration,
    ) -> Result<BeginOutcome<Arc<dyn AttemptTransaction>>, StoreError>;
}

#[async_trait]
pub(crate) trait AttemptTransaction: Any + Send + Sync {
    /// Whether the handler itself returned `Ok`, regardless of what middleware returned.
    fn has_handler_succeeded(&self) -> bool;

    /// Writes `rows` to the outbox named `bus`, stores `responses`, and commits.
    async fn commit(
        &self,
        bus: &str,
        rows: &[NewRow],
        responses: &[InboxResponse],
    ) -> Result<(), StoreError>;

    /// Rolls back. It fails with the store's fault if one made the handler fail.
    async fn roll_back(&self) -> Result<(), StoreError>;
}

struct StoreTransactionFactory<T>(T);

pub(super) struct StoreTransaction<T: TransactionalStore> {
    pub(super) store: T,
    /// The handler's `Tx` holds the lock.
    pub(super) transaction: Arc<Mutex<Option<T::Transaction>>>,
    has_succeeded: AtomicBool,
    store_fault: parking_lot::Mutex<Option<StoreError>>,
}

#[async_trait]
impl<T: TransactionalStore> TransactionFactory for StoreTransactionFactory<T> {
    fn max_transactions(&self) -> usize {
        self.0.max_transactions()
    }

    async fn begin(
        &self,
        keys: &[InboxKey],
        retention: Duration,
        idle_timeout: Duration,
    ) -> Result<BeginOutcome<Arc<dyn AttemptTransaction>>, StoreError> {
        Ok(match self.0.begin_transaction(keys, retention, idle_timeout).await? {
            BeginOutcome::Open(transaction) => BeginOutcome::Open(Arc::new(StoreTransaction {
                store: self.0.clone(),
                transaction: Arc::new(Mutex::new(Some(transaction))),
                has_succeeded: AtomicBool::new(false),
                store_fault: parking_lot::Mutex::new(None),
            })),
            BeginOutcome::Busy(duration) => BeginOutcome::Busy(duration),
            BeginOutcome::Done => BeginOutcome::Done,
        })
    }
}

impl<T: TransactionalStore> StoreTransaction<T> {
    /// `store_fault` is the store's error that made the handler fail, if there is one.
    pub(super) fn record_handler_result(
        &self,
        has_succeeded: bool,
        store_fault: Option<StoreError>,
    ) {
        *self.store_fault.lock() = store_fault;
        self.has_succeeded.store(has_succeeded, Ordering::Relaxed);
    }

    fn take_transaction(&self) -> Result<T::Transaction, StoreError> {
        self.transaction.try_lock().ok().and_then(|mut slot| slot.take()).ok_or_else(|| {
            StoreError::refused(
                "the handler's `Tx` outlived its attempt; do not move it to another task",
            )
        })
    }
}

#[async_trait]
impl<T: TransactionalStore> AttemptTransaction for StoreTransaction<T> {
    fn has_handler_succeeded(&self) -> bool {
        self.has_succeeded.load(Ordering::Relaxed)
    }

    async fn commit(
        &self,
        bus: &str,
        rows: &[NewRow],
        responses: &[InboxResponse],
    ) -> Result<(), StoreError> {
        let mut transaction = self.take_transaction()?;
        let write_effects = async {
            if !rows.is_empty() || !responses.is_empty() {
                self.store.ensure_transaction_active(&mut transaction).await?;
            }
            if !rows.is_empty() {
                self.store.write_rows(&mut transaction, bus, rows).await?;
            }
            if !responses.is_empty() {
                self.store.write_responses(&mut transaction, responses).await?;
            }
            Ok::<(), StoreError>(())
        };
        if let Err(error) = write_effects.await {
            let rollback = self.store.rollback_transaction(transaction).await;
            return if error.is_environment_fault() {
                Err(error)
            } else {
                rollback.and(Err(error))
            };
        }
        self.store.commit_transaction(transaction).await
    }

    async fn roll_back(&self) -> Result<(), StoreError> {
        let rollback = self.store.rollback_transaction(self.take_transaction()?).await;
        self.store_fault.lock().take().map_or(rollback, Err)
    }
}
