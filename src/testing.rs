#![doc = include_str!("../docs/test-harness.md")]

pub use surebus_core::testing::{Harness, Seen};

use crate::{BusBuilder, Error, Memory};

/// Starts a bus on a private memory broker, and records all of its activity.
///
/// This requires the single-threaded runtime that `#[tokio::test]` uses by default. Add
/// `start_paused = true`, unless the service uses a database or a socket.
pub async fn start<S: Send + Sync + 'static>(builder: BusBuilder<S>) -> Result<Harness, Error> {
    Harness::__on(builder, Memory::new()).await
}
