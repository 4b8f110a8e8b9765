//! The state that the steps use: that of an endpoint, of each of its handlers, and of one execution.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::{
    lazy_payload::{LazyPayload, PayloadError},
    member::{Member, Source},
    permits::HandlerLimits,
    result::HandlerResult,
};
use crate::{
    endpoint::EndpointConfig,
    error::Error,
    flow::{ConsecutiveFailures, FailureExemptions, FlowControl, IsolationLock, ReleasedSlot},
    handler::{BindStoreFn, ErasedHandler, HandlerInfo, TransactionFactory},
    inbox::{InboxClient, TransactionLimits},
    message::{Envelope, Failure, Name, Reason},
    observe::{EndpointReporter, HandlerMetrics},
    outbox::Outbox,
    runtime::Shutdown,
    send::{MessagePreparer, Producer},
    store::InboxKey,
    transport::Delivery,
};

/// The maximum bytes that a job may hold after it has released its slot, so that the concurrency still
/// bounds memory.
const MAX_AWAITING_BYTES: usize = 64 << 10;

/// Runs the handlers of one endpoint.
pub(crate) struct Executor {
    pub(super) config: Arc<EndpointConfig>,
    /// One for each of `config.handlers`.
    pub(super) handlers: Vec<HandlerState>,
    pub(super) inbox: Option<EndpointInbox>,
    /// An ordered endpoint has a worker for every delivery, so that a key in its backoff blocks no other
    /// key. Its concurrency is limited here instead, by attempt.
    pub(super) attempt_semaphore: Option<Semaphore>,
    pub(super) producer: Arc<Producer>,
    pub(super) reporter: Arc<EndpointReporter>,
    pub(super) flow: Arc<FlowControl>,
    pub(super) isolation: Arc<IsolationLock>,
    pub(super) shutdown: Shutdown,
}

pub(super) struct HandlerState {
    pub(super) info: Arc<HandlerInfo>,
    pub(super) limits: HandlerLimits,
    /// For the circuit breaker.
    pub(super) consecutive_failures: ConsecutiveFailures,
    pub(super) metrics: HandlerMetrics,
    /// Set for a transactional handler.
    pub(super) transactions: Option<TransactionSource>,
}

pub(super) struct TransactionSource {
    pub(super) factory: Box<dyn TransactionFactory>,
    /// Shared by every transactional handler of the bus that uses the same store.
    pub(super) semaphore: Arc<Semaphore>,
}

pub(super) struct EndpointInbox {
    pub(super) client: Arc<InboxClient>,
    /// The outbox that transactional handlers write their sends to.
    pub(super) outbox_name: Option<String>,
    /// For messages that lost their connection to a store that was up.
    pub(super) disconnect_exemptions: FailureExemptions,
    /// For transaction conflicts. Only repeated ones pause the endpoint.
    pub(super) conflict_exemptions: FailureExemptions,
}

/// The stores of an endpoint.
pub(crate) struct EndpointStores<'a> {
    pub(crate) inbox: Option<Arc<InboxClient>>,
    pub(crate) outbox: Option<&'a Outbox>,
    pub(crate) transaction_limits: &'a mut TransactionLimits,
}

/// One handler's work on one set of messages.
#[derive(Clone, Copy)]
pub(super) struct Execution<'a> {
    pub(super) executor: &'a Executor,
    pub(super) handler: &'a ErasedHandler,
    pub(super) state: &'a HandlerState,
    pub(super) source: Source,
    /// Whether no other handler runs for these messages.
    pub(super) is_only_handler: bool,
}

impl Executor {
    /// Fails if a transactional handler does not match `stores`.
    pub(crate) fn new(
        config: Arc<EndpointConfig>,
        mut stores: EndpointStores<'_>,
        producer: Arc<Producer>,
        reporter: Arc<EndpointReporter>,
        flow: Arc<FlowControl>,
        isolation: Arc<IsolationLock>,
        shutdown: Shutdown,
    ) -> Result<Self, Error> {
        let handlers = (config.handlers.iter())
            .map(|handler| {
                HandlerState::new(config.name(), handler, &producer.preparer, &mut stores)
            })
            .collect::<Result<_, _>>()?;
        let inbox = stores.inbox.map(|client| EndpointInbox {
            client,
            outbox_name: stores.outbox.map(|outbox| outbox.name().to_owned()),
            disconnect_exemptions: FailureExemptions::default(),
            conflict_exemptions: FailureExemptions::default(),
        });
        let attempt_semaphore = config.ordered.map(|_| Semaphore::new(config.spec.concurrency));
        Ok(Self {
            config,
            handlers,
            inbox,
            attempt_semaphore,
            producer,
            reporter,
            flow,
            isolation,
            shutdown,
        })
    }

    /// Downloads the body of `reference` into `payload`, unless that has been tried.
    pub(crate) async fn resolve_payload<'p>(
        &self,
        payload: &'p LazyPayload,
        reference: &Envelope,
    ) -> Result<&'p Arc<Envelope>, PayloadError> {
        let (endpoint, claim_check) = (self.config.name(), &self.producer.claim_check);
        payload.resolve(reference, endpoint, claim_check, &self.flow, &self.shutdown).await
    }

    /// Lets another job start, now that the handlers of `deliveries` have ended and only the broker's
    /// confirmation of `outgoing_bytes` remains. The deliveries stay unsettled meanwhile.
    pub(crate) fn try_release_slot<'d>(
        &self,
        source: Source,
        deliveries: impl IntoIterator<Item = &'d Delivery>,
        outgoing_bytes: usize,
    ) -> Option<ReleasedSlot<'_>> {
        if !source.is_input_queue() || self.config.confirmation_worker_count == 0 {
            return None;
        }
        let mut held_bytes = outgoing_bytes;
        for envelope in deliveries.into_iter().map(Delivery::envelope) {
            if self.producer.claim_check.is_reference(envelope) {
                return None;
            }
            held_bytes += envelope.body.len();
        }
        (held_bytes <= MAX_AWAITING_BYTES).then(|| self.flow.work_queue.release_slot())
    }
}

impl HandlerState {
    fn new(
        endpoint: &Name,
        handler: &ErasedHandler,
        preparer: &MessagePreparer,
        stores: &mut EndpointStores<'_>,
    ) -> Result<Self, Error> {
        let transactions = handler.bind_store.map(|bind| TransactionSource::new(bind, stores));
        let transactions = transactions.transpose().map_err(|cause| {
            Error::Config(format!("handler {:?} of endpoint `{endpoint}` {cause}", handler.name))
        })?;
        let info = Arc::new(HandlerInfo {
            endpoint: endpoint.clone(),
            name: handler.name.clone(),
            oldest_name: handler.names().next().unwrap_or_default().to_owned(),
            message_type: handler.message_type.name.clone(),
            preparer: preparer.clone(),
            has_outbox: stores.outbox.is_some(),
        });
        Ok(Self {
            info,
            limits: HandlerLimits::new(&handler.policy),
            consecutive_failures: ConsecutiveFailures::default(),
            metrics: HandlerMetrics::new(endpoint, &handler.name),
            transactions,
        })
    }

    pub(super) fn transaction_semaphore(&self) -> Option<&Semaphore> {
        self.transactions.as_ref().map(|transactions| &*transactions.semaphore)
    }
}

impl TransactionSource {
    fn new(bind_store: BindStoreFn, stores: &mut EndpointStores<'_>) -> Result<Self, String> {
        let inbox = (stores.inbox.as_ref())
            .ok_or("is transactional, but has no inbox; give its bus or endpoint one")?;
        let (factory, store_id) = (bind_store(&*inbox.store)?, inbox.store.id());
        if stores.outbox.is_some_and(|outbox| outbox.store.id() != store_id) {
            return Err(
                "is transactional, but its inbox and the outbox are in different stores; give \
                        both a clone of the same one"
                    .into(),
            );
        }
        let semaphore =
            stores.transaction_limits.get_or_create(store_id, factory.max_transactions());
        Ok(Self { factory, semaphore })
    }
}

impl Execution<'_> {
    /// Whether the handler is a responder, and `member` has a reply address.
    pub(super) fn is_request(&self, member: &Member<'_>) -> bool {
        self.handler.is_responder() && member.input.envelope.reply_address().is_some()
    }

    /// One key for each name that the handler has had, so that old and new versions see each other's
    /// records. They are sorted, as a store requires.
    pub(super) fn list_inbox_keys<'m, 'e: 'm>(
        &self,
        members: impl IntoIterator<Item = &'m Member<'e>>,
    ) -> Vec<InboxKey> {
        let mut keys = Vec::new();
        for member in members {
            keys.extend(self.handler.names().map(|handler| InboxKey {
                endpoint: self.executor.config.name().to_string(),
                handler: handler.to_owned(),
                message_id: member.id(),
            }));
        }
        keys.sort();
        keys.dedup();
        keys
    }

    /// A failure that no attempt caused.
    pub(super) fn build_rejection(&self, reason: Reason, cause: String) -> HandlerResult {
        let handler = self.handler.name.clone();
        HandlerResult::Failed(Failure { handler, reason, attempts: 0, errors: vec![cause] })
    }
}
