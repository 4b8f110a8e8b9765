use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::{
    error::StoreError,
    store::blob::{BlobEntry, BlobList, BlobStore},
};

/// An in-memory [`BlobStore`] for tests. Clones share one store.
#[derive(Clone, Default)]
pub struct MemoryBlobs(Arc<Mutex<State>>);

type Blobs = BTreeMap<String, (Bytes, SystemTime)>;

#[derive(Default)]
struct State {
    blobs: Blobs,
    is_down: bool,
}

impl MemoryBlobs {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The keys of all blobs, sorted.
    pub fn keys(&self) -> Vec<String> {
        self.0.lock().blobs.keys().cloned().collect()
    }

    /// Begins or ends an outage, during which every call fails as unavailable.
    pub fn set_down(&self, is_down: bool) {
        self.0.lock().is_down = is_down;
    }

    /// Moves every blob's write time back by `duration`, to test a retention without waiting for it.
    pub fn age(&self, duration: Duration) {
        for (_, stored_at) in self.0.lock().blobs.values_mut() {
            *stored_at = stored_at.checked_sub(duration).unwrap_or(SystemTime::UNIX_EPOCH);
        }
    }

    fn lock_if_available(&self) -> Result<MappedMutexGuard<'_, Blobs>, StoreError> {
        MutexGuard::try_map(self.0.lock(), |state| (!state.is_down).then_some(&mut state.blobs))
            .map_err(|_| {
                StoreError::unavailable("the memory blob store is down, by `set_down(true)`")
            })
    }
}

#[async_trait]
impl BlobStore for MemoryBlobs {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError> {
        self.lock_if_available()?.insert(key.to_owned(), (bytes, SystemTime::now()));
        Ok(())
    }

    async fn get(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>, StoreError> {
        Ok(self
            .lock_if_available()?
            .get(key)
            .map(|(bytes, _)| bytes.slice(..max_bytes.min(bytes.len()))))
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.lock_if_available()?.remove(key);
        Ok(())
    }

    fn list(&self, prefix: &str) -> BlobList<'_> {
        let entries: Vec<_> = match self.lock_if_available() {
            Ok(blobs) => blobs
                .iter()
                .filter(|(key, _)| key.starts_with(prefix))
                .map(|(key, &(_, stored_at))| Ok(BlobEntry { key: key.clone(), stored_at }))
                .collect(),
            Err(outage) => vec![Err(outage)],
        };
        stream::iter(entries).boxed()
    }
}

impl fmt::Debug for MemoryBlobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.keys()).finish()
    }
}
