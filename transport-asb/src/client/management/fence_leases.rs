//! The leases of the removal fences that this process has seen.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// By fence id, the time at which this process may lift that fence.
#[derive(Default)]
pub(crate) struct FenceLeases(Mutex<HashMap<String, Instant>>);

impl FenceLeases {
    /// Returns when the lease of `fence_id` expires, which is `duration` after the first call for it.
    pub(crate) fn get_or_start(&self, fence_id: &str, duration: Duration) -> Instant {
        *self.0.lock().entry(fence_id.to_owned()).or_insert_with(|| Instant::now() + duration)
    }
}
