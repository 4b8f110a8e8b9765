//! Tracks the completions of one receiving link until the service has confirmed them.
//!
//! A session has one in flight at a time. If a later one succeeded while an earlier one failed, the
//! earlier message would be delivered again after its successors.

use std::{collections::VecDeque, future::pending, sync::Arc, time::Duration};

use fe2o3_amqp::{Receiver, link::delivery::DeliveryInfo, types::definitions::ReceiverSettleMode};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};

use super::{
    entity::{Entity, LockToken},
    outcomes::{LinkOutcomes, OutcomeReceiver},
    timeouts::{THROTTLE_RETRY_DELAY, with_timeout},
};
use crate::error::{Cause, ClientError, to_client_error};

/// The maximum `LockDuration`, after which a message lock has certainly expired.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// Without sessions, only the unconfirmed completions beyond this count reduce the link credit.
const MAX_UNCONFIRMED: usize = 4096;

pub(crate) struct Completions {
    entity: Entity,
    outcomes: Arc<LinkOutcomes>,
    queued: VecDeque<(DeliveryInfo, LockToken)>,
    in_flight: FuturesUnordered<BoxFuture<'static, Result<(), ClientError>>>,
    has_session_failed: bool,
}

impl Completions {
    pub(crate) fn new(entity: &Entity, link_name: &str) -> Self {
        Self {
            entity: entity.clone(),
            outcomes: entity.connection.outcomes.find_link(link_name),
            queued: VecDeque::new(),
            in_flight: FuturesUnordered::new(),
            has_session_failed: false,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.in_flight.is_empty()
    }

    /// Whether a completion in this session has failed, after which no other is sent.
    pub(crate) fn has_session_failed(&self) -> bool {
        self.has_session_failed
    }

    /// How much link credit to withhold, so that unconfirmed completions stay bounded.
    pub(crate) fn withheld_credit(&self) -> usize {
        let max_unconfirmed = if self.entity.session.is_some() { 0 } else { MAX_UNCONFIRMED };
        (self.queued.len() + self.in_flight.len()).saturating_sub(max_unconfirmed)
    }

    pub(crate) fn push(&mut self, delivery: DeliveryInfo, lock_token: LockToken) {
        if !self.has_session_failed {
            self.queued.push_back((delivery, lock_token));
        }
    }

    /// Sends the queued completions that may be in flight now.
    pub(crate) async fn send_queued(&mut self, link: &Receiver) -> Result<(), ClientError> {
        let mut deliveries = Vec::new();
        while (self.entity.session.is_none() || self.in_flight.is_empty())
            && let Some((delivery, lock_token)) = self.queued.pop_front()
        {
            // The service sends no outcome for a delivery that it lets the receiver settle first.
            if *delivery.rcv_settle_mode() != Some(ReceiverSettleMode::First) {
                let outcome = self.outcomes.register_waiter(delivery.delivery_id());
                self.in_flight
                    .push(confirm_completion(self.entity.clone(), lock_token, outcome).boxed());
            }
            deliveries.push(delivery);
        }
        link.accept_all(deliveries).await.map_err(to_client_error)
    }

    /// Waits until at least one completion is confirmed or has failed. Cancel-safe.
    pub(crate) async fn wait_for_outcomes(&mut self) {
        let Some(first) = self.in_flight.next().await else { return pending().await };
        self.record_result(first);
        while let Some(Some(result)) = self.in_flight.next().now_or_never() {
            self.record_result(result);
        }
    }

    fn record_result(&mut self, result: Result<(), ClientError>) {
        let Err(error) = result else { return };
        let error =
            error.to_transport_error(format_args!("complete a message of `{}`", self.entity.path));
        tracing::warn!(error = ?error.to_string(), "completion failed; the message may be redelivered");
        if self.entity.session.is_some() {
            self.has_session_failed = true;
            self.queued.clear();
        }
    }
}

/// A rejection settles the delivery on the link, so retries go to the management node.
async fn confirm_completion(
    entity: Entity,
    lock_token: LockToken,
    outcome: OutcomeReceiver,
) -> Result<(), ClientError> {
    let deadline = Instant::now() + RETRY_TIMEOUT;
    let mut result = with_timeout(async { outcome.await.map_err(ClientError::other)? }).await;
    while let Err(error) = &result
        && !matches!(
            error.cause,
            Cause::LockLost | Cause::MessageNotFound | Cause::EntityNotFound | Cause::Invalid
        )
        && Instant::now() < deadline
    {
        sleep(THROTTLE_RETRY_DELAY).await;
        result = Box::pin(entity.complete(&lock_token)).await;
    }
    result
}
