//! The task that owns one receiving link: it grants credit, receives messages and sends settlements.
//!
//! `fe2o3-amqp` can neither revoke credit safely nor report the end of a drain. So credit only
//! increases. A link with too much credit is drained permanently, and stays open until its messages
//! are settled.

use std::{pin::pin, sync::Arc, time::Duration};

use fe2o3_amqp::{
    Receiver,
    link::{RecvError, delivery::DeliveryInfo},
    types::{
        definitions::{self, ErrorCondition},
        messaging::{Body, Modified},
    },
};
use serde_amqp::{lazy::LazyValue, primitives::Uuid};
use surebus_core::transport::Envelope;
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{
    command::{Command, CommandSender, Settlement},
    completions::Completions,
    entity::{Entity, LockToken},
    link::AttachedLink,
    locks::LockTable,
    timeouts::OPERATION_TIMEOUT,
};
use crate::{
    error::{ClientError, to_client_error},
    mapping::{BrokerProperties, build_undecodable_fields, from_amqp_message},
};

/// The delays between checks of whether a settlement has taken effect.
const SETTLEMENT_POLL_DELAYS: [Duration; 4] = [
    Duration::from_millis(10),
    Duration::from_millis(40),
    Duration::from_millis(150),
    Duration::from_millis(400),
];

/// How long a consumer's settlements wait for a drain. A shutdown may allow 2 s for both.
const CONSUMER_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct LockedMessage {
    /// Its key in the [`LockTable`].
    pub(crate) lock_id: u64,
    pub(crate) envelope: Envelope,
    pub(crate) broker_properties: BrokerProperties,
}

pub(crate) struct ReceiveLoop {
    attached: AttachedLink<Receiver>,
    locks: Arc<LockTable>,
    command_sender: mpsc::WeakUnboundedSender<Command>,
    message_sender: mpsc::UnboundedSender<LockedMessage>,
    /// Whether the link belongs to a scan, whose messages are already parked.
    is_scan: bool,
    link_name: Arc<str>,
    is_stopped: bool,
    /// Whether a drain was sent, and the service may still have credit to use.
    is_draining: bool,
    /// The lock that was abandoned or released last.
    last_returned_lock: Option<LockToken>,
    completions: Completions,
    /// These are notified once every completion is confirmed.
    flush_waiters: Vec<oneshot::Sender<()>>,
}

type ReceiveResult = Result<fe2o3_amqp::Delivery<Body<LazyValue>>, RecvError>;

impl ReceiveLoop {
    pub(crate) fn new(
        attached: AttachedLink<Receiver>,
        locks: &Arc<LockTable>,
        command_sender: &CommandSender,
        message_sender: mpsc::UnboundedSender<LockedMessage>,
        is_scan: bool,
    ) -> Self {
        let (link_name, locks, command_sender) =
            (attached.link.name().into(), Arc::clone(locks), command_sender.downgrade());
        let completions = Completions::new(&locks.entity, attached.link.name());
        Self {
            attached,
            locks,
            command_sender,
            message_sender,
            is_scan,
            link_name,
            is_stopped: false,
            is_draining: false,
            last_returned_lock: None,
            completions,
            flush_waiters: Vec::new(),
        }
    }

    /// Runs until the link fails, or every sender of `commands` is dropped.
    pub(crate) async fn run(
        mut self,
        mut commands: mpsc::UnboundedReceiver<Command>,
        error_sender: oneshot::Sender<ClientError>,
    ) {
        let result = self.process_events(&mut commands).await;
        drop(commands);
        match result {
            Ok(()) => {
                let _ = timeout(OPERATION_TIMEOUT, self.finish_completions()).await;
                if !self.locks.is_session() {
                    let _ = self.wait_for_quiescence().await;
                }
            }
            Err(error) => drop(error_sender.send(error)),
        }
        self.attached.close(Receiver::close).await;
    }

    async fn process_events(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<Command>,
    ) -> Result<(), ClientError> {
        let (locks, mut batch) = (Arc::clone(&self.locks), Vec::new());
        loop {
            let capacity_changed = locks.capacity_changed.notified();
            let credit = locks.free_capacity();
            batch.extend(std::iter::from_fn(|| commands.try_recv().ok()));
            self.apply_commands(&mut batch).await?;
            let credit = credit.saturating_sub(self.completions.withheld_credit());
            let credit = u32::try_from(credit).unwrap_or(u32::MAX);
            if !self.is_stopped && credit > self.attached.link.credit() {
                self.attached.link.set_credit(credit).await.map_err(to_client_error)?;
            }
            tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => batch.push(command),
                    None => return Ok(()),
                },
                received = self.attached.link.recv() => self.handle_delivery(received).await?,
                () = self.completions.wait_for_outcomes() => {}
                () = capacity_changed, if !self.is_stopped => {}
            }
        }
    }

    async fn apply_commands(&mut self, batch: &mut Vec<Command>) -> Result<(), ClientError> {
        let [mut abandoned, mut released] = [const { Vec::new() }; 2];
        for command in batch.drain(..) {
            let (delivery, settlement) = match command {
                Command::Settle(delivery, settlement) => (delivery, settlement),
                Command::StopFetching => {
                    self.stop_fetching().await?;
                    continue;
                }
                Command::Flush(waiter) => {
                    self.flush_waiters.push(waiter);
                    continue;
                }
            };
            let lock_token = self.read_lock_token(&delivery)?;
            if settlement != Settlement::Complete {
                self.last_returned_lock = Some(lock_token.clone());
            }
            match settlement {
                Settlement::Complete => self.completions.push(delivery, lock_token),
                // A session's message returns when the link closes, and fetching more would delay that.
                _ if self.locks.is_session() => {
                    self.is_stopped |= settlement == Settlement::Abandon
                }
                Settlement::Abandon => abandoned.push(delivery),
                Settlement::Release => released.push(delivery),
            }
        }
        let link = &self.attached.link;
        let abandon_outcome = Modified {
            delivery_failed: Some(true),
            undeliverable_here: Some(false),
            message_annotations: None,
        };
        self.completions.send_queued(link).await?;
        if self.is_draining && !(abandoned.is_empty() && released.is_empty()) {
            // Until the drain has taken effect, these would be redelivered to this link.
            let drain_timeout =
                if self.is_scan { OPERATION_TIMEOUT } else { CONSUMER_DRAIN_TIMEOUT };
            let _ = timeout(drain_timeout, wait_for_settlement(&self.locks.entity, None)).await;
            self.is_draining = false;
        }
        link.modify_all(abandoned, abandon_outcome).await.map_err(to_client_error)?;
        link.release_all(released).await.map_err(to_client_error)?;
        if self.completions.has_session_failed() {
            self.is_stopped = true;
            self.locks.end_session();
            self.flush_waiters.clear();
        } else if self.completions.is_empty() {
            self.notify_flush_waiters();
        }
        Ok(())
    }

    fn notify_flush_waiters(&mut self) {
        for waiter in self.flush_waiters.drain(..) {
            let (entity, last_returned_lock) =
                (self.locks.entity.clone(), self.last_returned_lock.clone());
            tokio::spawn(async move {
                if entity.session.is_none() {
                    wait_for_settlement(&entity, last_returned_lock).await;
                }
                let _ = waiter.send(());
            });
        }
    }

    /// Closing the link would return the messages whose completions are not confirmed.
    async fn finish_completions(&mut self) -> Result<(), ClientError> {
        self.stop_fetching().await?;
        loop {
            self.completions.send_queued(&self.attached.link).await?;
            if self.completions.is_empty() {
                return Ok(());
            }
            tokio::select! {
                () = self.completions.wait_for_outcomes() => {}
                received = self.attached.link.recv() => self.handle_delivery(received).await?,
            }
        }
    }

    async fn stop_fetching(&mut self) -> Result<(), ClientError> {
        // A session needs no drain: no other receiver could get the messages that its remaining
        // credit fetches.
        let must_drain = self.attached.link.credit() > 0 && !self.locks.is_session();
        if !std::mem::replace(&mut self.is_stopped, true) && must_drain {
            self.attached.link.drain().await.map_err(to_client_error)?;
            self.is_draining = true;
        }
        Ok(())
    }

    async fn handle_delivery(&mut self, received: ReceiveResult) -> Result<(), ClientError> {
        let (delivery, message) = match received {
            Ok(received) => {
                let (delivery, message) = received.into_parts();
                (delivery, Some(from_amqp_message(message)))
            }
            Err(RecvError::MessageDecode(error)) if self.is_scan => (error.info, None),
            Err(RecvError::MessageDecode(error)) => {
                return self.dead_letter_undecodable(error.info).await;
            }
            Err(error) => return Err(to_client_error(error)),
        };
        let lock_token = self.read_lock_token(&delivery)?;
        let broker_properties =
            message.as_ref().map(|(_, broker_properties)| *broker_properties).unwrap_or_default();
        let insert_lock = |command_sender| {
            self.locks.try_insert(
                lock_token.clone(),
                delivery.clone(),
                command_sender,
                broker_properties,
            )
        };
        match (self.command_sender.upgrade().and_then(insert_lock), message) {
            (Some(lock_id), Some((envelope, broker_properties))) => {
                let _ = self.message_sender.send(LockedMessage {
                    lock_id,
                    envelope,
                    broker_properties,
                });
            }
            // A scan keeps an undecodable message locked, so the window grows to compensate.
            (Some(_), None) => self.locks.set_window(self.locks.window() + 1),
            // The message returns when the link closes, and no later message may be accepted.
            (None, _) if self.locks.is_session() => self.locks.set_window(0),
            // The message was in transit when the window was reduced.
            (None, _) => {
                self.last_returned_lock = Some(lock_token);
                self.attached.link.release(delivery).await.map_err(to_client_error)?;
            }
        }
        Ok(())
    }

    /// The bus cannot process a message that the AMQP client cannot decode, so the transport parks it.
    async fn dead_letter_undecodable(&mut self, delivery: DeliveryInfo) -> Result<(), ClientError> {
        tracing::error!(queue = %self.locks.entity.path, "parked a message that the AMQP client cannot decode");
        let condition = ErrorCondition::Custom("com.microsoft:dead-letter".into());
        let error = definitions::Error::new(condition, None, build_undecodable_fields());
        self.attached.link.reject(delivery, error).await.map_err(to_client_error)
    }

    /// Waits until the service has processed the drain and the settlements. If the link closed
    /// earlier, messages that were sent before the drain would stay locked, and settled messages
    /// could be redelivered.
    async fn wait_for_quiescence(&mut self) -> Result<(), ClientError> {
        self.stop_fetching().await?;
        let has_credit = self.attached.link.credit() > 0;
        let mut needs_round_trip = has_credit;
        while self.last_returned_lock.is_some() || needs_round_trip {
            let (entity, last_returned_lock) =
                (self.locks.entity.clone(), self.last_returned_lock.take());
            // A released message can be redelivered on the remaining credit, after the response
            // that confirms its release. So the final round trip starts after every release has
            // taken effect.
            needs_round_trip = has_credit && last_returned_lock.is_some();
            let mut settlement_wait = pin!(wait_for_settlement(&entity, last_returned_lock));
            loop {
                tokio::select! {
                    biased;
                    received = self.attached.link.recv() => self.handle_delivery(received).await?,
                    () = &mut settlement_wait => break,
                }
            }
        }
        Ok(())
    }

    /// The tag of a delivery is its lock token, in the byte order of a .NET GUID.
    fn read_lock_token(&self, delivery: &DeliveryInfo) -> Result<LockToken, ClientError> {
        let uuid = uuid::Uuid::from_slice_le(delivery.delivery_tag())
            .map_err(|_| ClientError::other("the delivery tag of a message is not a lock token"))?;
        Ok(LockToken {
            uuid: Uuid::from(uuid.into_bytes()),
            link_name: Arc::clone(&self.link_name),
        })
    }
}

/// Waits for a round trip, and until the settlement of `last_returned_lock` has taken effect.
///
/// The outcome of an abandon or a release is not awaited. Instead, a failure to renew the lock
/// shows that it has been settled.
async fn wait_for_settlement(entity: &Entity, last_returned_lock: Option<LockToken>) {
    let Some(last_returned_lock) = last_returned_lock else { return drop(entity.ping().await) };
    for delay in SETTLEMENT_POLL_DELAYS {
        if entity.renew_locks(std::slice::from_ref(&last_returned_lock)).await.is_err() {
            return;
        }
        sleep(delay).await;
    }
}
