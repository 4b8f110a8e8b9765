//! On a non-durable transport, an outbox row provides the durability. It stays unsent until every
//! endpoint that its message reached has reported an outcome.

use std::{collections::BTreeMap, fmt, time::Duration};

use tokio::sync::watch;

use super::pending_handlers::{PendingHandlers, PermanentFailure};
use crate::message::Name;

/// Reports a message's outcome to its outbox row, on a non-durable transport.
///
/// Such a transport calls [`for_endpoint`](Self::for_endpoint) for each endpoint that it queues the
/// message for, and stores the result with the message, for
/// [`Delivery::with_receipt`](super::Delivery::with_receipt).
#[derive(Clone)]
pub struct Receipt {
    attempt: watch::Sender<RowAttempt>,
    /// The endpoint's name. It is empty unless this receipt came from `for_endpoint`.
    endpoint: String,
}

struct RowAttempt {
    /// `None` on the row's first attempt, when every handler is pending.
    pending: Option<PendingHandlers>,
    is_last: bool,
    outcomes: BTreeMap<String, Option<EndpointOutcome>>,
}

/// The result of a delivery to one endpoint. The default is success.
#[derive(Clone, Default)]
pub(crate) struct EndpointOutcome {
    /// The handlers to run again. An empty list means all that were pending.
    pub(crate) unfinished: Option<Vec<String>>,
    /// Why they are unfinished, if that counts as a failed attempt.
    pub(crate) error: Option<String>,
    pub(crate) permanent_failure: Option<PermanentFailure>,
    pub(crate) wait: Duration,
}

/// The result of an attempt that left handlers unfinished.
pub(crate) struct Unfinished {
    /// The row's new pending handlers, as JSON.
    pub(crate) pending_handlers: String,
    /// Every error so far that still applies, unless the attempt was only interrupted.
    pub(crate) error: Option<String>,
    /// Whether only handlers that failed permanently are left.
    pub(crate) is_permanent: bool,
    pub(crate) wait: Duration,
}

pub(crate) struct OutcomeReceiver(watch::Receiver<RowAttempt>);

impl EndpointOutcome {
    /// No handler ran.
    pub(crate) fn not_handled() -> Self {
        Self { unfinished: Some(Vec::new()), ..Self::default() }
    }
}

impl Receipt {
    pub(crate) fn new(
        pending_handlers: Option<&str>,
        attempts: u32,
        max_attempts: u32,
    ) -> (Self, OutcomeReceiver) {
        let (sender, receiver) = watch::channel(RowAttempt {
            pending: pending_handlers.and_then(|json| PendingHandlers::parse(json, attempts)),
            is_last: attempts.saturating_add(1) >= max_attempts,
            outcomes: BTreeMap::new(),
        });
        (Self { attempt: sender, endpoint: String::new() }, OutcomeReceiver(receiver))
    }

    /// Returns the receipt for the queue of `endpoint`. `None` means that the endpoint finished the
    /// message in an earlier attempt, and must not receive it again.
    pub fn for_endpoint(&self, endpoint: &Name) -> Option<Self> {
        let receipt = Self { attempt: self.attempt.clone(), endpoint: endpoint.to_string() };
        receipt.pending_handlers().is_some().then(|| receipt.set_outcome(None)).map(|()| receipt)
    }

    /// The handlers of its endpoint that are to run. An empty list means all.
    pub(crate) fn pending_handlers(&self) -> Option<Vec<String>> {
        match &self.attempt.borrow().pending {
            Some(pending) => pending.retriable.get(&self.endpoint).cloned(),
            None => Some(Vec::new()),
        }
    }

    /// Whether any failure now makes the row dead.
    pub(crate) fn is_last_attempt(&self) -> bool {
        self.attempt.borrow().is_last
    }

    pub(crate) fn report_outcome(&self, outcome: EndpointOutcome) {
        self.set_outcome(Some(outcome));
    }

    fn set_outcome(&self, outcome: Option<EndpointOutcome>) {
        self.attempt
            .send_modify(|attempt| drop(attempt.outcomes.insert(self.endpoint.clone(), outcome)));
    }
}

impl OutcomeReceiver {
    /// Waits for every endpoint, or until the transport has dropped the message. Returns `None` if
    /// every handler has succeeded.
    pub(crate) async fn wait_for_outcomes(mut self) -> Option<Unfinished> {
        let _ = self.0.wait_for(|attempt| attempt.outcomes.values().all(Option::is_some)).await;
        let attempt = self.0.borrow();
        let mut pending = attempt.pending.clone().unwrap_or_default();
        let attempted = std::mem::take(&mut pending.retriable);
        let (mut errors, mut wait, mut has_failed) = (Vec::new(), Duration::ZERO, false);
        for (endpoint, outcome) in &attempt.outcomes {
            let outcome = outcome.clone().unwrap_or_else(EndpointOutcome::not_handled);
            let resolve_all = |handlers: Vec<String>| match attempted.get(endpoint) {
                Some(attempted) if handlers.is_empty() => attempted.clone(),
                _ => handlers,
            };
            has_failed |= outcome.error.is_some() || outcome.permanent_failure.is_some();
            if let Some(handlers) = outcome.unfinished {
                pending.retriable.insert(endpoint.clone(), resolve_all(handlers));
            }
            if let Some(PermanentFailure { handlers, error }) = outcome.permanent_failure {
                pending.add_failure(endpoint, resolve_all(handlers), &error);
            }
            errors.extend(outcome.error.map(|error| (endpoint, error)));
            wait = wait.max(outcome.wait);
        }
        let is_permanent = pending.retriable.is_empty();
        if is_permanent && pending.failed.is_empty() {
            return None;
        }
        let permanent_errors =
            pending.failed.iter().map(|(endpoint, failure)| (endpoint, failure.error.clone()));
        let errors: Vec<_> = (permanent_errors.chain(errors))
            .map(|(endpoint, error)| format!("endpoint `{endpoint}`: {error}"))
            .collect();
        let error = (has_failed || is_permanent).then(|| errors.join("; "));
        Some(Unfinished { pending_handlers: pending.to_json(), error, is_permanent, wait })
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Receipt")
    }
}
