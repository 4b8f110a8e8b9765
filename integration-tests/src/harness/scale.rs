//! Helpers for the cases that send many messages.

use std::collections::HashSet;

use parking_lot::Mutex;

/// Returns `full` if `SUREBUS_TEST_FULL` is set, and otherwise `quick`.
pub(crate) fn select_by_scale<T>(quick: T, full: T) -> T {
    if std::env::var_os("SUREBUS_TEST_FULL").is_some() { full } else { quick }
}

/// The distinct ids that handlers have seen.
#[derive(Default)]
pub(crate) struct SeenIds(Mutex<HashSet<u32>>);

impl SeenIds {
    pub(crate) fn add(&self, id: u32) {
        self.0.lock().insert(id);
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }
}
