use tokio_util::sync::CancellationToken;

/// The two stages of a bus's shutdown. Clones share the tokens.
#[derive(Clone, Default)]
pub(crate) struct Shutdown {
    /// Cancelled when the shutdown begins: start no new work, and finish the running work.
    pub(crate) draining: CancellationToken,
    /// Cancelled when `drain_timeout` has passed: cancel the running work.
    pub(crate) aborting: CancellationToken,
}
