use std::{error::Error, future::pending, ops::DerefMut, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;

use super::{base::Store, outbox::OutboxWriter};
use crate::{error::StoreError, message::MessageId};

/// Identifies one handler's processing of one message. Its fields are compared separately, byte for
/// byte.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InboxKey {
    /// The endpoint's name.
    pub endpoint: String,
    /// The handler's name.
    pub handler: String,
    /// The message's id.
    pub message_id: MessageId,
}

/// A lease on an inbox key, and its owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The leased key.
    pub key: InboxKey,
    /// A random number, which is new for every delivery.
    pub owner: i64,
}

/// The response that is stored with the record of a request.
#[derive(Clone, PartialEq, Eq)]
pub struct InboxResponse {
    /// The record that it belongs to.
    pub key: InboxKey,
    /// Opaque to the store, and never empty. The body in it is at most 1 MiB.
    pub bytes: Bytes,
}

/// A response may contain secrets, so only its size is printed.
impl std::fmt::Debug for InboxResponse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let bytes = format_args!("<{} bytes>", self.bytes.len());
        f.debug_struct("InboxResponse").field("key", &self.key).field("bytes", &bytes).finish()
    }
}

/// The result of an attempt to acquire a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseOutcome {
    /// The owner holds the lease for the requested duration.
    Acquired,
    /// Another owner holds the key, for up to this duration.
    Busy(Duration),
    /// The handler has already processed the message.
    Done,
}

impl LeaseOutcome {
    /// Combines the outcomes for several keys: `Done` if any is, or else the longest `Busy` if any is.
    pub fn combine(outcomes: impl IntoIterator<Item = Self>) -> Self {
        let priority = |outcome: &Self| match *outcome {
            Self::Acquired => (0, Duration::ZERO),
            Self::Busy(duration) => (1, duration),
            Self::Done => (2, Duration::ZERO),
        };
        outcomes.into_iter().max_by_key(priority).unwrap_or(Self::Acquired)
    }
}

/// The storage of an [`Inbox`](crate::Inbox)'s records.
///
/// The keys of each call are distinct and sorted, so that concurrent calls lock in the same order.
#[async_trait]
pub trait InboxStore: Store {
    /// Tries to acquire each lease for `duration`, and returns the outcomes in order. A key is acquired
    /// if it has no record, its lease has expired, or the lease is this owner's, which renews it.
    async fn acquire_leases(
        &self,
        leases: &[Lease],
        duration: Duration,
    ) -> Result<Vec<LeaseOutcome>, StoreError>;

    /// Durably records `keys` as done for at least `retention`, regardless of who holds their leases.
    async fn mark_done(&self, keys: &[InboxKey], retention: Duration) -> Result<(), StoreError>;

    /// Removes each lease that is still its owner's.
    async fn release_leases(&self, leases: &[Lease]) -> Result<(), StoreError>;

    /// Removes up to `limit` records whose retention or lease has expired, and returns their count. A
    /// response is removed with its record.
    async fn purge_expired(&self, limit: u32) -> Result<u64, StoreError>;

    /// Like [`mark_done`](Self::mark_done), and stores each response atomically with its record. The
    /// default stores no response, so a repeated request gets an error.
    async fn mark_done_with_responses(
        &self,
        responses: &[InboxResponse],
        retention: Duration,
    ) -> Result<(), StoreError> {
        let keys: Vec<_> = responses.iter().map(|response| response.key.clone()).collect();
        self.mark_done(&keys, retention).await
    }

    /// Returns the response that was stored with the current record of any of `keys`.
    async fn fetch_response(&self, keys: &[InboxKey]) -> Result<Option<Bytes>, StoreError> {
        let _ = keys;
        Ok(None)
    }

    /// Extends to `duration` each lease that is still its owner's, and changes no other record.
    ///
    /// It is called on the bus's background runtime, while the application's may be blocked. So it must
    /// not use a socket that another runtime opened, or wait for a lock that a task holds across an
    /// await. The default calls [`acquire_leases`](Self::acquire_leases), which suits a store that has
    /// neither.
    async fn renew_in_background(
        &self,
        leases: &[Lease],
        duration: Duration,
    ) -> Result<(), StoreError> {
        self.acquire_leases(leases, duration).await.map(drop)
    }
}

/// The result of [`TransactionalStore::begin_transaction`].
#[derive(Debug)]
pub enum BeginOutcome<T> {
    /// The transaction is open, and the keys are done if it commits.
    Open(T),
    /// As [`LeaseOutcome::Busy`]. Another open transaction on a key makes it busy.
    Busy(Duration),
    /// As [`LeaseOutcome::Done`].
    Done,
}

/// A store that can run [transactional handlers](crate::Handler::transactional).
#[async_trait]
pub trait TransactionalStore: InboxStore + OutboxWriter {
    /// An open transaction. Dropping it rolls it back.
    type Transaction: DerefMut<Target = Self::Connection> + Send + 'static;

    /// The maximum number of open transactions that leaves capacity for the store's other calls.
    fn max_transactions(&self) -> usize;

    /// Opens a transaction that records `keys` as done for `retention`, unless any is done or busy. A
    /// transaction that is idle for `idle_timeout` belongs to a frozen process, and may be aborted.
    async fn begin_transaction(
        &self,
        keys: &[InboxKey],
        retention: Duration,
        idle_timeout: Duration,
    ) -> Result<BeginOutcome<Self::Transaction>, StoreError>;

    /// Fails if the database has aborted the transaction, so that a statement would now run outside it.
    /// The bus calls this before it writes the handler's sends and response.
    async fn ensure_transaction_active(
        &self,
        transaction: &mut Self::Transaction,
    ) -> Result<(), StoreError> {
        let _ = transaction;
        Ok(())
    }

    /// Stores `responses` in `transaction`, which was opened with their keys. The default stores
    /// none, so a repeated request gets an error.
    async fn write_responses(
        &self,
        transaction: &mut Self::Transaction,
        responses: &[InboxResponse],
    ) -> Result<(), StoreError> {
        let _ = (transaction, responses);
        Ok(())
    }

    /// Classifies the error that a handler returned. `Some` means that it is a fault of the database,
    /// the connection or a concurrent transaction, which the bus then treats as the store's own.
    fn classify_handler_error(&self, error: &(dyn Error + 'static)) -> Option<StoreError> {
        let _ = error;
        None
    }

    /// Returns when the store finds that its established connections no longer respond. The bus then
    /// cancels the handler, which could otherwise wait for its whole timeout.
    async fn wait_for_connection_loss(&self) -> StoreError {
        pending().await
    }

    /// Commits, and wakes the relay. It is an error if the transaction had already been aborted.
    async fn commit_transaction(&self, transaction: Self::Transaction) -> Result<(), StoreError>;

    /// Rolls back. An outage error tells the bus that the store caused the handler's failure.
    async fn rollback_transaction(&self, transaction: Self::Transaction) -> Result<(), StoreError>;
}
