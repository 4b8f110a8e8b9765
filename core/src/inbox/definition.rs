//! An inbox and its options, as an application declares them.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::store::InboxStore;

/// A record of the messages that each handler has finished.
///
/// Pass it to a [bus](crate::BusBuilder::inbox) or an [endpoint](crate::Endpoint::inbox). A
/// [transactional handler](crate::Handler::transactional) commits the record with its own writes,
/// so its effect happens exactly once. Any other handler holds a lease while it runs, and runs
/// again if a crash, a timeout or an outage occurs between its effect and the record.
///
/// The response to a request is stored with its record, unencrypted, and is sent again if the
/// request is repeated.
#[derive(Clone)]
#[must_use]
pub struct Inbox {
    pub(super) store: Arc<dyn InboxStore>,
    pub(super) options: InboxOptions,
}

impl Inbox {
    /// An inbox in `store`, with the default options.
    pub fn new(store: impl InboxStore) -> Self {
        Self { store: Arc::new(store), options: InboxOptions::default() }
    }

    /// Replaces its options.
    pub fn options(self, options: InboxOptions) -> Self {
        Self { options, ..self }
    }
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("options", &self.options).finish_non_exhaustive()
    }
}

/// The options of an [`Inbox`]. Fill in the rest with `..Default::default()`, as more may be added.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct InboxOptions {
    /// How long the record of a finished message is kept. The default is 7 days.
    #[serde(with = "humantime_serde")]
    pub retention: Duration,
    /// How often expired records are removed. The default is 6 hours.
    #[serde(with = "humantime_serde")]
    pub purge_interval: Duration,
    /// The duration of a handler's lease, which is how long it stays held after its process
    /// crashes. It is renewed while the handler runs. The default is 30 seconds.
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    /// The largest response body that is stored for a repeated request, up to 1 MiB. The default is
    /// 64 KiB, and 0 keeps every body out of the store.
    pub max_response_bytes: usize,
}

impl Default for InboxOptions {
    fn default() -> Self {
        Self {
            retention: Duration::from_hours(7 * 24),
            purge_interval: Duration::from_hours(6),
            lease: Duration::from_secs(30),
            max_response_bytes: 64 << 10,
        }
    }
}
