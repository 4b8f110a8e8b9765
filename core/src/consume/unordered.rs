//! The fetch loop of an unordered endpoint. It moves deliveries to the work queue as fast as the
//! prefetch window and flow control allow, and passes suspects to the crash guard.

use std::{pin::pin, sync::Arc};

use tokio::time::Instant;

use super::{
    crash_guard::{CrashGuard, quarantine_delivery},
    prefetch::PrefetchWindow,
    receiver::{ActiveReceiver, StopReason, enqueue_batch, resume_receiver},
};
use crate::{
    error::TransportError,
    flow::AdmissionMode,
    runtime::{TaskGroup, call_broker, sleep_until_optional},
    settle::{SettlementService, is_suspect, needs_count_reset},
    transport::{Delivery, QueueKind, ReceiveEvent},
};

pub(super) struct UnorderedFetcher {
    pub(super) settler: Arc<SettlementService>,
    pub(super) crash_guard: CrashGuard,
    /// Settlements that need a send, and that fetching must not wait for. Each returns whether it
    /// quarantined a message.
    pub(super) settlement_tasks: TaskGroup<bool>,
}

impl UnorderedFetcher {
    pub(super) async fn fetch(
        &mut self,
        active: &mut ActiveReceiver,
    ) -> Result<StopReason, TransportError> {
        self.settler.flow.record_applied_prefetch(active.prefetch);
        let result = self.run_fetch_loop(active).await;
        self.settler.flow.record_applied_prefetch(0);
        result.inspect_err(|_| self.crash_guard.history.record_disconnect())
    }

    async fn run_fetch_loop(
        &mut self,
        active: &mut ActiveReceiver,
    ) -> Result<StopReason, TransportError> {
        let settler = Arc::clone(&self.settler);
        let SettlementService { config, flow, reporter, shutdown, .. } = &*settler;
        let (mut draining, mut flow_states) =
            (pin!(shutdown.draining.cancelled()), flow.subscribe());
        let mut window = PrefetchWindow::new(
            config.worker_count,
            Instant::now(),
            flow.work_queue.started_count(),
        );
        let (mut batch, mut has_suspects) = (Vec::new(), false);
        loop {
            let admission_mode = flow_states.borrow_and_update().admission_mode();
            if has_suspects
                && self.settlement_tasks.is_empty()
                && admission_mode != AdmissionMode::Closed
            {
                self.set_prefetch(active, 0).await?;
                has_suspects = !self.crash_guard.run_suspects(&mut *active.receiver).await?;
                if shutdown.draining.is_cancelled() {
                    return Ok(StopReason::Shutdown);
                }
                continue;
            }
            let prefetch = match admission_mode {
                AdmissionMode::Open => window.size(),
                AdmissionMode::ProbeOnly => 1,
                AdmissionMode::Closed => 0,
            };
            self.set_prefetch(active, prefetch).await?;
            tokio::select! {
                biased;
                () = &mut draining => return self.set_prefetch(active, 0).await.map(|()| StopReason::Shutdown),
                has_quarantined = self.settlement_tasks.wait_for_next() => {
                    has_suspects |= has_quarantined.unwrap_or(false);
                }
                // A receiver may report suspects again at once, which would starve the settlement tasks.
                event = active.receiver.next(&mut batch), if prefetch > 0 && !has_suspects => match event? {
                    ReceiveEvent::Deliveries => {}
                    ReceiveEvent::Suspects => has_suspects = true,
                    ReceiveEvent::MessagesLost(description) => reporter.report_message_loss(description),
                },
                () = flow.wait_for_change(&mut flow_states) => {}
                () = sleep_until_optional(window.next_adjustment_time()) => {}
            }
            let now = Instant::now();
            batch
                .iter()
                .for_each(|delivery| window.record_delivery(delivery.envelope().body.len()));
            self.quarantine_suspects(&mut batch, now);
            enqueue_batch(&flow.work_queue, &mut batch, now);
            window.adjust(now, flow.work_queue.started_count());
        }
    }

    fn quarantine_suspects(&mut self, batch: &mut Vec<Delivery>, received_at: Instant) {
        for mut suspect in batch.extract_if(.., |delivery| is_suspect(delivery)) {
            let settler = Arc::clone(&self.settler);
            suspect.ensure_id();
            self.settlement_tasks
                .spawn(async move { quarantine_delivery(&settler, suspect, received_at).await });
        }
    }

    /// Releases the waiting deliveries that exceed the new `prefetch`. A prefetch of 0 is a pause.
    async fn set_prefetch(
        &mut self,
        active: &mut ActiveReceiver,
        prefetch: usize,
    ) -> Result<(), TransportError> {
        let previous_prefetch = std::mem::replace(&mut active.prefetch, prefetch);
        if previous_prefetch == prefetch {
            return Ok(());
        }
        let flow = &self.settler.flow;
        flow.record_applied_prefetch(previous_prefetch.max(prefetch));
        let mut surplus = flow.work_queue.trim(prefetch);
        if prefetch == 0 {
            call_broker(active.receiver.pause(&mut surplus)).await?;
        } else {
            resume_receiver(&mut *active.receiver, prefetch).await?;
        }
        flow.record_applied_prefetch(prefetch);
        self.quarantine_suspects(&mut surplus, Instant::now());
        for delivery in surplus {
            if needs_count_reset(&delivery, QueueKind::Input) {
                let settler = Arc::clone(&self.settler);
                self.settlement_tasks.spawn(async move {
                    settler.release(delivery, QueueKind::Input).await;
                    false
                });
            } else {
                delivery.release();
            }
        }
        Ok(())
    }
}
