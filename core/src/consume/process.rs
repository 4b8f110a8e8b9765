//! Takes one delivery through its four stages: select, execute, decide and settle.

use std::{borrow::Cow, pin::pin, sync::Arc};

use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::select::{HandlerSelection, check_due_and_expiry, select_handlers};
use crate::{
    endpoint::EndpointConfig,
    execute::{Executor, Input, LazyPayload, PayloadError, Source, execute_siblings},
    flow::{FlowControl, Job},
    message::Envelope,
    observe::{EndpointReporter, spans},
    policy::Ordered,
    send::Producer,
    settle::{Outcome, Settlement, SettlementService, apply_settlement},
    transport::QueueKind,
};

pub(super) struct Processor {
    pub(super) executor: Executor,
    pub(super) settler: Arc<SettlementService>,
    pub(super) config: Arc<EndpointConfig>,
    pub(super) flow: Arc<FlowControl>,
    pub(super) reporter: Arc<EndpointReporter>,
    pub(super) producer: Arc<Producer>,
}

impl Processor {
    /// Processes `job`, which was received from `queue`, starting at `started_at`.
    pub(super) async fn process(
        &self,
        job: Job,
        queue: QueueKind,
        is_probe: bool,
        started_at: Instant,
    ) {
        let span = spans::start_process(
            self.producer.capabilities(),
            self.config.name(),
            job.delivery.envelope(),
        );
        // The future is large, so it is pinned where it is created instead of moved into its wrapper.
        pin!(self.run_stages(job, queue, is_probe, started_at, &span))
            .instrument(span.clone())
            .await;
    }

    async fn run_stages(
        &self,
        job: Job,
        queue: QueueKind,
        is_probe: bool,
        started_at: Instant,
        span: &Span,
    ) {
        let Job { mut delivery, received_at } = job;
        delivery.apply_receipt_handlers(self.config.name());
        let received = delivery.envelope();
        let source = Source { queue: Some(queue), received_at, is_probe };
        let payload = self.producer.claim_check.is_reference(received).then(LazyPayload::default);

        let (selected, unresolved_payload) = match &payload {
            Some(payload) if self.config.has_translator() => {
                (Box::pin(self.download_and_select(payload, received)).await, None)
            }
            payload => (select_handlers(&self.config, received), payload.as_ref()),
        };
        let settlement = match selected {
            Ok((envelope, HandlerSelection { indices, redelivery_count })) => {
                if self.producer.telemetry.metrics.has_recorder {
                    self.reporter.metrics.record_queue_time(received);
                }
                let (envelope, delivery, payload) =
                    (&*envelope, Some(&delivery), unresolved_payload);
                let input = Input { envelope, redelivery_count, delivery, payload };
                let mut outcome = Outcome::default();
                let record_result = |handler, result| outcome.record(handler, result);
                execute_siblings(&self.executor, &indices, source, input, record_result).await;
                self.decide_settlement(outcome, input, is_probe, started_at)
            }
            Err(settlement) => settlement,
        };
        settlement.reason().inspect(|reason| spans::record_error(span, reason.as_str()));

        let has_receipt = delivery.receipt().is_some();
        match (settlement, payload) {
            (Settlement::Complete, None) if !has_receipt => self.settler.complete(delivery),
            (Settlement::Complete, Some(payload)) if !has_receipt => {
                self.settler.complete_and_release_blob(delivery, payload.resolved().is_some());
            }
            (settlement, _) => {
                let _released_slot =
                    (!has_receipt).then(|| self.executor.try_release_slot(source, [&delivery], 0));
                Box::pin(apply_settlement(&self.settler, delivery, queue, received_at, settlement))
                    .await;
            }
        }
    }

    /// A translation hook may read the id and the type from the body, so the download cannot wait for
    /// the inbox.
    async fn download_and_select<'p>(
        &self,
        payload: &'p LazyPayload,
        reference: &Envelope,
    ) -> Result<(Cow<'p, Arc<Envelope>>, HandlerSelection<'_>), Settlement> {
        check_due_and_expiry(reference)?;
        match self.executor.resolve_payload(payload, reference).await {
            Ok(envelope) => select_handlers(&self.config, envelope),
            Err(PayloadError::Consumed) => {
                self.producer.telemetry.counters.duplicates.increment();
                Err(Settlement::Complete)
            }
            Err(PayloadError::Interrupted(_)) => Err(Settlement::Release),
            Err(PayloadError::Invalid(reason, cause)) => {
                Err(Settlement::Reject(QueueKind::Error, reason, cause))
            }
        }
    }

    /// Also reports `outcome` to flow control.
    fn decide_settlement(
        &self,
        mut outcome: Outcome<'_>,
        input: Input<'_>,
        is_probe: bool,
        started_at: Instant,
    ) -> Settlement {
        self.flow.record_outcome(outcome.health_signal(), is_probe, started_at);
        if outcome.is_duplicate() {
            self.producer.telemetry.counters.duplicates.increment();
        }
        if is_probe {
            outcome.exempt_failures(input.redelivery_count, || {
                self.config.ordered == Some(Ordered::HoldKey)
                    || input.envelope.id.iter().any(|id| self.flow.try_exempt_probe(id))
            });
        }
        outcome.decide_settlement(input.redelivery_count, self.config.spec.ordered)
    }
}
