//! The contracts between the bus and a database, for authors of a store.
//!
//! A store holds rows and has no policy. The bus implements batching, backoff, renewal and timeouts, so
//! each call must be safe to cancel. All times are measured on the store's own clock, which is why the
//! calls take and return durations. The crate `surebus-integration-tests` checks an implementation
//! against these contracts.
//!
//! # Stability
//!
//! This module can change in a release that leaves the application API unchanged, and the changelog
//! then gives the upgrade steps.

mod base;
mod blob;
mod inbox;
mod memory;
mod outbox;

pub use async_trait::async_trait;
pub(crate) use base::validate_key;
pub use base::{MAX_KEY_BYTES, Store, StoreId};
pub use blob::{BlobEntry, BlobList, BlobStore};
pub use bytes::Bytes;
pub use inbox::{
    BeginOutcome, InboxKey, InboxResponse, InboxStore, Lease, LeaseOutcome, TransactionalStore,
};
pub use memory::{MemoryBlobs, MemoryStore, MemoryTransaction, MemoryWrites};
pub use outbox::{
    DeadRow, DueRow, FailedRows, NewRow, OutboxBacklog, OutboxRecord, OutboxStatus, OutboxStore,
    OutboxWriter, ReadLimit, RowFailure, RowId,
};

pub use crate::error::StoreError;
