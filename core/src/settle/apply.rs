//! Carries out a [`Settlement`].

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    crash_count::copy_crash_count,
    decision::Settlement,
    fault::{publish_fault, send_rejection_reply},
    receipt::settle_with_receipt,
    settler::SettlementService,
};
use crate::{
    message::{header_names, summarize_failures},
    transport::{Delivery, Outgoing, QueueKind},
};

/// Settles `delivery`, which was received from `queue` at `received_at`.
pub(crate) async fn apply_settlement(
    settler: &SettlementService,
    delivery: Delivery,
    queue: QueueKind,
    received_at: Instant,
    settlement: Settlement,
) {
    if let Some(receipt) = delivery.receipt().cloned() {
        return settle_with_receipt(settler, delivery, &receipt, settlement).await;
    }
    let SettlementService { config, producer, reporter, .. } = settler;
    let (builder, deadline) = (settler.copy_builder(), config.send_deadline(received_at));
    let original = Arc::clone(delivery.envelope());
    let (endpoint, message_id) = (config.name(), &original.id);
    let replace_with = |delivery, mut copies: Vec<Outgoing>| async move {
        producer
            .claim_check
            .prepare_copies(&mut copies, producer.capabilities().limits.header_bytes);
        settler.replace_with_copies(delivery, queue, &copies, deadline).await
    };
    match settlement {
        Settlement::Complete => settler.complete_and_release_blob(delivery, false),
        Settlement::Ignore => {
            producer.telemetry.counters.ignored.increment();
            settler.complete_and_release_blob(delivery, false);
        }
        Settlement::Release => settler.release(delivery, queue).await,
        Settlement::NotYetDue(remaining) => {
            // The copy continues the same delay, so it keeps the original's pin.
            let mut copy = builder.build_early_copy(&original, remaining);
            if original.header(header_names::CRASH_COUNT).is_some() {
                copy_crash_count(&delivery, &mut copy);
            }
            settler.replace_with_copies(delivery, queue, &[copy], deadline).await;
        }
        Settlement::Defer { delay, deferral_count } => {
            tracing::debug!(%endpoint, ?message_id, ?delay, "deferring a message whose type or handler is unknown");
            replace_with(
                delivery,
                vec![builder.build_deferred_copy(&original, delay, deferral_count)],
            )
            .await;
        }
        Settlement::Reject(parking_queue, reason, cause) => {
            let copy = builder.build_rejected_copy(&original, parking_queue, reason, &cause);
            if replace_with(delivery, vec![copy]).await {
                let metrics = &reporter.metrics;
                if parking_queue == QueueKind::Error { &metrics.parked } else { &metrics.skipped }
                    .increment(1);
                tracing::warn!(%endpoint, ?message_id, ?cause, "parked in {}", parking_queue.name(endpoint));
                if original.reply_to.is_some() {
                    send_rejection_reply(producer, endpoint, &original, reason, cause).await;
                }
            }
        }
        Settlement::Failed { redelivery, parked } => {
            let redelivery_copy = redelivery.map(|plan| {
                if !plan.failures.is_empty() {
                    let cause = summarize_failures(&plan.failures);
                    reporter.metrics.redelivered.increment(1);
                    tracing::warn!(%endpoint, ?message_id, ?cause, delay = ?plan.delay, "redelivering");
                }
                let (is_any_busy, mut copy) = (plan.is_any_busy, builder.build_redelivery_copy(&original, plan));
                if is_any_busy {
                    copy_crash_count(&delivery, &mut copy);
                }
                copy
            });
            let copies =
                redelivery_copy.into_iter().chain(builder.build_failed_copy(&original, &parked));
            if replace_with(delivery, copies.collect()).await && !parked.is_empty() {
                let cause = summarize_failures(&parked);
                reporter.metrics.parked.increment(1);
                tracing::error!(%endpoint, ?message_id, ?cause, "parked in {}", QueueKind::Error.name(endpoint));
                publish_fault(producer, config, &original, parked).await;
            }
        }
    }
}
