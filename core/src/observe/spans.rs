//! Spans, by OpenTelemetry's conventions for messaging, version 1.45.
//!
//! A message carries the context of its `create` span. Every `send` and `process` of it is a child of
//! that, so one trace follows it through the outbox, redeliveries and replays.

use tracing::{Level, Span, field::Empty, level_filters::LevelFilter};

use super::propagation::set_remote_parent;
use crate::{
    capability::Capabilities,
    error::{ErrorKind, TransportError},
    message::{Envelope, MessageId, Name},
    transport::{Outgoing, Route},
};

/// Ids are untrusted input. They are recorded as strings, which a subscriber quotes and escapes.
///
/// The level is checked first, because with no subscriber and tracing's `log` feature, which sqlx
/// enables, a span evaluates its fields and discards them.
macro_rules! span {
    ($operation:literal, $kind:literal, $capabilities:expr, $destination:expr, $envelope:expr) => {
        if LevelFilter::current() < Level::INFO {
            Span::none()
        } else {
            tracing::info_span!(
                $operation,
                otel.name = format!("{} {}", $operation, $destination),
                otel.kind = $kind,
                otel.status_code = Empty,
                messaging.system.name = get_system_name($capabilities),
                messaging.operation.name = $operation,
                "messaging.operation.type" = $operation,
                messaging.destination.name = &*$destination,
                messaging.message.id =
                    $envelope.and_then(|envelope| envelope.id.as_ref()).map(MessageId::as_str),
                messaging.message.conversation_id =
                    $envelope.and_then(|envelope| envelope.correlation_id.as_deref()),
                messaging.batch.message_count = Empty,
                "error.type" = Empty,
            )
        }
    };
}

pub(crate) fn start_create(
    capabilities: &Capabilities,
    route: &Route,
    envelope: &Envelope,
) -> Span {
    span!("create", "producer", capabilities, format_destination(route), Some(envelope))
}

pub(crate) fn start_send(capabilities: &Capabilities, message: &Outgoing) -> Span {
    let Outgoing { route, envelope, .. } = message;
    let span = span!("send", "client", capabilities, format_destination(route), Some(envelope));
    set_remote_parent(&span, envelope);
    span
}

/// Creates the span for a batch of messages. It is named after the route of the first.
pub(crate) fn start_batch_send(capabilities: &Capabilities, first_route: &Route) -> Span {
    span!("send", "client", capabilities, format_destination(first_route), None::<&Envelope>)
}

pub(crate) fn start_process(
    capabilities: &Capabilities,
    endpoint: &Name,
    envelope: &Envelope,
) -> Span {
    let span = span!("process", "consumer", capabilities, endpoint.as_str(), Some(envelope));
    set_remote_parent(&span, envelope);
    span
}

pub(crate) fn record_error(span: &Span, error_type: &str) {
    span.record("error.type", error_type).record("otel.status_code", "error");
}

pub(crate) fn record_send_error(span: &Span, error: &TransportError) {
    let error_type = match error.kind() {
        ErrorKind::Missing | ErrorKind::Refused => "refused",
        ErrorKind::Unavailable => "unavailable",
        ErrorKind::Unknown => "unknown",
    };
    record_error(span, error_type);
}

fn get_system_name(capabilities: &Capabilities) -> &str {
    capabilities.messaging_system.as_deref().unwrap_or(&capabilities.transport)
}

/// Each requester has a new reply address, so using it would make span names unbounded.
fn format_destination(route: &Route) -> String {
    match route {
        Route::Endpoint(name, queue) => queue.name(name),
        Route::Topic(name) => name.to_string(),
        Route::Exchange(route) => route.exchange.clone(),
        Route::Reply(_) => "(reply)".into(),
    }
}
