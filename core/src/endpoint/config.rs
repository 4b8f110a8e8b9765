//! A validated endpoint. Nothing here changes after start-up.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    definition::{EndpointDefinition, UnknownMessagePolicy},
    validate::{fit_default_timeout, validate_endpoint, validate_handler},
};
use crate::{
    capability::Capabilities,
    error::Error,
    handler::ErasedHandler,
    message::{Envelope, Name, Translator},
    policy::{KillSwitch, Ordered},
    transport::EndpointSpec,
};

/// How long a settlement's sends are retried, on a broker with no maximum hold duration.
const DEFAULT_SEND_RETRY_TIMEOUT: Duration = Duration::from_hours(1);

/// The prefetch of an ordered endpoint, which lets other keys proceed while one is slow. It is the same
/// for every instance, because a broker may preserve order only when a complete prefetch is requeued.
const ORDERED_PREFETCH: usize = 1024;

/// Enough sends in flight for a broker to confirm them in batches.
const MAX_CONFIRMATION_WORKERS: usize = 256;

pub(crate) struct EndpointConfig {
    pub(crate) spec: EndpointSpec,
    pub(crate) handlers: Vec<ErasedHandler>,
    /// Indices into `handlers`, by every current and former name of their message type.
    pub(crate) handlers_by_type: BTreeMap<String, Vec<usize>>,
    pub(crate) unknown_messages: UnknownMessagePolicy,
    pub(crate) ordered: Option<Ordered>,
    pub(crate) kill_switch: Option<KillSwitch>,
    /// How many deliveries are processed at once, which is also the minimum prefetch.
    pub(crate) worker_count: usize,
    /// How many more deliveries may wait for the broker to confirm their sends or copies.
    pub(crate) confirmation_worker_count: usize,
    /// How long a delivery may stay unsettled, which is slightly less than the broker allows.
    pub(crate) max_hold_duration: Option<Duration>,
    /// The maximum time for which the handlers, which run concurrently, can hold a delivery.
    max_handler_duration: Duration,
    translator: Option<Translator>,
}

impl EndpointConfig {
    pub(crate) fn new(
        definition: EndpointDefinition,
        capabilities: &Capabilities,
    ) -> Result<Self, Error> {
        let spec = definition.build_spec()?;
        validate_endpoint(&spec, &definition, capabilities)?;
        let EndpointDefinition {
            mut handlers,
            concurrency,
            unknown_messages,
            external_sources,
            ordered,
            kill_switch,
            ..
        } = definition;

        let mut handlers_by_type = BTreeMap::<_, Vec<_>>::new();
        let mut max_concurrencies = Vec::new();
        for (index, handler) in handlers.iter_mut().enumerate() {
            fit_default_timeout(&spec.name, handler, capabilities);
            max_concurrencies.push(validate_handler(&spec.name, ordered, handler, capabilities)?);
            handlers_by_type.entry(handler.message_type.name.to_string()).or_default().push(index);
        }
        // The most limited handler of a type limits all its siblings.
        let type_concurrencies = (handlers_by_type.values())
            .filter_map(|siblings| siblings.iter().map(|&index| max_concurrencies[index]).min());
        let concurrency = concurrency.min(type_concurrencies.sum());
        for message_type in handlers.iter().map(|handler| &handler.message_type) {
            let siblings = handlers_by_type.get(&*message_type.name).cloned().unwrap_or_default();
            let former_names = message_type.former_names.iter();
            handlers_by_type.extend(former_names.map(|name| (name.to_string(), siblings.clone())));
        }
        let (worker_count, confirmation_worker_count) = match ordered {
            Some(_) => (ORDERED_PREFETCH, 0),
            // With a concurrency of one there are none, so that the handlers' sends stay in order.
            None => {
                (concurrency, (concurrency.saturating_sub(1) * 8).min(MAX_CONFIRMATION_WORKERS))
            }
        };
        let handler_durations = handlers.iter().map(|handler| handler.policy.max_duration());
        Ok(Self {
            spec: EndpointSpec { concurrency, ..spec },
            max_handler_duration: handler_durations.max().unwrap_or_default(),
            max_hold_duration: capabilities.limits.longest_hold.map(|hold| hold - hold / 20),
            handlers,
            handlers_by_type,
            unknown_messages,
            ordered,
            kill_switch,
            worker_count,
            confirmation_worker_count,
            translator: external_sources.translator,
        })
    }

    pub(crate) fn name(&self) -> &Name {
        &self.spec.name
    }

    pub(crate) fn has_translator(&self) -> bool {
        self.translator.is_some()
    }

    /// Applies the endpoint's translation hook. Returns `None` if there is none, or nothing changes.
    pub(crate) fn translate(&self, envelope: &Envelope) -> Result<Option<Envelope>, String> {
        self.translator.as_ref().map_or(Ok(None), |translator| translator.translate(envelope))
    }

    /// When to stop retrying the sends that a delivery's settlement waits for.
    pub(crate) fn send_deadline(&self, received_at: Instant) -> Instant {
        match self.max_hold_duration {
            Some(duration) => received_at + duration,
            None => Instant::now() + DEFAULT_SEND_RETRY_TIMEOUT,
        }
    }

    /// The latest time at which a delivery's handlers can start and still be sure to end in time.
    pub(crate) fn latest_start_time(&self, received_at: Instant) -> Option<Instant> {
        let slack = self.max_hold_duration?.saturating_sub(self.max_handler_duration);
        Some(received_at + slack)
    }
}
