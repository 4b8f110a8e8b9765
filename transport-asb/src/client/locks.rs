//! The message locks that are held on one entity, and their renewal.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use fe2o3_amqp::link::delivery::DeliveryInfo;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep},
};

use super::{
    command::{Command, CommandSender, Settlement},
    entity::{Entity, LockToken},
    timeouts::OPERATION_TIMEOUT,
};
use crate::{error::Cause, mapping::BrokerProperties};

const RENEWAL_POLL_INTERVAL: Duration = Duration::from_millis(250);
const RENEWAL_BATCH_SIZE: usize = 100;

/// The minimum `LockDuration` of the service. It is assumed if the local clock and the service's
/// disagree.
const MIN_LOCK_DURATION: Duration = Duration::from_secs(5);

/// This interval keeps a lock of one minute even if the local clock is far behind the service's.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(20);

pub(crate) struct LockTable {
    pub(crate) entity: Entity,
    table: Mutex<TableState>,
    /// Notified when the window may have capacity for more messages.
    pub(crate) capacity_changed: Notify,
    lock_added: Notify,
}

#[derive(Default)]
struct TableState {
    held: HashMap<u64, Lock>,
    next_id: u64,
    window: usize,
    /// When the session lock expires. The messages of a session have no locks of their own.
    session_expires_at: Option<Instant>,
}

struct Lock {
    token: LockToken,
    delivery: DeliveryInfo,
    sequence: i64,
    /// Keeps the link open for as long as this lock is in the table.
    command_sender: CommandSender,
    renew_at: Instant,
    expires_at: Instant,
    state: LockState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LockState {
    Held,
    Lost,
    /// This process has moved the message to the dead-letter queue.
    Parked,
}

impl LockTable {
    pub(crate) fn new(entity: Entity) -> Self {
        Self {
            entity,
            table: Mutex::default(),
            capacity_changed: Notify::new(),
            lock_added: Notify::new(),
        }
    }

    pub(crate) fn set_window(&self, window: usize) {
        self.table.lock().window = window;
        self.capacity_changed.notify_waiters();
    }

    pub(crate) fn window(&self) -> usize {
        self.table.lock().window
    }

    pub(crate) fn len(&self) -> usize {
        self.table.lock().held.len()
    }

    /// The number of locks that were ever inserted.
    pub(crate) fn total_count(&self) -> u64 {
        self.table.lock().next_id
    }

    pub(crate) fn is_session(&self) -> bool {
        self.entity.session.is_some()
    }

    /// Sets the expiry of the session lock. Returns `false` if that has already expired, because
    /// the bus may then have skipped a message that it considered lost.
    pub(crate) fn extend_session(&self, expires_at: Instant) -> bool {
        let mut table = self.table.lock();
        let is_held = table.session_expires_at.is_none_or(|expires_at| Instant::now() < expires_at);
        if is_held {
            table.set_session_expiry(expires_at);
        }
        is_held
    }

    /// Marks every message of the session as lost.
    pub(crate) fn end_session(&self) {
        self.table.lock().set_session_expiry(Instant::now());
    }

    /// Waits until the earlier completions in the session of message `lock_id` are confirmed. Returns
    /// `false` if one has failed, or the message is no longer held.
    pub(crate) async fn wait_for_completions(&self, lock_id: u64) -> bool {
        let (sender, receiver) = oneshot::channel();
        if let Some(lock) = self.table.lock().held.get(&lock_id) {
            let _ = lock.command_sender.send(Command::Flush(sender));
        } else {
            return false;
        }
        receiver.await.is_ok()
    }

    /// How many more messages may be held.
    pub(crate) fn free_capacity(&self) -> usize {
        let table = self.table.lock();
        table.window.saturating_sub(table.held.len())
    }

    /// Returns the id of the new lock, or `None` if the window is full.
    pub(crate) fn try_insert(
        &self,
        token: LockToken,
        delivery: DeliveryInfo,
        command_sender: CommandSender,
        broker_properties: BrokerProperties,
    ) -> Option<u64> {
        let mut table = self.table.lock();
        if table.held.len() >= table.window {
            return None;
        }
        let ((renew_at, expires_at), lock_id) =
            (compute_lock_deadlines(broker_properties.locked_until), table.next_id);
        let (expires_at, sequence) =
            (table.session_expires_at.unwrap_or(expires_at), broker_properties.sequence);
        table.next_id += 1;
        let lock = Lock {
            token,
            delivery,
            sequence,
            command_sender,
            renew_at,
            expires_at,
            state: LockState::Held,
        };
        table.held.insert(lock_id, lock);
        self.lock_added.notify_one();
        Some(lock_id)
    }

    pub(crate) fn state(&self, lock_id: u64) -> LockState {
        self.table.lock().held.get(&lock_id).map_or(LockState::Lost, Lock::state)
    }

    pub(crate) fn token(&self, lock_id: u64) -> Option<LockToken> {
        self.table.lock().held.get(&lock_id).map(|lock| lock.token.clone())
    }

    pub(crate) fn sequence(&self, lock_id: u64) -> Option<i64> {
        self.table.lock().held.get(&lock_id).map(|lock| lock.sequence)
    }

    /// A renewal that races with parking reports a lost lock, so `Parked` is never overwritten.
    pub(crate) fn set_state(&self, lock_id: u64, state: LockState) {
        let mut table = self.table.lock();
        if state == LockState::Lost && self.is_session() {
            table.set_session_expiry(Instant::now());
        }
        if let Some(lock) =
            table.held.get_mut(&lock_id).filter(|lock| lock.state != LockState::Parked)
        {
            lock.state = state;
        }
    }

    /// Returns whether the lock was still held.
    pub(crate) fn settle(&self, lock_id: u64, settlement: Settlement) -> bool {
        let mut table = self.table.lock();
        // The mutex is held, so that the link receives the settlement before it sees the free capacity.
        let Some(lock) = table.held.remove(&lock_id) else { return false };
        let was_held = lock.settle(settlement);
        self.capacity_changed.notify_waiters();
        was_held
    }

    pub(crate) fn settle_all(&self, settlement: Settlement) {
        for (_, lock) in self.table.lock().held.drain() {
            lock.settle(settlement);
        }
    }

    /// Renews each lock before it expires. Never returns.
    pub(crate) async fn run_renewal_loop(self: Arc<Self>) {
        loop {
            if self.len() == 0 {
                self.lock_added.notified().await;
            }
            sleep(RENEWAL_POLL_INTERVAL).await;
            for batch in self
                .collect_due_locks()
                .chunk_by(|a, b| a.1.link_name == b.1.link_name)
                .flat_map(|same_link| same_link.chunks(RENEWAL_BATCH_SIZE))
            {
                let (locks, batch) = (Arc::clone(&self), batch.to_vec());
                tokio::spawn(async move {
                    // One lost lock fails the whole batch, and the response does not identify it.
                    if !locks.renew_batch(&batch).await {
                        join_all(batch.chunks(1).map(|single_lock| locks.renew_batch(single_lock)))
                            .await;
                    }
                });
            }
        }
    }

    fn collect_due_locks(&self) -> Vec<(u64, LockToken)> {
        let (now, mut due) = (Instant::now(), Vec::new());
        for (lock_id, lock) in &mut self.table.lock().held {
            if lock.renew_at <= now
                && lock.state == LockState::Held
                && !lock.command_sender.is_closed()
            {
                lock.renew_at = now + OPERATION_TIMEOUT;
                due.push((*lock_id, lock.token.clone()));
            }
        }
        due.sort_unstable_by_key(|(lock_id, _)| *lock_id);
        due
    }

    /// Returns `false` if each lock of `batch` must be renewed separately.
    async fn renew_batch(&self, batch: &[(u64, LockToken)]) -> bool {
        let tokens: Vec<_> = batch.iter().map(|(_, token)| token.clone()).collect();
        let result = self.entity.renew_locks(&tokens).await;
        let is_lost = result
            .as_ref()
            .is_err_and(|error| matches!(error.cause, Cause::LockLost | Cause::MessageNotFound));
        let is_partial = result.as_ref().map_or_else(
            |error| error.cause == Cause::Invalid,
            |expirations| expirations.len() != batch.len(),
        );
        if batch.len() > 1 && (is_lost || is_partial) {
            return false;
        }
        let mut table = self.table.lock();
        for (index, (lock_id, _)) in batch.iter().enumerate() {
            let Some(lock) = table.held.get_mut(lock_id) else { continue };
            match &result {
                Ok(expirations) => {
                    (lock.renew_at, lock.expires_at) =
                        compute_lock_deadlines(expirations.get(index).copied())
                }
                Err(_) if is_lost && lock.state == LockState::Held => lock.state = LockState::Lost,
                Err(_) => lock.renew_at = Instant::now() + 2 * RENEWAL_POLL_INTERVAL,
            }
        }
        true
    }
}

impl TableState {
    fn set_session_expiry(&mut self, expires_at: Instant) {
        self.session_expires_at = Some(expires_at);
        self.held.values_mut().for_each(|lock| lock.expires_at = expires_at);
    }
}

impl Lock {
    fn state(&self) -> LockState {
        match self.state {
            LockState::Held
                if self.command_sender.is_closed() || Instant::now() >= self.expires_at =>
            {
                LockState::Lost
            }
            state => state,
        }
    }

    /// The settlement is sent even if the lock appears lost. That is harmless, and both ends of the
    /// link track the delivery until it is settled.
    fn settle(self, settlement: Settlement) -> bool {
        let state = self.state();
        let settlement = if state == LockState::Parked { Settlement::Release } else { settlement };
        let _ = self.command_sender.send(Command::Settle(self.delivery, settlement));
        state != LockState::Lost
    }
}

/// Returns when to renew a lock and when to consider it lost. `locked_until` is by the service's clock.
pub(crate) fn compute_lock_deadlines(locked_until: Option<SystemTime>) -> (Instant, Instant) {
    let remaining = locked_until
        .and_then(|time| time.duration_since(SystemTime::now()).ok())
        .unwrap_or_default();
    let (now, remaining) =
        (Instant::now(), remaining.clamp(MIN_LOCK_DURATION / 2, 60 * MIN_LOCK_DURATION));
    (now + (remaining / 3).min(MAX_RENEWAL_INTERVAL), now + remaining.max(MIN_LOCK_DURATION))
}
