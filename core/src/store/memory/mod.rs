//! Stores in this process, for tests.

mod blobs;
mod inbox;
mod outbox;
mod store;
mod tables;

pub use blobs::MemoryBlobs;
pub use inbox::{MemoryTransaction, MemoryWrites};
pub use store::MemoryStore;
