//! Builds the copies that replace a delivery. They keep its body and the application's headers.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tracing::Span;

use super::decision::RedeliveryPlan;
use crate::{
    capability::Capabilities,
    message::{
        Envelope, Failure, Name, Reason, header_names, summarize_failures, trim_headers,
        truncate_text,
    },
    observe::{BusMetrics, inject_trace_context},
    policy::delay,
    transport::{Outgoing, QueueKind, Route},
};

/// The length to which the error text of a parked message is truncated.
const MAX_ERROR_HEADER_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) struct CopyBuilder<'a> {
    pub(super) endpoint: &'a Name,
    pub(super) capabilities: &'a Capabilities,
    pub(super) metrics: &'a BusMetrics,
}

impl CopyBuilder<'_> {
    /// A copy for `queue`, with no crash count.
    pub(super) fn build_copy(self, mut envelope: Envelope, queue: QueueKind) -> Outgoing {
        envelope.headers.remove(header_names::CRASH_COUNT);
        // A message that arrived without a trace stays in the one that its first delivery started.
        inject_trace_context(&Span::current(), &mut envelope);
        trim_headers(&mut envelope, self.capabilities.limits.header_bytes);
        let route = Route::Endpoint(self.endpoint.clone(), queue);
        Outgoing { blocks_settlement: true, is_copy: true, ..Outgoing::new(route, envelope) }
    }

    /// A copy for the quarantine queue that carries `crash_count`. The broker counts it from zero.
    pub(crate) fn build_suspect_copy(self, original: &Envelope, crash_count: u32) -> Outgoing {
        let mut copy = self.build_copy(original.clone(), QueueKind::Quarantine);
        if crash_count > 0 {
            let envelope = Arc::make_mut(&mut copy.envelope);
            envelope.set_header(header_names::CRASH_COUNT, crash_count.to_string());
            trim_headers(envelope, self.capabilities.limits.header_bytes);
        }
        copy
    }

    /// A copy of a message that is not due for `remaining`, for its next delay tier.
    pub(super) fn build_early_copy(self, original: &Envelope, remaining: Duration) -> Outgoing {
        let delay = Some(delay::next_tier_delay(remaining, self.capabilities.delayed_delivery));
        Outgoing { delay, ..self.build_copy(original.clone(), QueueKind::Input) }
    }

    pub(super) fn build_redelivery_copy(
        self,
        original: &Envelope,
        plan: RedeliveryPlan,
    ) -> Outgoing {
        let mut copy = original.clone();
        copy.headers.remove(header_names::DEFERRALS);
        copy.set_header(header_names::REDELIVERIES, plan.redelivery_count.to_string());
        copy.set_pending_handlers(self.endpoint, plan.handlers);
        self.build_delayed_copy(copy, plan.delay)
    }

    /// A copy for another version of the service. It keeps its pending handlers and redelivery count.
    pub(super) fn build_deferred_copy(
        self,
        original: &Envelope,
        delay: Duration,
        deferral_count: u32,
    ) -> Outgoing {
        let mut copy = original.clone();
        copy.set_header(header_names::DEFERRALS, deferral_count.to_string());
        self.build_delayed_copy(copy, delay)
    }

    /// A copy that is parked before any handler ran. It keeps its pending handlers.
    pub(super) fn build_rejected_copy(
        self,
        original: &Envelope,
        queue: QueueKind,
        reason: Reason,
        cause: &str,
    ) -> Outgoing {
        self.build_copy(add_failure_headers(original, reason, cause, 0), queue)
    }

    /// A copy that is parked for the handlers in `failures`, if there are any. The first gives the reason.
    pub(super) fn build_failed_copy(
        self,
        original: &Envelope,
        failures: &[Failure],
    ) -> Option<Outgoing> {
        let reason = failures.first()?.reason;
        let attempts = failures.iter().map(|failure| failure.attempts).max()?;
        let mut copy =
            add_failure_headers(original, reason, &summarize_failures(failures), attempts);
        let handlers: Vec<_> = failures.iter().map(|failure| failure.handler.clone()).collect();
        copy.set_header(header_names::HANDLER, handlers.join(","));
        copy.set_pending_handlers(self.endpoint, handlers);
        Some(self.build_copy(copy, QueueKind::Error))
    }

    fn build_delayed_copy(self, mut copy: Envelope, delay: Duration) -> Outgoing {
        copy.headers.remove(header_names::DUE);
        copy.headers.remove(header_names::READY_AT);
        self.metrics.set_ready_at_header(&mut copy, delay);
        let delay = delay::schedule(&mut copy, delay, self.capabilities.delayed_delivery);
        Outgoing { delay, ..self.build_copy(copy, QueueKind::Input) }
    }
}

fn add_failure_headers(
    original: &Envelope,
    reason: Reason,
    cause: &str,
    attempts: u32,
) -> Envelope {
    let mut copy = original.clone();
    copy.headers.remove(header_names::HANDLER);
    copy.set_header(header_names::REASON, reason.as_str());
    copy.set_header(header_names::ERROR, truncate_text(cause, MAX_ERROR_HEADER_BYTES));
    copy.set_header(header_names::ATTEMPTS, attempts.to_string());
    copy.set_header(header_names::HOST, gethostname::gethostname().to_string_lossy());
    copy.set_time_header(header_names::PARKED_AT, SystemTime::now());
    copy
}
