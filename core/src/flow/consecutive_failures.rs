use std::sync::atomic::{AtomicU32, Ordering};

/// A count of consecutive failures. Only a success resets it, so a circuit breaker that another
/// handler's probe has closed opens again on its next failure.
#[derive(Default)]
pub(crate) struct ConsecutiveFailures(AtomicU32);

impl ConsecutiveFailures {
    pub(crate) fn reset(&self) {
        // Reading first keeps healthy workers from writing to a shared cache line.
        if self.0.load(Ordering::Relaxed) != 0 {
            self.0.store(0, Ordering::Relaxed);
        }
    }

    /// Returns the new count.
    pub(crate) fn increment(&self) -> u32 {
        self.0.fetch_add(1, Ordering::Relaxed).saturating_add(1)
    }
}
