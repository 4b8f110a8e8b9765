//! What all stores have in common.

use std::{
    any::Any,
    sync::atomic::{AtomicU64, Ordering},
};

use async_trait::async_trait;

use crate::error::StoreError;

/// The maximum length in bytes of an id or a key that is passed to a store. None contains a NUL
/// character.
pub const MAX_KEY_BYTES: usize = 1024;

/// The identity of a [`Store`] within this process. Each call of `default()` returns a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StoreId(u64);

impl Default for StoreId {
    fn default() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }
}

/// What the stores of an inbox and an outbox have in common.
#[async_trait]
pub trait Store: Any + Send + Sync {
    /// The identity that this value shares with its clones. Stores with one id can share a transaction.
    fn id(&self) -> StoreId;

    /// Checks that the store is reachable and has its tables. A bus does not start if a table is
    /// missing.
    async fn verify_schema(&self) -> Result<(), StoreError>;
}

/// Checks that a store can hold `value`, which is the message's `field`.
pub(crate) fn validate_key(field: &str, value: &str) -> Result<(), String> {
    match value.len() {
        size if size > MAX_KEY_BYTES => Err(format!(
            "the message's {field} of {size} bytes is over a store's limit of {MAX_KEY_BYTES}; use a \
             shorter one"
        )),
        _ if value.contains('\0') => Err(format!(
            "the message's {field} contains a NUL character, which a store cannot hold; remove it"
        )),
        _ => Ok(()),
    }
}
