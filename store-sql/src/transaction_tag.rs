//! Identifies a handler's transaction on the server, so that another connection can terminate it.

use std::hash::{BuildHasher, RandomState};

/// The random identifier of a transaction. Both fields have 31 bits.
#[derive(Clone, Copy)]
pub struct TransactionTag(pub u64, pub u64);

impl TransactionTag {
    pub(crate) fn generate() -> Self {
        let bits = RandomState::new().hash_one(());
        Self(bits >> 33, bits & 0x7fff_ffff)
    }
}

/// The state of the server process of a transaction whose client received no response.
pub enum BackendState {
    Running,
    WaitingForLock,
    /// The process was waiting for the client, or the transaction no longer existed.
    Disconnected,
}
