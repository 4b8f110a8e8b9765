use std::{fmt, str::FromStr, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::base::Store;
use crate::error::{Error, StoreError};

/// The identity of an outbox row. Its text, such as `17-9f3a2c4d5e6f7a8b`, parses and serializes.
///
/// After a failover or a restore, a database can give a sequence number to a second row. A store acts
/// on a row only if both fields match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RowId {
    /// The row's position in the order of writing.
    pub sequence: i64,
    /// A value that never changes, and differs between rows that had the same `sequence`.
    pub fingerprint: i64,
}

impl fmt::Display for RowId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}", self.sequence, self.fingerprint)
    }
}

impl FromStr for RowId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let id = text.rsplit_once('-').and_then(|(sequence, fingerprint)| {
            let fingerprint = u64::from_str_radix(fingerprint, 16).ok()?.cast_signed();
            Some(Self { sequence: sequence.parse().ok()?, fingerprint })
        });
        id.ok_or_else(|| {
            Error::Config(format!(
                "{text:?} is not a row id such as `17-9f3a2c4d5e6f7a8b`; copy the whole `row` from \
                 `surebus outbox list`"
            ))
        })
    }
}

impl TryFrom<String> for RowId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<RowId> for String {
    fn from(id: RowId) -> Self {
        id.to_string()
    }
}

/// A message as an outbox stores it. A store returns every field unchanged.
#[derive(Clone, PartialEq, Eq)]
pub struct OutboxRecord {
    /// The message's id.
    pub message_id: String,
    /// The destination, such as `endpoint:billing` or `topic:orders`.
    pub destination: String,
    /// The rows of one key are sent in the order of their sequence numbers, unless they are scheduled.
    pub key: Option<String>,
    /// Its type, headers and other properties, as versioned JSON.
    pub envelope: String,
    /// The serialized message.
    pub body: Bytes,
}

impl OutboxRecord {
    /// The bytes that it counts against a [`ReadLimit`].
    pub fn size(&self) -> usize {
        self.envelope.len() + self.body.len()
    }
}

impl fmt::Debug for OutboxRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutboxRecord")
            .field("message_id", &self.message_id)
            .field("destination", &self.destination)
            .finish_non_exhaustive()
    }
}

/// A row to insert. The store gives it a higher sequence number than every earlier row.
#[derive(Clone, Debug)]
pub struct NewRow {
    /// The message.
    pub record: OutboxRecord,
    /// How long until it is due. Unless this is zero, the row is *scheduled*: it never blocks a row of
    /// its key, and is never blocked.
    pub delay: Duration,
    /// The cancellation token, for [`OutboxStore::cancel_row`].
    pub ticket: Option<i64>,
}

/// A row to send.
#[derive(Clone, Debug)]
pub struct DueRow {
    /// The row's id.
    pub id: RowId,
    /// The message.
    pub record: OutboxRecord,
    /// From its last [`RowFailure`], or 0.
    pub attempts: u32,
    /// From its last [`RowFailure`].
    pub pending_handlers: Option<String>,
    /// Whether it has a key and is not [scheduled](NewRow::delay).
    pub is_ordered: bool,
}

/// A failed attempt to send a row.
#[derive(Clone, Debug)]
pub struct RowFailure {
    /// The row's id.
    pub id: RowId,
    /// The row's number of failed attempts so far.
    pub attempts: u32,
    /// The cause, without a NUL character.
    pub error: String,
    /// The handlers that have not finished the message, on a non-durable transport.
    pub pending_handlers: Option<String>,
    /// How long until it is due again. With `None`, it is dead.
    pub retry_in: Option<Duration>,
}

/// A row that has exhausted its attempts. It stays until it is retried or purged, and blocks its key
/// unless it is scheduled.
#[derive(Clone, Debug)]
pub struct DeadRow {
    /// The row's id.
    pub number: RowId,
    /// The message.
    pub record: OutboxRecord,
    /// How many attempts it had.
    pub attempts: u32,
    /// The error of the last attempt.
    pub error: String,
    /// How long ago it was first due.
    pub age: Duration,
}

/// How many rows an outbox has in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct OutboxStatus {
    /// Rows that are being sent, or are waiting for a retry.
    pub waiting: u64,
    /// Rows whose delay has not ended.
    pub scheduled: u64,
    /// Rows that are blocked by a failed row of their key.
    pub blocked: u64,
    /// Rows that have exhausted their attempts.
    pub dead: u64,
    /// Rows that were sent, and have not been purged yet.
    pub sent: u64,
}

/// What [`Outbox::diagnose`](crate::Outbox::diagnose) needs to know about the unsent rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OutboxBacklog {
    /// The dead rows, if there are any.
    pub dead: Option<FailedRows>,
    /// The rows whose last attempt failed, and that the relay will retry.
    pub failed: Option<FailedRows>,
    /// About how long the oldest ready row has been due, and its destination.
    pub max_wait: Option<(Duration, String)>,
    /// Whether a relay holds an unexpired lease.
    pub is_leased: bool,
}

/// A count of rows that have had a [`RowFailure`], and one of them as an example.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailedRows {
    /// How many there are, up to [`MAX_COUNT`](Self::MAX_COUNT).
    pub count: u64,
    /// The example's destination.
    pub destination: String,
    /// The example's key, if it is [ordered](DueRow::is_ordered).
    pub blocked_key: Option<String>,
    /// The example's last error.
    pub error: String,
}

impl FailedRows {
    /// Counting stops here, to bound its cost.
    pub const MAX_COUNT: u64 = 1000;
}

/// The limits of one read.
#[derive(Clone, Copy, Debug)]
pub struct ReadLimit {
    /// The maximum number of rows.
    pub rows: u32,
    /// No further row is read once the total of their [sizes](OutboxRecord::size) reaches about this.
    pub bytes: usize,
}

/// The storage of an [`Outbox`](crate::Outbox)'s rows.
///
/// Every call affects only the rows of one `bus`. A row is *ready* if it is due, is neither sent nor
/// dead, and is not blocked. An [ordered](DueRow::is_ordered) row is blocked while another ordered row
/// of its key has had a [`RowFailure`] and is unsent. Readiness comes from each row's state: a row may
/// commit after one with a higher sequence number. A [`RowId`] that matches no row is ignored.
#[async_trait]
pub trait OutboxStore: Store {
    /// The names of the buses that have rows or a registered broker here.
    async fn list_buses(&self) -> Result<Vec<String>, StoreError>;

    /// Adds a row durably, in a transaction of its own, and wakes the relay.
    async fn insert_row(&self, bus: &str, row: NewRow) -> Result<(), StoreError>;

    /// Removes the row whose cancellation token is `ticket`, unless the relay has already attempted it.
    async fn cancel_row(&self, bus: &str, ticket: i64) -> Result<(), StoreError>;

    /// Calls `wake.notify_one()` once it is listening, and then whenever rows may have been committed.
    /// It returns only if it fails.
    async fn watch_commits(&self, bus: &str, wake: &Notify) -> StoreError;

    /// Leases all the rows of `bus` to `owner` for `duration`, unless another owner holds an unexpired
    /// lease. Returns whether the lease was acquired.
    async fn acquire_relay_lease(
        &self,
        bus: &str,
        owner: i64,
        duration: Duration,
    ) -> Result<bool, StoreError>;

    /// Ends the lease, if it is this owner's.
    async fn release_relay_lease(&self, bus: &str, owner: i64) -> Result<(), StoreError>;

    /// Returns the time until [`fetch_due_rows`](Self::fetch_due_rows) has work, or `None` if it has
    /// none until another call changes a row.
    async fn fetch_next_due_delay(
        &self,
        bus: &str,
        except: &[RowId],
    ) -> Result<Option<Duration>, StoreError>;

    /// Returns ready rows other than those in `except`, in sequence order within each key.
    ///
    /// It may return no row while it marks rows as blocked, provided that each call makes progress.
    async fn fetch_due_rows(
        &self,
        bus: &str,
        except: &[RowId],
        limit: ReadLimit,
    ) -> Result<Vec<DueRow>, StoreError>;

    /// Marks the rows in `sent` as sent, regardless of `owner`. Records `failures` only if no other
    /// owner has acquired the lease.
    async fn record_results(
        &self,
        bus: &str,
        owner: i64,
        sent: &[RowId],
        failures: &[RowFailure],
    ) -> Result<(), StoreError>;

    /// Removes up to `limit` rows that were sent over `age` ago, and no others. Returns their count.
    async fn purge_sent(&self, bus: &str, age: Duration, limit: u32) -> Result<u64, StoreError>;

    /// Counts the rows.
    async fn fetch_status(&self, bus: &str) -> Result<OutboxStatus, StoreError>;

    /// Returns about how long the oldest unsent row has been due. It is called often, so it must be
    /// cheap.
    async fn fetch_oldest_age(&self, bus: &str) -> Result<Option<Duration>, StoreError>;

    /// Returns dead rows with sequence numbers above `after`, in sequence order.
    async fn fetch_dead_rows(
        &self,
        bus: &str,
        after: i64,
        limit: ReadLimit,
    ) -> Result<Vec<DeadRow>, StoreError>;

    /// Makes the dead rows among `ids` due again, and resets their attempts to 0. Returns their count.
    async fn retry_dead_rows(&self, bus: &str, ids: &[RowId]) -> Result<u64, StoreError>;

    /// Removes the dead rows among `ids`, which unblocks their keys. Returns their count.
    async fn discard_dead_rows(&self, bus: &str, ids: &[RowId]) -> Result<u64, StoreError>;

    /// Summarizes the stuck rows. Every bus calls this every few seconds, so it must be cheap.
    async fn inspect_backlog(&self, bus: &str) -> Result<OutboxBacklog, StoreError>;

    /// The text that [`swap_broker`](Self::swap_broker) last stored.
    async fn fetch_broker(&self, bus: &str) -> Result<Option<String>, StoreError>;

    /// Atomically stores `broker` if the current text equals `expected`. Returns whether it did.
    async fn swap_broker(
        &self,
        bus: &str,
        expected: Option<&str>,
        broker: &str,
    ) -> Result<bool, StoreError>;

    /// Deletes the text that [`swap_broker`](Self::swap_broker) stored. Succeeds if there is none.
    async fn delete_broker(&self, bus: &str) -> Result<(), StoreError>;

    /// For the test harness: the scheduled rows that have had no attempt, each with its remaining delay.
    async fn fetch_scheduled_rows(&self, bus: &str) -> Result<Vec<NewRow>, StoreError>;

    /// For the test harness, which is about to advance tokio's clock by `duration`: makes each row that
    /// waits for a delay or a backoff due that much sooner. A store on tokio's clock does nothing.
    async fn advance_due_times(&self, bus: &str, duration: Duration) -> Result<(), StoreError>;
}

/// A store that can add outbox rows [within](crate::Bus::within) a transaction of the application's.
#[async_trait]
pub trait OutboxWriter: Store + Clone {
    /// What the application runs its own statements on.
    type Connection: Send + 'static;

    /// Adds `rows` in their order, to be sent if the connection's transaction commits.
    async fn write_rows(
        &self,
        connection: &mut Self::Connection,
        bus: &str,
        rows: &[NewRow],
    ) -> Result<(), StoreError>;
}
