//! What a bus reports about itself: health, counters, metrics and spans. None of it contains a payload.

mod counters;
mod finding;
mod health;
mod metrics;
mod observer;
mod propagation;
mod registry;
mod shared_gauge;
pub(crate) mod spans;
mod telemetry;

pub(crate) use counters::BusCounters;
pub use finding::{Finding, Severity};
pub use health::{Counters, EndpointHealth, EndpointState, Flow, Health, Phase};
pub(crate) use metrics::{BusMetrics, HandlerMetrics, OutboxMetrics};
pub(crate) use observer::{AttemptEvent, Observer};
pub(crate) use propagation::{TRACE_HEADERS, inject_trace_context, link_to_origin};
pub(crate) use registry::{EndpointReporter, HealthRegistry, ProblemGuard};
pub(crate) use telemetry::Telemetry;
