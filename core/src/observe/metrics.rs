//! The metrics. They are registered as a bus starts, and labelled only with names from its
//! configuration, so nothing on the wire can add a series.

use std::{
    cell::Cell,
    time::{Duration, SystemTime},
};

use metrics::{Counter, Gauge, Histogram, IntoF64, Label, Unit};
use tokio::time::Instant;

use super::{
    health::{EndpointHealth, EndpointState, Flow},
    shared_gauge::SharedGauge,
};
use crate::{
    message::{Envelope, Name, header_names},
    policy::MAX_DELAY,
};

type Labels<'a> = &'a [(&'static str, &'a str)];

fn build_labels(labels: Labels<'_>) -> Vec<Label> {
    labels.iter().map(|&(name, value)| Label::new(name, value.to_owned())).collect()
}

pub(crate) fn register_counter(
    name: &'static str,
    description: &'static str,
    labels: Labels<'_>,
) -> Counter {
    metrics::describe_counter!(name, description);
    metrics::counter!(name, build_labels(labels))
}

fn register_gauge(name: &'static str, description: &'static str, labels: Labels<'_>) -> Gauge {
    metrics::describe_gauge!(name, description);
    metrics::gauge!(name, build_labels(labels))
}

fn register_histogram(
    name: &'static str,
    description: &'static str,
    labels: Labels<'_>,
) -> Histogram {
    metrics::describe_histogram!(name, Unit::Seconds, description);
    metrics::histogram!(name, build_labels(labels))
}

pub(crate) struct BusMetrics {
    /// Whether a metrics recorder is installed. If not, no clock is read for metrics.
    pub(crate) has_recorder: bool,
    pub(crate) sent: Counter,
    pub(crate) can_send: SharedGauge,
    send_duration: Histogram,
}

impl BusMetrics {
    pub(crate) fn new() -> Self {
        /// A histogram converts a value only if it has a recorder.
        struct Probe<'a>(&'a Cell<bool>);

        impl IntoF64 for Probe<'_> {
            fn into_f64(self) -> f64 {
                self.0.set(true);
                0.0
            }
        }

        let send_duration =
            register_histogram("surebus_send_seconds", "How long a single send took", &[]);
        let has_recorder = Cell::new(false);
        send_duration.record_many(Probe(&has_recorder), 0);
        Self {
            has_recorder: has_recorder.get(),
            sent: register_counter("surebus_sent_total", "Messages that the broker confirmed", &[]),
            can_send: SharedGauge::new(
                "surebus_can_send",
                "1 while the broker accepts sends",
                Vec::new(),
                f64::min,
            ),
            send_duration,
        }
    }

    /// Returns the current time, if a recorder is installed.
    pub(crate) fn start_timer(&self) -> Option<Instant> {
        self.has_recorder.then(Instant::now)
    }

    pub(crate) fn record_send_duration(&self, started_at: Option<Instant>) {
        started_at.inspect(|started_at| self.send_duration.record(started_at.elapsed()));
    }

    /// Sets the time from which queue time is measured, unless the message already has it.
    pub(crate) fn set_ready_at_header(&self, envelope: &mut Envelope, delay: Duration) {
        if self.has_recorder
            && !envelope.headers.contains_key(header_names::READY_AT)
            && let Some(ready_at) = SystemTime::now().checked_add(delay.min(MAX_DELAY))
        {
            envelope.set_time_header(header_names::READY_AT, ready_at);
        }
    }
}

pub(crate) struct EndpointMetrics {
    pub(crate) redelivered: Counter,
    pub(crate) parked: Counter,
    pub(crate) skipped: Counter,
    pub(crate) trips: Counter,
    queue_time: Histogram,
    consuming: SharedGauge,
    held_keys: SharedGauge,
    flows: [(Flow, SharedGauge); 4],
}

pub(crate) struct HandlerMetrics {
    pub(crate) handled: Counter,
    pub(crate) failed: Counter,
    pub(crate) retried: Counter,
    pub(crate) duration: Histogram,
}

impl HandlerMetrics {
    pub(crate) fn new(endpoint: &Name, handler: &str) -> Self {
        let labels = &[("endpoint", endpoint.as_str()), ("handler", handler)];
        Self {
            handled: register_counter(
                "surebus_handled_total",
                "Messages that a handler finished",
                labels,
            ),
            failed: register_counter(
                "surebus_failed_attempts_total",
                "Attempts that failed",
                labels,
            ),
            retried: register_counter("surebus_retried_total", "Attempts after the first", labels),
            duration: register_histogram(
                "surebus_handler_seconds",
                "How long an attempt took",
                labels,
            ),
        }
    }
}

impl EndpointMetrics {
    pub(crate) fn new(endpoint: &Name) -> Self {
        let endpoint_label = ("endpoint", endpoint.as_str());
        let flows = [
            (Flow::Open, "open"),
            (Flow::Paused, "paused"),
            (Flow::CoolingDown, "cooling_down"),
            (Flow::Probing, "probing"),
        ];
        let description = "1 for the endpoint's current flow state";
        let flows = flows.map(|(flow, name)| {
            let combine = if flow == Flow::Open { f64::min } else { f64::max };
            (
                flow,
                SharedGauge::new(
                    "surebus_flow",
                    description,
                    build_labels(&[endpoint_label, ("flow", name)]),
                    combine,
                ),
            )
        });
        Self {
            redelivered: register_counter(
                "surebus_redelivered_total",
                "Failed messages scheduled for redelivery",
                &[endpoint_label],
            ),
            parked: register_counter(
                "surebus_parked_total",
                "Messages parked as errors",
                &[endpoint_label],
            ),
            skipped: register_counter(
                "surebus_skipped_total",
                "Messages parked as skipped",
                &[endpoint_label],
            ),
            trips: register_counter(
                "surebus_trips_total",
                "Pauses by a circuit breaker, the kill switch or a store outage",
                &[endpoint_label],
            ),
            queue_time: register_histogram(
                "surebus_queue_seconds",
                "How long a message waited",
                &[endpoint_label],
            ),
            consuming: SharedGauge::new(
                "surebus_consuming",
                "1 while the endpoint is connected to its queue",
                build_labels(&[endpoint_label]),
                f64::min,
            ),
            held_keys: SharedGauge::new(
                "surebus_held_keys",
                "Keys whose first message keeps failing",
                build_labels(&[endpoint_label]),
                std::ops::Add::add,
            ),
            flows,
        }
    }

    pub(crate) fn record_queue_time(&self, envelope: &Envelope) {
        if let Some(ready_at) = envelope.time_header(header_names::READY_AT) {
            self.queue_time.record(ready_at.elapsed().unwrap_or_default());
        }
    }

    pub(crate) fn update_gauges(&self, health: &EndpointHealth) {
        let if_running = |value: f64| (health.state != EndpointState::Stopped).then_some(value);
        self.consuming.set(if_running((health.state == EndpointState::Consuming).into()));
        self.held_keys.set(if_running(health.held_keys.len() as f64));
        for (flow, gauge) in &self.flows {
            gauge.set(if_running((*flow == health.flow).into()));
        }
    }
}

pub(crate) struct OutboxMetrics {
    pub(crate) relayed: Counter,
    pub(crate) refused: Counter,
    pub(crate) dead: Counter,
    pub(crate) oldest: Gauge,
}

impl OutboxMetrics {
    pub(crate) fn new(outbox: &str) -> Self {
        let labels = &[("outbox", outbox)];
        Self {
            relayed: register_counter(
                "surebus_outbox_relayed_total",
                "Rows that were sent",
                labels,
            ),
            refused: register_counter(
                "surebus_outbox_refused_total",
                "Failed attempts to send a row",
                labels,
            ),
            dead: register_counter(
                "surebus_outbox_dead_total",
                "Rows that exhausted their attempts",
                labels,
            ),
            oldest: register_gauge(
                "surebus_outbox_oldest_seconds",
                "The age of the oldest unsent row",
                labels,
            ),
        }
    }
}
