//! Moves the messages of an attached queue, which another system owns, to the endpoint's input queue.
//!
//! Such a queue may count no deliveries, drop what is released too often, or dead-letter where the bus
//! cannot look. Once a message is in the input queue, none of that matters, and every guarantee applies.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::receiver::resume_receiver;
use crate::{
    error::TransportError,
    flow::AdmissionMode,
    observe::ProblemGuard,
    runtime::{RetryBackoff, call_broker},
    settle::SettlementService,
    transport::{Delivery, QueueKind, Receiver},
};

/// The maximum number of messages that are being moved at once.
const FORWARD_PREFETCH: usize = 256;

/// While the input queue has fewer messages than this, about as many more are moved. The rest stay in
/// the attached queue, for its other consumers.
const MAX_QUEUE_DEPTH: usize = 1024;

/// Runs until the bus shuts down.
pub(super) async fn run_forwarder(settler: Arc<SettlementService>, queue: String) {
    let problem_guard = settler.reporter.create_problem_guard();
    let mut forwarder = Forwarder { settler: &settler, queue, problem_guard };
    let mut backoff = RetryBackoff::default();
    while let Err(error) = forwarder.forward_until_shutdown().await {
        if forwarder.problem_guard.problem().is_none() {
            backoff = RetryBackoff::default();
        }
        forwarder.report_problem(&error);
        if settler.shutdown.draining.run_until_cancelled(backoff.wait()).await.is_none() {
            return;
        }
    }
}

struct Forwarder<'a> {
    settler: &'a SettlementService,
    queue: String,
    problem_guard: ProblemGuard<'a>,
}

impl Forwarder<'_> {
    async fn forward_until_shutdown(&mut self) -> Result<(), TransportError> {
        let (draining, transport) =
            (&self.settler.shutdown.draining, &self.settler.producer.broker.transport);
        let opening = call_broker(transport.open_attached_receiver(&self.queue));
        let Some(receiver) = draining.run_until_cancelled(opening).await else { return Ok(()) };
        let mut receiver = receiver?;
        while let Some(result) = draining.run_until_cancelled(self.wait_for_capacity()).await {
            result?;
            resume_receiver(&mut *receiver, FORWARD_PREFETCH).await?;
            self.problem_guard.clear();
            self.forward_round(&mut *receiver).await?;
        }
        receiver.close().await;
        Ok(())
    }

    async fn wait_for_capacity(&self) -> Result<(), TransportError> {
        let SettlementService { config, flow, producer, .. } = self.settler;
        let mut backoff = RetryBackoff::default();
        loop {
            let _ = flow
                .subscribe()
                .wait_for(|state| state.admission_mode() != AdmissionMode::Closed)
                .await;
            if producer.broker.count_messages(config.name(), QueueKind::Input).await?
                < MAX_QUEUE_DEPTH as u64
            {
                return Ok(());
            }
            backoff.wait().await;
        }
    }

    /// Moves about [`MAX_QUEUE_DEPTH`] messages. What was fetched is moved even during a pause or a
    /// shutdown, so that nothing is released.
    async fn forward_round(&self, receiver: &mut dyn Receiver) -> Result<(), TransportError> {
        let (mut batch, mut moved_count) = (Vec::new(), 0);
        while moved_count < MAX_QUEUE_DEPTH {
            tokio::select! {
                biased;
                () = self.settler.shutdown.draining.cancelled() => break,
                () = self.settler.flow.wait_until_blocked(true) => break,
                event = receiver.next(&mut batch) => drop(event?),
            }
            moved_count += batch.len();
            self.move_batch(&mut batch).await;
        }
        call_broker(receiver.pause(&mut batch)).await?;
        self.move_batch(&mut batch).await;
        Ok(())
    }

    async fn move_batch(&self, batch: &mut Vec<Delivery>) {
        let deadline = self.settler.config.send_deadline(Instant::now());
        let move_delivery = |mut delivery: Delivery| {
            delivery.ensure_id();
            self.settler.move_to_queue(delivery, QueueKind::Input, deadline)
        };
        join_all(batch.drain(..).map(move_delivery)).await;
    }

    fn report_problem(&mut self, error: &TransportError) {
        let problem = format!("cannot take from the attached queue {:?}: {error}", self.queue);
        if self.problem_guard.problem() != Some(&problem) {
            tracing::warn!(endpoint = %self.settler.config.name(), error = ?problem, "not forwarding");
        }
        self.problem_guard.report(problem);
    }
}
