//! The one path that builds every new outgoing message.
//!
//! A message is prepared once, before it reaches the broker or an outbox row. Copies of a delivery and
//! relayed rows were prepared earlier, and go straight to the [`Producer`](super::Producer).

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use humantime::format_duration;

use super::{
    derived_id::IdScope,
    draft::Draft,
    error::SendError,
    options::SendOptions,
    validate::{validate_limits, validate_row_keys},
};
use crate::{
    capability::{Capabilities, Capability},
    message::{Envelope, MessageId, header_names},
    observe::{Telemetry, inject_trace_context, spans},
    policy::{MAX_DELAY, delay},
    transport::{Outgoing, Route},
};

/// What creates a message. It determines the id and the causation id.
pub(crate) enum Origin<'a> {
    /// A send on the bus, in the application's transaction, or by an operator.
    Application,
    /// A request. `reply_to` is `None` if the reply receiver could not be opened.
    Request { reply_to: Option<String>, expires_at: SystemTime },
    /// A handler of `cause`. Its ids are derived, so that a rerun repeats them.
    Handler { cause: &'a Envelope, id_scope: IdScope<'a> },
    /// The reply to `cause`.
    Reply { cause: &'a Envelope },
    /// The report that `cause` was parked.
    Fault { cause: &'a Envelope },
}

/// What stores a message first, and so holds it during its delay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InitialStorage {
    Broker,
    Outbox,
}

#[derive(Clone)]
pub(crate) struct MessagePreparer {
    capabilities: Capabilities,
    telemetry: Arc<Telemetry>,
}

impl MessagePreparer {
    pub(crate) fn new(capabilities: Capabilities, telemetry: Arc<Telemetry>) -> Self {
        Self { capabilities, telemetry }
    }

    /// Turns `draft` into a message that `storage` is known to accept.
    pub(crate) fn prepare(
        &self,
        draft: Draft,
        origin: Origin<'_>,
        storage: InitialStorage,
    ) -> Result<Outgoing, SendError> {
        if let Some(describe_type) = draft.describe_sensitive_type
            && let Some(observer) = &self.telemetry.observer
        {
            observer.on_sensitive_type(&describe_type());
        }
        let Draft { route, mut envelope, options, oldest_type_name, .. } = draft;
        let blocks_settlement = !matches!(origin, Origin::Application | Origin::Request { .. });
        let is_fault = matches!(origin, Origin::Fault { .. });
        let run_steps = || {
            let delay = options.delay;
            let mut origin = origin;
            assign_id(&mut envelope, &route, &options, &mut origin, oldest_type_name.as_deref());
            apply_options(&mut envelope, options);
            apply_origin(&mut envelope, origin);
            // The steps above apply to every message. A fault has no span of its own and no delay, and
            // only the broker may refuse it.
            if is_fault {
                return Ok(None);
            }
            self.add_telemetry_headers(&mut envelope, &route, delay);
            let delay = self.apply_delay(&mut envelope, &route, delay, storage)?;
            if storage == InitialStorage::Outbox {
                validate_row_keys(&envelope)?;
            }
            validate_limits(&route, &envelope, &self.capabilities)?;
            Ok::<_, String>(delay)
        };
        match run_steps() {
            Ok(delay) => {
                Ok(Outgoing { delay, blocks_settlement, ..Outgoing::new(route, envelope) })
            }
            Err(cause) => {
                Err(SendError::refused(envelope.message_type.as_deref().unwrap_or_default(), cause))
            }
        }
    }

    fn add_telemetry_headers(&self, envelope: &mut Envelope, route: &Route, delay: Duration) {
        inject_trace_context(&spans::start_create(&self.capabilities, route, envelope), envelope);
        self.telemetry.metrics.set_ready_at_header(envelope, delay);
    }

    /// Returns the delay to request from `storage`, which on a broker may be only the first delay
    /// tier.
    fn apply_delay(
        &self,
        envelope: &mut Envelope,
        route: &Route,
        delay: Duration,
        storage: InitialStorage,
    ) -> Result<Option<Duration>, String> {
        if delay > MAX_DELAY {
            let delay = format_duration(delay);
            return Err(format!("the delay of {delay} is over the limit of 366 days; shorten it"));
        }
        if delay.is_zero() || storage == InitialStorage::Outbox {
            return Ok(Some(delay).filter(|delay| !delay.is_zero()));
        }
        let capability = match route {
            Route::Endpoint(..) | Route::Reply(_) => Capability::DelayedDelivery,
            Route::Topic(_) | Route::Exchange(_) => Capability::ScheduledPublish,
        };
        self.capabilities.require(capability, "the delay").map_err(|error| error.to_string())?;
        Ok(delay::schedule(envelope, delay, self.capabilities.support(capability)))
    }
}

/// Uses the sender's id if there is one, and otherwise derives or generates one.
fn assign_id(
    envelope: &mut Envelope,
    route: &Route,
    options: &SendOptions,
    origin: &mut Origin<'_>,
    oldest_type_name: Option<&str>,
) {
    let explicit_id = options.id.clone().or_else(|| envelope.id.take());
    envelope.id = Some(explicit_id.unwrap_or_else(|| match origin {
        Origin::Handler { cause, id_scope } => {
            id_scope.derive_id(cause, route, envelope, oldest_type_name, options)
        }
        _ => MessageId::fresh(),
    }));
}

fn apply_options(envelope: &mut Envelope, mut options: SendOptions) {
    envelope.key = options.key.or_else(|| envelope.key.take());
    envelope.correlation_id = options.correlation_id.or_else(|| envelope.correlation_id.take());
    envelope.headers.append(&mut options.headers);
}

/// Sets the correlation id, the causation id, and the reply address and expiry of a request.
fn apply_origin(envelope: &mut Envelope, origin: Origin<'_>) {
    match origin {
        Origin::Application => {}
        Origin::Request { reply_to, expires_at } => {
            // A responder in another language replies with the correlation id.
            let id = envelope.id.as_ref().map(MessageId::to_string);
            envelope.correlation_id = envelope.correlation_id.take().or(id);
            envelope.set_time_header(header_names::EXPIRES, expires_at);
            envelope.reply_to = reply_to;
        }
        Origin::Handler { cause, .. } | Origin::Reply { cause } | Origin::Fault { cause } => {
            envelope.continue_from(cause);
        }
    }
}
