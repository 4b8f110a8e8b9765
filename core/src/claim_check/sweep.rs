//! Enforces the retention, using only ages and pins. A key that it cannot parse is never deleted.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    config::ClaimCheck,
    key::{self, Blob, PIN_PREFIX, Pin, PinKind, ROOT_PREFIX},
    runtime::ClaimCheckRuntime,
};
use crate::{
    error::StoreError,
    store::{BlobEntry, BlobList},
};

const MAX_SWEEP_INTERVAL: Duration = Duration::from_secs(60 * 60);

/// How long a consumed marker is kept if no retention is configured. During this time, a duplicate
/// of the consumed message is recognized.
const DEFAULT_MARKER_RETENTION: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// The maximum number of expired blobs that are checked against one listing of the pins.
const BATCH_SIZE: usize = 10_000;
const MAX_CONCURRENT_DELETES: usize = 16;

impl ClaimCheck {
    /// Deletes everything that is older than the [retention](Self::retention), and returns the
    /// number of deleted bodies.
    ///
    /// A bus does this automatically, at least once an hour. Concurrent sweeps are safe.
    pub async fn sweep(&self) -> Result<u64, StoreError> {
        self.validate().map_err(|error| StoreError::refused(error.to_string()))?;
        let (mut entries, mut expired, mut deleted_count) =
            (self.store.list(ROOT_PREFIX), HashSet::new(), 0);
        while let Some(BlobEntry { key, stored_at }) = self.read_next_entry(&mut entries).await? {
            if let Some(blob) = Blob::parse(&key).filter(|_| self.has_expired(stored_at)) {
                expired.insert(blob);
            } else if self.is_expired_pin_or_marker(&key, stored_at) {
                self.call_store(self.store.delete(&key)).await?;
            }
            if expired.len() == BATCH_SIZE {
                deleted_count += self.delete_unpinned(std::mem::take(&mut expired)).await?;
            }
        }
        deleted_count += self.delete_unpinned(expired).await?;
        // A put that is older than `timeout` has been abandoned.
        self.call_store(self.store.delete_incomplete_puts(ROOT_PREFIX, self.timeout)).await?;
        Ok(deleted_count)
    }

    async fn delete_unpinned(&self, mut blobs: HashSet<Blob>) -> Result<u64, StoreError> {
        // A listing is not a snapshot: it can miss both pins of a message that replaces its pin.
        for _ in 0..2 {
            if blobs.is_empty() {
                return Ok(0);
            }
            let mut pins = self.store.list(PIN_PREFIX);
            while let Some(entry) = self.read_next_entry(&mut pins).await? {
                if let Some(pin) = Pin::parse(&entry.key).filter(|pin| self.is_pin_active(*pin)) {
                    blobs.remove(&pin.blob);
                }
            }
        }
        let count = blobs.len() as u64;
        let delete =
            |blob: Blob| async move { self.call_store(self.store.delete(&blob.key())).await };
        stream::iter(blobs).map(Ok).try_for_each_concurrent(MAX_CONCURRENT_DELETES, delete).await?;
        Ok(count)
    }

    async fn read_next_entry(
        &self,
        list: &mut BlobList<'_>,
    ) -> Result<Option<BlobEntry>, StoreError> {
        self.call_store(list.try_next()).await
    }

    /// Whether `key` is a pin or a consumed marker that has expired.
    fn is_expired_pin_or_marker(&self, key: &str, stored_at: SystemTime) -> bool {
        match Pin::parse(key) {
            Some(pin) => !self.is_pin_active(pin),
            None => {
                key::is_consumed_marker(key)
                    && is_older_than(stored_at, self.retention.unwrap_or(DEFAULT_MARKER_RETENTION))
            }
        }
    }

    fn is_pin_active(&self, pin: Pin) -> bool {
        !matches!(pin.kind, PinKind::Timestamp(time) if self.has_expired(time))
    }

    fn has_expired(&self, time: SystemTime) -> bool {
        self.retention.is_some_and(|retention| is_older_than(time, retention))
    }
}

fn is_older_than(time: SystemTime, age: Duration) -> bool {
    time.elapsed().is_ok_and(|elapsed| elapsed > age)
}

impl ClaimCheckRuntime {
    /// Sweeps periodically and never returns, if this bus is configured to delete blobs.
    pub(super) async fn run_sweep_loop(&self) {
        let options = &self.options;
        if options.retention.is_none() && !options.delete_after_consume {
            return;
        }
        let interval = options
            .retention
            .map_or(MAX_SWEEP_INTERVAL, |retention| MAX_SWEEP_INTERVAL.min(retention / 4));
        loop {
            match options.sweep().await {
                Ok(deleted_count) => self.telemetry.counters.blobs_swept.add(deleted_count),
                Err(error) => {
                    tracing::warn!(error = ?error.to_string(), "cannot sweep the claim check's store")
                }
            }
            tokio::time::sleep(interval).await;
        }
    }
}
