//! Reuses the connection of one handler's transaction for the next, without returning it to the
//! pool.
//!
//! sqlx's pool pings a connection on release, and again on acquisition. Under load, those pings are
//! two of the six round trips for a message.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{dialect::Dialect, session::Session};

/// How long a connection stays in the cache before it returns to the pool.
const MAX_IDLE_DURATION: Duration = Duration::from_millis(2);
/// A connection that was acquired this long ago is not cached, since other tasks may be waiting for
/// the pool.
const MAX_CHECKOUT_DURATION: Duration = Duration::from_millis(50);

type CacheEntry<DB> = Mutex<Option<Session<DB>>>;

pub(crate) struct ConnectionCache<DB: Dialect>(Mutex<Vec<Weak<CacheEntry<DB>>>>);

impl<DB: Dialect> ConnectionCache<DB> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    /// Caches `session` for [`MAX_IDLE_DURATION`]. A spawned task owns it for that time, so that no
    /// connection outlives the runtime.
    pub(crate) fn put(&self, session: Session<DB>) {
        if session.acquired_at.elapsed() < MAX_CHECKOUT_DURATION {
            let entry = Arc::new(Mutex::new(Some(session)));
            self.0.lock().push(Arc::downgrade(&entry));
            tokio::spawn(async move {
                sleep(MAX_IDLE_DURATION).await;
                drop(entry);
            });
        }
    }

    pub(crate) fn take(&self) -> Option<Session<DB>> {
        let mut entries = self.0.lock();
        std::iter::from_fn(|| entries.pop()).find_map(|entry| entry.upgrade()?.lock().take())
    }
}
