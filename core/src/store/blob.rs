use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use crate::error::StoreError;

/// The result of [`BlobStore::list`]: a boxed `Stream` of the crate `futures`.
pub type BlobList<'a> = BoxStream<'a, Result<BlobEntry, StoreError>>;

/// The storage of a [`ClaimCheck`](crate::ClaimCheck)'s blobs.
///
/// The bus generates every key from lower-case letters, digits, `-`, `.` and `/`, and never passes
/// unvalidated input. It also verifies what it reads, and puts a timeout on every call, so each must be
/// safe to cancel. `blob_store_contract!` in the crate `surebus-integration-tests` checks an
/// implementation.
#[async_trait]
pub trait BlobStore: Send + Sync + 'static {
    /// Stores `bytes`, which may be empty, and replaces any existing blob at `key`.
    ///
    /// Once it returns, the blob survives a power failure and is visible to every reader. No reader
    /// ever sees a partial blob.
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError>;

    /// Returns the blob at `key`, truncated to `max_bytes`.
    ///
    /// `None` parks a message, so it must mean that the store is available and the blob does not exist.
    async fn get(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>, StoreError>;

    /// Deletes the blob at `key`. Succeeds if there is none.
    async fn delete(&self, key: &str) -> Result<(), StoreError>;

    /// Lists every blob whose key starts with `prefix`, which ends in `/`, at any depth and in any
    /// order.
    ///
    /// Only blobs that are stored or deleted during the listing may be omitted.
    fn list(&self, prefix: &str) -> BlobList<'_>;

    /// Deletes what interrupted puts left under `prefix`, which `list` does not show, if it was last
    /// written more than `min_age` ago. Every sweep calls this.
    async fn delete_incomplete_puts(
        &self,
        prefix: &str,
        min_age: Duration,
    ) -> Result<(), StoreError> {
        let _ = (prefix, min_age);
        Ok(())
    }
}

/// One blob in a [`BlobList`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlobEntry {
    /// The blob's full key.
    pub key: String,
    /// When the blob was last written.
    pub stored_at: SystemTime,
}

#[async_trait]
impl<T: BlobStore + ?Sized> BlobStore for Arc<T> {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError> {
        T::put(self, key, bytes).await
    }

    async fn get(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>, StoreError> {
        T::get(self, key, max_bytes).await
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        T::delete(self, key).await
    }

    fn list(&self, prefix: &str) -> BlobList<'_> {
        T::list(self, prefix)
    }

    async fn delete_incomplete_puts(
        &self,
        prefix: &str,
        min_age: Duration,
    ) -> Result<(), StoreError> {
        T::delete_incomplete_puts(self, prefix, min_age).await
    }
}
