//! Sends a prepared message and waits for the broker's confirmation. It handles timeouts, outages
//! and missing topics.

use std::{pin::pin, sync::Arc, time::Duration};

use humantime::format_duration;
use tokio::{
    task::unconstrained,
    time::{sleep, timeout},
};

use super::prepare::MessagePreparer;
use crate::{
    broker::Broker,
    capability::Capabilities,
    claim_check::ClaimCheckStage,
    error::{ErrorKind, TransportError},
    message::{FAULT_SUFFIX, header_names, trim_headers},
    observe::{Telemetry, spans},
    runtime::{RetryBackoff, with_lazy_timeout},
    transport::{Confirmation, Outgoing, Provisioning, Route, SendOutcome, TopicState, Topology},
};

/// Holds the delayed messages that the transport cannot hold or cannot cancel.
pub(crate) trait DelayScheduler: Send + Sync {
    fn accepts(&self, message: &Outgoing) -> bool;

    /// Starts to store `message` until it is due.
    fn schedule(&self, message: &Outgoing) -> Result<Confirmation, TransportError>;
}

/// A send has two phases, each with its own timeout: [`start`](Self::start) and
/// [`confirm`](Self::confirm).
pub(crate) struct Producer {
    pub(crate) preparer: MessagePreparer,
    pub(crate) claim_check: ClaimCheckStage,
    pub(crate) scheduler: Option<Box<dyn DelayScheduler>>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) send_timeout: Duration,
}

impl Producer {
    pub(crate) fn capabilities(&self) -> &Capabilities {
        &self.broker.capabilities
    }

    /// Sends one message, and waits until the broker has it.
    pub(crate) async fn send(&self, message: &Outgoing) -> Result<(), TransportError> {
        let span = spans::start_send(self.capabilities(), message);
        let started_at = self.telemetry.metrics.start_timer();
        let mut is_resend = false;
        let result = loop {
            let confirmation = match self.start(message).await {
                Ok(confirmation) => confirmation,
                Err(error) => break Err(error),
            };
            let is_publish = confirmation.topic_state.is_some();
            // Once tokio's cooperative budget is used, a task with many sends would poll all of
            // them for every few that finish. `start` uses that budget, so the task still yields.
            match unconstrained(self.confirm(message, confirmation, self.send_timeout)).await {
                // Nothing was stored, and starting again waits for the end of the publish hold.
                Err(error)
                    if is_publish && !is_resend && error.kind() == ErrorKind::Unavailable =>
                {
                    is_resend = true;
                }
                result => break result.map(drop),
            }
        };
        self.telemetry.metrics.record_send_duration(started_at);
        result.inspect_err(|error| spans::record_send_error(&span, error))
    }

    /// Like [`send`](Self::send), for a copy. A copy keeps its body if the broker accepts that, so that
    /// parking does not depend on the claim check's store.
    pub(crate) async fn send_copy(&self, copy: &Outgoing) -> Result<(), TransportError> {
        let result = self.send(copy).await;
        let can_upload =
            self.claim_check.is_enabled() && !self.claim_check.is_reference(&copy.envelope);
        if !(can_upload && result.as_ref().is_err_and(TransportError::is_too_large)) {
            return result;
        }
        let confirmation = self.upload_and_start(copy).await?;
        let result = self.confirm(copy, confirmation, self.send_timeout).await;
        self.claim_check.record_send_result(copy, result.as_ref().err()).await;
        result.map(drop)
    }

    /// Starts a send, and retries during a short outage. After an error, the message was not sent.
    pub(crate) async fn start(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        let result = if self.uses_claim_check(message) {
            Box::pin(self.upload_and_start(message)).await
        } else {
            self.start_inline(message).await
        };
        result.inspect_err(|error| {
            self.broker.destination_problems.record_failure(&message.route, error)
        })
    }

    /// Waits up to `confirm_timeout` for the broker's response to a started send, and records the
    /// response.
    pub(crate) async fn confirm(
        &self,
        message: &Outgoing,
        confirmation: Confirmation,
        confirm_timeout: Duration,
    ) -> Result<SendOutcome, TransportError> {
        let Broker { publish_holds, destination_problems, .. } = &*self.broker;
        let topic_state = confirmation.topic_state;
        let mut result =
            with_lazy_timeout(confirm_timeout, confirmation).await.unwrap_or_else(|| {
                let timeout = format_duration(self.send_timeout);
                Err(TransportError::unknown(format!(
                    "the broker did not confirm the send within {timeout}"
                )))
            });
        if let Some(topic_state) = topic_state {
            result = publish_holds.record_outcome(message, topic_state, result);
        }
        if self.uses_claim_check(message) {
            Box::pin(self.claim_check.record_send_result(message, result.as_ref().err())).await;
        }
        let outcome = result
            .inspect_err(|error| destination_problems.record_failure(&message.route, error))?;
        destination_problems.record_success(&message.route);
        self.telemetry.metrics.sent.increment(1);
        // Most faults have no subscriber, and each is also stored in the fault queue.
        if outcome == SendOutcome::NoSubscriber
            && !matches!(&message.route, Route::Topic(topic) if topic.as_str().ends_with(FAULT_SUFFIX))
        {
            self.telemetry.counters.unrouted.increment();
        }
        Ok(outcome)
    }

    /// Returns the scheduler, if `message` has to wait there until it is due.
    pub(crate) fn find_scheduler(&self, message: &Outgoing) -> Option<&dyn DelayScheduler> {
        self.scheduler.as_deref().filter(|scheduler| scheduler.accepts(message))
    }

    /// A message that goes to the scheduler keeps its body, and passes here again when it is due.
    fn uses_claim_check(&self, message: &Outgoing) -> bool {
        let (claim_check, envelope) = (&self.claim_check, &*message.envelope);
        claim_check.is_enabled()
            && !message.is_copy
            && (claim_check.is_reference(envelope)
                || claim_check.exceeds_threshold(envelope)
                    && self.find_scheduler(message).is_none())
    }

    async fn upload_and_start(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        if self.claim_check.is_reference(&message.envelope) {
            return Err(TransportError::refused(format!(
                "the header `{}` is the claim check's; give yours another name",
                header_names::CLAIM_CHECK
            )));
        }
        self.ensure_open()?;
        let mut reference = self.claim_check.upload(message, self.send_timeout).await?;
        trim_headers(
            Arc::make_mut(&mut reference.envelope),
            self.capabilities().limits.header_bytes,
        );
        let result = self.start_inline(&reference).await;
        if let Err(error) = &result {
            self.claim_check.record_send_result(message, Some(error)).await;
        }
        result
    }

    /// Starts a send with the body that `message` has.
    async fn start_inline(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        match with_lazy_timeout(self.send_timeout, pin!(self.try_start(message))).await {
            Some(Ok(confirmation)) => Ok(confirmation),
            Some(Err(error)) => Box::pin(self.retry_start(message, error)).await,
            None => Err(TransportError::unavailable(format!(
                "the send did not start within `send_timeout` ({}); the transport may have reached \
                 its limit of messages in flight",
                format_duration(self.send_timeout)
            ))),
        }
    }

    fn ensure_open(&self) -> Result<(), TransportError> {
        if self.broker.is_closed() {
            return Err(TransportError::unavailable("the bus is shut down"));
        }
        Ok(())
    }

    async fn try_start(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        self.ensure_open()?;
        if let Some(scheduler) = self.find_scheduler(message) {
            return scheduler.schedule(message);
        }
        if !self.broker.is_provisioned() {
            return Err(TransportError::unavailable(
                "the bus has not reached the broker yet; its health says why",
            ));
        }
        let Broker { transport, publish_holds, .. } = &*self.broker;
        let topic_state = publish_holds.admit(&message.route)?;
        match (transport.send(message).await, topic_state) {
            (Ok(confirmation), _) => Ok(confirmation.with_topic_state(topic_state)),
            (Err(error), Some(state)) if state > TopicState::Unseen || error.is_backpressure() => {
                publish_holds.record_outcome(message, state, Err(error)).map(Confirmation::ready)
            }
            (Err(error), _) => Err(error),
        }
    }

    async fn retry_start(
        &self,
        message: &Outgoing,
        mut error: TransportError,
    ) -> Result<Confirmation, TransportError> {
        let broker = &*self.broker;
        let mut may_create_topic = broker.provisioning == Provisioning::Create;
        let mut backoff = RetryBackoff::default();
        let retries = async {
            loop {
                match (error.kind(), &message.route) {
                    (ErrorKind::Unavailable, _) if !broker.is_closed() => {
                        broker.destination_problems.record_failure(&message.route, &error);
                        match broker.publish_holds.find_hold(&message.route) {
                            Some((remaining, _)) => sleep(remaining).await,
                            None => backoff.wait().await,
                        }
                    }
                    (ErrorKind::Missing, Route::Topic(topic)) if may_create_topic => {
                        // Subscribers create their own topics, so this only makes later publishes
                        // cheaper, and an account that may not create it loses nothing.
                        may_create_topic = false;
                        let _ = broker.provision(&Topology::from_topics([topic.clone()])).await;
                    }
                    (ErrorKind::Missing, Route::Topic(_)) => {
                        return Some(Confirmation::ready(SendOutcome::NoSubscriber));
                    }
                    _ => return None,
                }
                match self.try_start(message).await {
                    Ok(confirmation) => return Some(confirmation),
                    Err(next_error) => error = next_error,
                }
            }
        };
        match timeout(self.send_timeout, retries).await {
            Ok(Some(confirmation)) => Ok(confirmation),
            Ok(None) => Err(error),
            Err(_) => Err(TransportError::unavailable(format!(
                "{error} (tried for {})",
                format_duration(self.send_timeout)
            ))),
        }
    }
}
