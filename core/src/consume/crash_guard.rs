//! Finds and parks a message that kills the process, without parking the messages beside it.
//!
//! A crash raises the delivery count of every unsettled message, so a high count only makes a message a
//! suspect. Suspects are moved to the quarantine queue, and run from there one at a time while no other
//! handler runs. A count that rises there has no other cause but the network, which [`CrashHistory`]
//! allows for.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    crash_history::{CrashHistory, SuspectAction},
    process::Processor,
    select::select_handlers_untranslated,
};
use crate::{
    endpoint::EndpointConfig,
    error::TransportError,
    flow::{AdmissionMode, IsolationLock, Job},
    message::{Failure, MessageId, Reason},
    runtime::{Shutdown, call_broker},
    settle::{
        Settlement, SettlementService, apply_settlement, count_crashes, is_suspect,
        read_crash_count_header,
    },
    transport::{Delivery, QueueKind, Receiver},
};

pub(super) struct CrashGuard {
    pub(super) processor: Arc<Processor>,
    pub(super) isolation: Arc<IsolationLock>,
    pub(super) shutdown: Shutdown,
    pub(super) history: CrashHistory,
}

/// Moves `suspect` to the quarantine queue. Returns whether that succeeded.
pub(super) async fn quarantine_delivery(
    settler: &SettlementService,
    suspect: Delivery,
    received_at: Instant,
) -> bool {
    tracing::warn!(
        endpoint = %settler.config.name(),
        message_id = ?suspect.envelope().id,
        deliveries = suspect.prior_deliveries(),
        "a message keeps coming back unfinished, and will be run alone",
    );
    settler
        .move_to_queue(suspect, QueueKind::Quarantine, settler.config.send_deadline(received_at))
        .await
}

impl CrashGuard {
    /// Runs each suspect in isolation. Returns `false` if a pause or a shutdown came before the end.
    pub(super) async fn run_suspects(
        &mut self,
        receiver: &mut dyn Receiver,
    ) -> Result<bool, TransportError> {
        let Self { processor, isolation, shutdown, history } = self;
        let Some(_exclusive_lock) =
            shutdown.draining.run_until_cancelled(isolation.acquire_exclusive()).await
        else {
            return Ok(false);
        };
        while !shutdown.draining.is_cancelled()
            && processor.flow.admission_mode() != AdmissionMode::Closed
        {
            let Some(suspect) = call_broker(receiver.take_suspect()).await? else {
                return Ok(true);
            };
            handle_suspect(processor, history, suspect).await;
        }
        Ok(false)
    }
}

async fn handle_suspect(processor: &Processor, history: &mut CrashHistory, mut suspect: Delivery) {
    let Processor { config, flow, settler, .. } = processor;
    suspect.ensure_id();
    let id = suspect.envelope().id.clone().unwrap_or_else(MessageId::fresh);
    let received_at = Instant::now();
    match history.decide_action(&id, read_crash_count_header(&suspect), suspect.prior_deliveries())
    {
        SuspectAction::Run => {}
        SuspectAction::Park => {
            let settlement = build_crash_settlement(config, &suspect);
            return apply_settlement(
                settler,
                suspect,
                QueueKind::Quarantine,
                received_at,
                settlement,
            )
            .await;
        }
        // Running this one without its increment would be a crash loop, for as long as sends fail.
        SuspectAction::IncrementCrashCount(count) if is_suspect(&suspect) => {
            let copies = [settler.copy_builder().build_suspect_copy(suspect.envelope(), count)];
            let deadline = config.send_deadline(received_at);
            if !settler.replace_with_copies(suspect, QueueKind::Quarantine, &copies, deadline).await
            {
                history.revert_increment(&id);
            }
            return;
        }
        // The whole bus is waiting, so if the copy fails, the suspect runs as it is.
        SuspectAction::IncrementCrashCount(count) | SuspectAction::ResetDeliveryCount(count) => {
            let copy = settler.copy_builder().build_suspect_copy(suspect.envelope(), count);
            if settler.try_send_copy(&suspect, &copy).await {
                return settler.complete(suspect);
            }
        }
    }
    let is_probe = flow.admission_mode() == AdmissionMode::ProbeOnly;
    let job = Job { delivery: suspect, received_at };
    processor.process(job, QueueKind::Quarantine, is_probe, received_at).await;
    history.record_survival(&id);
}

fn build_crash_settlement(config: &EndpointConfig, poison_message: &Delivery) -> Settlement {
    let attempts = count_crashes(poison_message);
    let cause = format!(
        "{attempts} times, the process died or lost its broker while it ran this message alone"
    );
    let Ok(selection) = select_handlers_untranslated(config, poison_message.envelope()) else {
        return Settlement::Reject(QueueKind::Error, Reason::Crashed, cause);
    };
    let build_failure = |&index: &usize| Failure {
        handler: config.handlers[index].name.clone(),
        reason: Reason::Crashed,
        attempts,
        errors: vec![cause.clone()],
    };
    Settlement::Failed {
        redelivery: None,
        parked: selection.indices.iter().map(build_failure).collect(),
    }
}
