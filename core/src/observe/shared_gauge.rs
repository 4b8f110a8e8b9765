//! Gauges that several buses of one process report to.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
};

use metrics::{Gauge, Label};
use parking_lot::Mutex;

/// A recorder's address, a metric's name and its labels.
type Series = (usize, &'static str, Vec<Label>);

/// The value that each reporter last gave each series. A recorder keeps one value for a series and
/// cannot be read, so this is as global as the recorder is.
static VALUES: Mutex<BTreeMap<Series, BTreeMap<u64, f64>>> = Mutex::new(BTreeMap::new());
static NEXT_REPORTER_ID: AtomicU64 = AtomicU64::new(0);

/// One bus's part of a gauge, which shows the parts of all running buses combined.
pub(crate) struct SharedGauge {
    gauge: Gauge,
    series: Series,
    reporter_id: u64,
    combine: fn(f64, f64) -> f64,
}

impl SharedGauge {
    pub(super) fn new(
        name: &'static str,
        description: &'static str,
        labels: Vec<Label>,
        combine: fn(f64, f64) -> f64,
    ) -> Self {
        metrics::describe_gauge!(name, description);
        let recorder_address =
            metrics::with_recorder(|recorder| std::ptr::from_ref(recorder).addr());
        Self {
            gauge: metrics::gauge!(name, labels.clone()),
            series: (recorder_address, name, labels),
            reporter_id: NEXT_REPORTER_ID.fetch_add(1, Ordering::Relaxed),
            combine,
        }
    }

    /// Sets this bus's part. `None` removes it, and with no part left the gauge is 0.
    pub(crate) fn set(&self, value: Option<f64>) {
        let mut values = VALUES.lock();
        let parts = values.entry(self.series.clone()).or_default();
        match value {
            Some(value) => parts.insert(self.reporter_id, value),
            None => parts.remove(&self.reporter_id),
        };
        self.gauge.set(parts.values().copied().reduce(self.combine).unwrap_or(0.0));
        if parts.is_empty() {
            values.remove(&self.series);
        }
    }
}

impl Drop for SharedGauge {
    fn drop(&mut self) {
        self.set(None);
    }
}
