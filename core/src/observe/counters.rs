//! The live values behind [`Counters`].

use std::sync::atomic::{AtomicU64, Ordering};

use super::{health::Counters, metrics::register_counter};

pub(crate) struct EventCounter(AtomicU64, ::metrics::Counter);

impl EventCounter {
    pub(crate) fn increment(&self) {
        self.add(1);
    }

    pub(crate) fn add(&self, count: u64) {
        self.0.fetch_add(count, Ordering::Relaxed);
        self.1.increment(count);
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// The atomic counters of which [`Counters`] is a snapshot.
pub(crate) struct BusCounters {
    pub(crate) unrouted: EventCounter,
    pub(crate) ignored: EventCounter,
    pub(crate) lost_faults: EventCounter,
    pub(crate) lost_replies: EventCounter,
    pub(crate) late_replies: EventCounter,
    pub(crate) stale_deliveries: EventCounter,
    pub(crate) duplicates: EventCounter,
    pub(crate) offloaded: EventCounter,
    pub(crate) blobs_swept: EventCounter,
    pub(crate) blobs_left: EventCounter,
}

impl Default for BusCounters {
    fn default() -> Self {
        let create_counter = |name, description| {
            EventCounter(AtomicU64::new(0), register_counter(name, description, &[]))
        };
        Self {
            unrouted: create_counter("surebus_unrouted_total", "Publishes with no subscriber"),
            ignored: create_counter("surebus_ignored_total", "Messages of an ignored type"),
            lost_faults: create_counter(
                "surebus_lost_faults_total",
                "Faults that could not be sent",
            ),
            lost_replies: create_counter(
                "surebus_lost_replies_total",
                "Replies that could not be sent",
            ),
            late_replies: create_counter(
                "surebus_late_replies_total",
                "Replies that arrived after their timeout",
            ),
            stale_deliveries: create_counter(
                "surebus_stale_deliveries_total",
                "Deliveries that the broker requeued before settlement",
            ),
            duplicates: create_counter(
                "surebus_duplicates_total",
                "Duplicate deliveries that were not handled again",
            ),
            offloaded: create_counter(
                "surebus_offloaded_total",
                "Bodies stored in the claim check",
            ),
            blobs_swept: create_counter(
                "surebus_blobs_swept_total",
                "Bodies deleted after their retention",
            ),
            blobs_left: create_counter(
                "surebus_blobs_left_total",
                "Bodies that could not be deleted",
            ),
        }
    }
}

impl BusCounters {
    pub(crate) fn snapshot(&self) -> Counters {
        Counters {
            unrouted: self.unrouted.get(),
            ignored: self.ignored.get(),
            lost_faults: self.lost_faults.get(),
            lost_replies: self.lost_replies.get(),
            late_replies: self.late_replies.get(),
            stale_deliveries: self.stale_deliveries.get(),
            duplicates: self.duplicates.get(),
            offloaded: self.offloaded.get(),
            blobs_swept: self.blobs_swept.get(),
            blobs_left: self.blobs_left.get(),
        }
    }
}
