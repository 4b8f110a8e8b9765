//! A blob store that records calls and injects faults.

use std::{ops::Deref, sync::Arc};

use parking_lot::Mutex;
use surebus::{
    ClaimCheck,
    store::{BlobList, BlobStore, Bytes, MemoryBlobs, StoreError, async_trait},
};

use super::{Job, wait_until};

/// The threshold of [`RecordingBlobStore::claim_check`].
pub(crate) const THRESHOLD: usize = 2000;

/// A job whose body is larger than [`THRESHOLD`].
pub(crate) fn large_job(n: u32) -> Job {
    Job { n, text: format!("large {n};").repeat(THRESHOLD / 4) }
}

/// Clones share their state.
#[derive(Clone, Default)]
pub(crate) struct RecordingBlobStore {
    blobs: MemoryBlobs,
    calls: Arc<Mutex<Vec<(&'static str, String)>>>,
    refused_operation: Arc<Mutex<&'static str>>,
}

impl RecordingBlobStore {
    pub(crate) fn claim_check(&self) -> ClaimCheck {
        ClaimCheck::new(self.clone()).threshold(THRESHOLD)
    }

    /// The keys that `operation` was called with, including calls that failed.
    pub(crate) fn calls(&self, operation: &str) -> Vec<String> {
        self.calls
            .lock()
            .iter()
            .filter(|call| call.0 == operation)
            .map(|call| call.1.clone())
            .collect()
    }

    /// Refuses later calls of `operation`, and of no other. An empty name refuses nothing.
    pub(crate) fn refuse(&self, operation: &'static str) {
        *self.refused_operation.lock() = operation;
    }

    pub(crate) fn bodies(&self) -> Vec<String> {
        self.keys().into_iter().filter(|key| key.ends_with(".bin")).collect()
    }

    pub(crate) fn pins(&self) -> Vec<String> {
        self.keys().into_iter().filter(|key| key.contains("/pins/")).collect()
    }

    pub(crate) async fn wait_for_pin_count(&self, count: usize) {
        wait_until(&format!("{count} pins"), || self.pins().len() == count).await;
    }

    fn record_call(&self, operation: &'static str, key: &str) -> Result<&MemoryBlobs, StoreError> {
        self.calls.lock().push((operation, key.to_owned()));
        if *self.refused_operation.lock() == operation {
            return Err(StoreError::refused(format!("injected refusal of {operation}")));
        }
        Ok(&self.blobs)
    }
}

impl Deref for RecordingBlobStore {
    type Target = MemoryBlobs;

    fn deref(&self) -> &MemoryBlobs {
        &self.blobs
    }
}

#[async_trait]
impl BlobStore for RecordingBlobStore {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError> {
        self.record_call("put", key)?.put(key, bytes).await
    }

    async fn get(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>, StoreError> {
        self.record_call("get", key)?.get(key, max_bytes).await
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.record_call("delete", key)?.delete(key).await
    }

    fn list(&self, prefix: &str) -> BlobList<'_> {
        self.blobs.list(prefix)
    }
}
