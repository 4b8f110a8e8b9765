//! A store for tests.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use super::tables::Tables;
use crate::{
    error::StoreError,
    store::base::{Store, StoreId},
};

/// An in-memory inbox and outbox store, for tests. Clones share one store.
///
/// It uses tokio's clock, so it follows a paused clock.
#[derive(Clone, Default)]
pub struct MemoryStore {
    id: StoreId,
    pub(super) tables: Arc<Mutex<Tables>>,
    pub(super) commits: watch::Sender<()>,
}

impl MemoryStore {
    /// A new, empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Begins or ends an outage, during which every call that a bus makes fails.
    pub fn set_down(&self, is_down: bool) {
        self.tables.lock().is_down = is_down;
    }

    pub(super) fn lock_if_available(&self) -> Result<MutexGuard<'_, Tables>, StoreError> {
        let build_outage_error =
            || StoreError::unavailable("the memory store is down, by `set_down(true)`");
        Some(self.tables.lock()).filter(|tables| !tables.is_down).ok_or_else(build_outage_error)
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn id(&self) -> StoreId {
        self.id
    }

    async fn verify_schema(&self) -> Result<(), StoreError> {
        self.lock_if_available().map(drop)
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MemoryStore")
    }
}
