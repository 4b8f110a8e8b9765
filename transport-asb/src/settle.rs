//! Settles the deliveries of a receiver.

use std::{sync::Arc, time::Duration};

use surebus_core::{
    Reason,
    transport::{
        Confirmation, Delivery, Envelope, SendOutcome, Settler, TransportError,
        header_names::{ERROR, REASON},
    },
};
use tokio::time::sleep;

use crate::{
    client::{
        Entity, LockState, LockTable, LockToken, LockedMessage, Settlement, find_first_sequence,
    },
    error::{Cause, ClientError},
    mapping::build_parking_properties,
};

/// The delays between checks of whether a completed message has been removed.
const COMPLETION_POLL_DELAYS_MS: [u64; 6] = [20, 80, 300, 1_000, 4_000, 15_000];

/// The service's limit on a dead-letter description.
const MAX_DESCRIPTION_BYTES: usize = 4096;
/// The length that is tried next if the message would exceed the size limit.
const SHORT_DESCRIPTION_BYTES: usize = 256;

pub(crate) struct LockSettler(pub(crate) Arc<LockTable>);

impl LockSettler {
    pub(crate) fn deliver(self: &Arc<Self>, message: LockedMessage) -> Delivery {
        let LockedMessage { lock_id, envelope, broker_properties } = message;
        Delivery::new(
            Arc::new(envelope),
            broker_properties.prior_deliveries,
            lock_id,
            Arc::clone(self) as _,
        )
    }
}

impl Settler for LockSettler {
    fn complete(&self, token: u64) -> bool {
        self.0.settle(token, Settlement::Complete)
    }

    fn release(&self, delivery: &Delivery) {
        self.0.settle(delivery.token(), Settlement::Abandon);
    }

    fn is_held(&self, token: u64) -> bool {
        self.0.state(token) != LockState::Lost
    }

    fn park(&self, token: u64, parked: &Envelope) -> Option<Confirmation> {
        if self.0.state(token) == LockState::Parked {
            return Some(Confirmation::ready(SendOutcome::Stored));
        }
        let (confirmer, confirmation) = Confirmation::channel();
        let (locks, parked) = (Arc::clone(&self.0), parked.clone());
        self.0.entity.connection.context.spawn_task(async move {
            // In a session, parking must not overtake the completion of an earlier message.
            let is_in_order = !locks.is_session() || locks.wait_for_completions(token).await;
            let result = match locks.token(token).filter(|_| is_in_order) {
                Some(lock) => dead_letter_message(&locks.entity, &lock, &parked).await,
                None => {
                    Err(ClientError::new(Cause::LockLost, "the receiver of the message is closed"))
                }
            };
            match &result {
                Ok(()) => locks.set_state(token, LockState::Parked),
                Err(error) if error.cause == Cause::LockLost => {
                    locks.set_state(token, LockState::Lost)
                }
                Err(_) => {}
            }
            let map_error = |error: ClientError| {
                error.to_transport_error(format_args!(
                    "dead-letter a message of `{}`",
                    locks.entity.path
                ))
            };
            confirmer.resolve(result.map(|()| SendOutcome::Stored).map_err(map_error));
        });
        Some(confirmation)
    }

    fn watch_completion(&self, token: u64) -> Option<Confirmation> {
        let (entity, sequence) = (self.0.entity.clone(), self.0.sequence(token)?);
        let (confirmer, confirmation) = Confirmation::channel();
        let context = &self.0.entity.connection.context;
        context.spawn_task(async move {
            confirmer.resolve(wait_until_removed(&entity, sequence).await)
        });
        Some(confirmation)
    }
}

/// Moves a message to the dead-letter queue, with as many of the parking headers of `parked` as fit.
async fn dead_letter_message(
    entity: &Entity,
    lock: &LockToken,
    parked: &Envelope,
) -> Result<(), ClientError> {
    let reason = parked.header(REASON).unwrap_or(Reason::Other.as_str());
    let error = parked.header(ERROR).unwrap_or_default();
    let truncate = |bytes| &error[..error.floor_char_boundary(bytes)];

    let all_properties = build_parking_properties(parked);

    let mut result = Ok(());
    for (description, properties) in [
        (truncate(MAX_DESCRIPTION_BYTES), &all_properties[..]),
        (truncate(SHORT_DESCRIPTION_BYTES), &[]),
        ("", &[]),
    ] {
        result = entity.dead_letter(lock, reason, description, properties).await;
        // The service reports headers that are too large as an exceeded quota, too.
        let is_too_large = |error: &ClientError| {
            matches!(error.cause, Cause::TooLarge | Cause::Invalid | Cause::QuotaExceeded)
        };
        if !result.as_ref().is_err_and(is_too_large) {
            break;
        }
    }
    result
}

/// A peek shows a message for as long as the entity has it, locked or not, so this also covers a
/// completion that is retried or whose outcome is lost with its link.
async fn wait_until_removed(entity: &Entity, sequence: i64) -> Result<SendOutcome, TransportError> {
    for delay in COMPLETION_POLL_DELAYS_MS {
        sleep(Duration::from_millis(delay)).await;
        if find_first_sequence(entity, sequence).await.is_ok_and(|first| first != Some(sequence)) {
            return Ok(SendOutcome::Stored);
        }
    }
    Err(TransportError::unknown(format!("`{}` may still have a completed message", entity.path)))
}
