//! Deletes expired rows in small batches, so that no database lock is held for long.

use std::time::Duration;

use super::timeout::call_store;
use crate::error::StoreError;

const PURGE_BATCH_SIZE: u32 = 1000;

/// Purges every `interval` and never returns. The first purge is immediate, since a process may
/// exit before `interval` has elapsed. `purge` takes the maximum number of rows to delete, and
/// returns the number that it deleted.
pub(crate) async fn run_store_purge_loop<F: Future<Output = Result<u64, StoreError>>>(
    store_name: &str,
    interval: Duration,
    purge: impl Fn(u32) -> F,
) {
    loop {
        match call_store(purge(PURGE_BATCH_SIZE)).await {
            Ok(removed_count) if removed_count >= u64::from(PURGE_BATCH_SIZE) => {
                tokio::task::yield_now().await;
                continue;
            }
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(error = ?error.to_string(), "cannot purge the {store_name}")
            }
        }
        tokio::time::sleep(interval).await;
    }
}
