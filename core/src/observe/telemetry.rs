use std::sync::Arc;

use super::{counters::BusCounters, metrics::BusMetrics, observer::Observer};

/// Where the components of one bus record what they do.
pub(crate) struct Telemetry {
    pub(crate) metrics: BusMetrics,
    pub(crate) counters: BusCounters,
    pub(crate) observer: Option<Arc<dyn Observer>>,
}

impl Telemetry {
    pub(crate) fn new(observer: Option<Arc<dyn Observer>>) -> Self {
        Self { metrics: BusMetrics::new(), counters: BusCounters::default(), observer }
    }
}
