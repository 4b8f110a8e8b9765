//! Completes, releases and replaces deliveries. A delivery is completed only after it is handled, or a
//! confirmed copy of it exists.

use std::sync::Arc;

use tokio::time::Instant;

use super::{copy::CopyBuilder, crash_count::needs_count_reset};
use crate::{
    claim_check::reference,
    endpoint::EndpointConfig,
    error::{ErrorKind, TransportError},
    flow::FlowControl,
    message::Reason,
    observe::EndpointReporter,
    runtime::{RetryBackoff, Shutdown},
    send::Producer,
    transport::{Delivery, Outgoing, QueueKind, Route},
};

pub(crate) struct SettlementService {
    pub(crate) config: Arc<EndpointConfig>,
    pub(crate) producer: Arc<Producer>,
    pub(crate) reporter: Arc<EndpointReporter>,
    pub(crate) flow: Arc<FlowControl>,
    pub(crate) shutdown: Shutdown,
}

impl SettlementService {
    pub(crate) fn copy_builder(&self) -> CopyBuilder<'_> {
        let (endpoint, producer) = (self.config.name(), &*self.producer);
        CopyBuilder {
            endpoint,
            capabilities: producer.capabilities(),
            metrics: &producer.telemetry.metrics,
        }
    }

    /// Completes a delivery, and leaves its claim check blob and pin as they are.
    pub(crate) fn complete(&self, delivery: Delivery) {
        if !delivery.complete() {
            self.record_stale_delivery();
        }
    }

    /// Completes a delivery, and releases its pin. If its body `is_consumed`, the blob may be deleted.
    pub(crate) fn complete_and_release_blob(&self, delivery: Delivery, is_consumed: bool) {
        let consumer = is_consumed.then_some(self.config.name());
        if !self.producer.claim_check.complete_and_release(delivery, consumer) {
            self.record_stale_delivery();
        }
    }

    /// Returns a delivery to `queue`, which it came from, without using an attempt. Where the broker's
    /// delivery count would start to matter, a copy replaces it, so that a healthy message survives any
    /// number of restarts.
    pub(crate) async fn release(&self, delivery: Delivery, queue: QueueKind) {
        let needs_count_reset = needs_count_reset(&delivery, queue);
        let receiver_ready = self.flow.wait_for_receiver(&self.shutdown);
        if needs_count_reset {
            // A copy can afford one extra delivery, and must be sent before the shutdown ends.
            self.shutdown.aborting.run_until_cancelled(receiver_ready).await;
        } else {
            receiver_ready.await;
        }
        tracing::debug!(endpoint = %self.config.name(), message_id = ?delivery.envelope().id, "returning a message to the broker");
        if self.config.spec.ordered && delivery.is_held() {
            self.flow.set_resetting(true);
        } else if needs_count_reset {
            let copy = self.copy_builder().build_copy((**delivery.envelope()).clone(), queue);
            if self.try_send_copy(&delivery, &copy).await {
                return self.complete(delivery);
            }
        }
        delivery.release();
    }

    /// Sends `copy` once, unless the broker has taken `delivery` back. Returns whether it is confirmed.
    pub(crate) async fn try_send_copy(&self, delivery: &Delivery, copy: &Outgoing) -> bool {
        delivery.is_held() && self.producer.send(copy).await.is_ok()
    }

    /// Moves a message to `queue` unchanged. Returns whether that succeeded before `deadline`.
    pub(crate) async fn move_to_queue(
        &self,
        delivery: Delivery,
        queue: QueueKind,
        deadline: Instant,
    ) -> bool {
        let copy = self.copy_builder().build_copy((**delivery.envelope()).clone(), queue);
        let is_moved = self.send_copy_with_retries(&delivery, &copy, deadline).await;
        if is_moved {
            self.complete(delivery);
        }
        is_moved
    }

    /// Completes `delivery` once all `copies` are confirmed, and returns `true`. Otherwise, it releases
    /// the delivery to `queue`.
    pub(crate) async fn replace_with_copies(
        &self,
        delivery: Delivery,
        queue: QueueKind,
        copies: &[Outgoing],
        deadline: Instant,
    ) -> bool {
        for copy in copies {
            if !self.send_copy_with_retries(&delivery, copy, deadline).await {
                self.release(delivery, queue).await;
                return false;
            }
        }
        let pin = reference::read_pin(delivery.envelope());
        if copies.iter().any(|copy| reference::read_pin(&copy.envelope) == pin) {
            self.complete(delivery);
        } else {
            self.complete_and_release_blob(delivery, false);
        }
        true
    }

    /// The delivery stays unsettled meanwhile. Releasing it would only run its handlers again, and then
    /// fail at the same send.
    async fn send_copy_with_retries(
        &self,
        delivery: &Delivery,
        copy: &Outgoing,
        deadline: Instant,
    ) -> bool {
        let (mut backoff, mut problem_guard) =
            (RetryBackoff::default(), self.reporter.create_problem_guard());
        loop {
            if !delivery.is_held() {
                self.record_stale_delivery();
                return false;
            }
            let Err(error) = self.store_copy(delivery, copy).await else { return true };
            if error.kind() == ErrorKind::Missing {
                // If this fails, so does the next send, whose error says more.
                let _ = self.producer.broker.restore_endpoint(&self.config.spec).await;
            }
            let problem = format!("cannot move a message to {}: {error}", copy.route);
            if problem_guard.problem().is_none() {
                tracing::warn!(
                    endpoint = %self.config.name(),
                    message_id = ?copy.envelope.id,
                    error = ?problem,
                    "cannot send the copy of a message; the original stays unsettled meanwhile",
                );
            }
            problem_guard.report(problem);
            if Instant::now() >= deadline
                || self.shutdown.aborting.run_until_cancelled(backoff.wait()).await.is_none()
            {
                return false;
            }
        }
    }

    /// Sends `copy`, or has the broker dead-letter `delivery` where it does that itself.
    async fn store_copy(&self, delivery: &Delivery, copy: &Outgoing) -> Result<(), TransportError> {
        let producer = &*self.producer;
        producer.claim_check.write_pin(&copy.envelope, delivery.envelope()).await?;
        if matches!(copy.route, Route::Endpoint(_, QueueKind::Error))
            && let Some(confirmation) = delivery.park(&copy.envelope)
        {
            return producer.confirm(copy, confirmation, producer.send_timeout).await.map(drop);
        }
        match producer.send_copy(copy).await {
            // The broker moves a message to its dead-letter queue without a copy, whatever its size.
            Err(error) if error.is_too_large() => {
                let route = &copy.route;
                let cause = format!(
                    "the message had to move to {route}, and a copy would be over the size limit"
                );
                let parked = self.copy_builder().build_rejected_copy(
                    delivery.envelope(),
                    QueueKind::Error,
                    Reason::TooLarge,
                    &cause,
                );
                let confirmation = delivery.park(&parked.envelope).ok_or(error)?;
                producer.confirm(&parked, confirmation, producer.send_timeout).await?;
                tracing::error!(endpoint = %self.config.name(), message_id = ?parked.envelope.id, "too large to move to {route}, so parked as an error");
                Ok(())
            }
            result => result,
        }
    }

    fn record_stale_delivery(&self) {
        self.producer.telemetry.counters.stale_deliveries.increment();
    }
}
