//! Traces on the OpenTelemetry SDK, metrics on a Prometheus recorder, and redaction of secrets.

mod fixtures;
mod metrics;
mod redaction;
mod traces;
