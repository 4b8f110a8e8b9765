//! W3C trace context, between spans and headers. It needs the `opentelemetry` feature.

pub(crate) use implementation::{inject_trace_context, link_to_origin, set_remote_parent};

/// The headers of W3C trace context.
pub(crate) const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

#[cfg(feature = "opentelemetry")]
mod implementation {
    use std::collections::HashMap;

    use opentelemetry::{Context, propagation::TextMapPropagator, trace::TraceContextExt};
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::message::Envelope;

    /// Writes the trace context of `span` to the message, unless the message already has one.
    pub(crate) fn inject_trace_context(span: &Span, envelope: &mut Envelope) {
        if span.is_disabled() || extract_trace_context(envelope).is_some() {
            return;
        }
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
        for (name, value) in headers.into_iter().filter(|(_, value)| !value.is_empty()) {
            envelope.set_header(&name, value);
        }
    }

    /// Makes the message's trace context the parent and a link of `span`, which must not have been
    /// entered.
    pub(crate) fn set_remote_parent(span: &Span, envelope: &Envelope) {
        if !span.is_disabled()
            && let Some(context) = extract_trace_context(envelope)
        {
            let link = context.span().span_context().clone();
            // It fails only if no subscriber exports spans.
            let _ = span.set_parent(context);
            span.add_link(link);
        }
    }

    /// Links `span`, which covers several messages, to the trace context of one of them.
    pub(crate) fn link_to_origin(span: &Span, envelope: &Envelope) {
        if !span.is_disabled()
            && let Some(context) = extract_trace_context(envelope)
        {
            span.add_link(context.span().span_context().clone());
        }
    }

    fn extract_trace_context(envelope: &Envelope) -> Option<Context> {
        let trace_headers = envelope.headers.iter().filter_map(|(name, value)| {
            let name = super::TRACE_HEADERS
                .into_iter()
                .find(|header| name.eq_ignore_ascii_case(header))?;
            Some((name.to_owned(), value.as_str()?.to_owned()))
        });
        let headers: HashMap<_, _> = trace_headers.collect();
        let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        let is_valid = context.span().span_context().is_valid();
        is_valid.then_some(context)
    }
}

#[cfg(not(feature = "opentelemetry"))]
mod implementation {
    use tracing::Span;

    use crate::message::Envelope;

    pub(crate) fn inject_trace_context(_: &Span, _: &mut Envelope) {}

    pub(crate) fn set_remote_parent(_: &Span, _: &Envelope) {}

    pub(crate) fn link_to_origin(_: &Span, _: &Envelope) {}
}
