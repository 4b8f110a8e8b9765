//! Receiving: message locks, their renewal and loss, and settlement.

use std::sync::Arc;

use fe2o3_amqp_types::primitives::{SimpleValue, Value};

use super::route::{DEAD_LETTER_DESCRIPTION, DEAD_LETTER_REASON};
use super::stored_message::{Lock, MessageState};
use super::{EntityKind, LinkId, LockToken, Namespace, Node, Status, StoredMessage, SubQueue};
use crate::clock::{self, MAX_MILLIS, Millis};
use crate::error::{ARGUMENT, LOCK_LOST, MESSAGE_NOT_FOUND, NOT_ALLOWED, Result, check_max_length};
use crate::message::Message;

const MAX_REASON_CHARS: usize = 4096;

/// Application properties to set while settling.
pub type PropertyChanges = Vec<(String, Value)>;

#[derive(Clone, Copy, PartialEq)]
pub enum Settlement {
    Complete,
    Abandon,
    /// Requeues the message without incrementing its delivery count.
    Release,
    Defer,
    DeadLetter,
}

/// Whether a lock that ends without a settlement increments the delivery count.
#[derive(Clone, Copy, PartialEq)]
pub enum LockLoss {
    Counted,
    Uncounted,
}

impl Namespace {
    pub fn check_receivable(&self, node: &Node) -> Result<()> {
        let entity = self.entity(&node.key)?;
        NOT_ALLOWED.ensure(entity.kind != EntityKind::Topic, "Cannot receive from a topic.")?;
        NOT_ALLOWED.ensure(
            node.sub_queue != SubQueue::Main || entity.settings.forward_to.is_none(),
            "Cannot create a message receiver on an entity with auto-forwarding enabled.",
        )?;
        entity.check_status(Status::ReceiveDisabled)
    }

    pub(super) fn lock_deadline(&self, node: &Node) -> Result<Millis> {
        let duration = self.entity(&node.key)?.settings.lock_duration;
        Ok(clock::now() + duration.min(self.max_lock_duration.unwrap_or(MAX_MILLIS)))
    }

    /// Returns the next message of `session`. Locks it for `owner`, or deletes it if `owner` is
    /// `None`.
    pub fn receive(
        &mut self,
        node: &Node,
        session: &str,
        owner: Option<LinkId>,
    ) -> Option<StoredMessage> {
        self.queue(node).ok()?.first_ready(session)?;
        self.fire_node_timers(node).ok()?;
        let sequence = self.queue(node).ok()?.first_ready(session)?;
        self.lock_or_remove(node, sequence, owner).ok()
    }

    pub fn receive_deferred(
        &mut self,
        node: &Node,
        session: &str,
        sequences: &[i64],
        owner: Option<LinkId>,
    ) -> Result<Vec<StoredMessage>> {
        for &sequence in sequences {
            let deferred = self.queue(node)?.get(sequence).filter(|stored| {
                stored.state == MessageState::Deferred
                    && stored.lock.is_none()
                    && stored.session == session
            });
            let expired = deferred
                .and_then(|stored| stored.expires_at)
                .is_some_and(|time| time <= clock::now());
            let found = deferred.is_some() && !expired;
            if expired && let Some(stored) = self.queue_mut(node)?.remove(sequence) {
                self.expire(node, stored)?;
            }
            MESSAGE_NOT_FOUND.ensure(found, "Failed to lock one or more specified messages.")?;
        }
        sequences.iter().map(|&sequence| self.lock_or_remove(node, sequence, owner)).collect()
    }

    fn lock_or_remove(
        &mut self,
        node: &Node,
        sequence: i64,
        owner: Option<LinkId>,
    ) -> Result<StoredMessage> {
        let locked_until = self.lock_deadline(node)?;
        let queue = self.queue_mut(node)?;
        let not_found = || MESSAGE_NOT_FOUND.error("The message does not exist.");
        let mut stored = queue.remove(sequence).ok_or_else(not_found)?;
        if owner.is_some() {
            let locked_until = queue
                .session_locks
                .get(&stored.session)
                .map_or(locked_until, |lock| lock.locked_until);
            stored.lock =
                Some(Lock { token: fastrand::u128(..).to_be_bytes(), locked_until, owner });
            queue.insert(stored.clone());
        }
        Ok(stored)
    }

    fn find_locked(&self, node: &Node, token: LockToken) -> Result<&StoredMessage> {
        let is_lock_valid = |stored: &&StoredMessage| {
            stored.lock.is_some_and(|lock| lock.owner.is_some())
                && stored.next_deadline().is_none_or(|locked_until| locked_until > clock::now())
        };
        self.queue(node)?.locked_by(token).filter(is_lock_valid).ok_or_else(|| {
            LOCK_LOST.error(
                "The lock supplied is invalid. Either the lock expired, or the message has \
                 already been removed from the queue.",
            )
        })
    }

    /// Renews all of the locks or none.
    pub fn renew(&mut self, node: &Node, tokens: &[LockToken]) -> Result<Millis> {
        let sessions = self.requires_session(node)?;
        NOT_ALLOWED
            .ensure(!sessions, "A session's messages have no locks of their own to renew.")?;
        let locked_sequences =
            tokens.iter().map(|&token| Ok(self.find_locked(node, token)?.sequence));
        let (locked_sequences, locked_until) =
            (locked_sequences.collect::<Result<Vec<_>>>()?, self.lock_deadline(node)?);
        for sequence in locked_sequences {
            self.update_lock(node, sequence, |lock| lock.locked_until = locked_until)?;
        }
        Ok(locked_until)
    }

    fn update_lock(
        &mut self,
        node: &Node,
        sequence: i64,
        change: impl Fn(&mut Lock),
    ) -> Result<()> {
        let queue = self.queue_mut(node)?;
        if let Some(mut stored) = queue.remove(sequence) {
            stored.lock.iter_mut().for_each(change);
            queue.insert(stored);
        }
        Ok(())
    }

    /// A refused settlement changes nothing, and leaves the message locked.
    pub fn settle(
        &mut self,
        node: &Node,
        token: LockToken,
        settlement: Settlement,
        changes: &PropertyChanges,
    ) -> Result<()> {
        let mut stored = self.find_locked(node, token)?.clone();
        NOT_ALLOWED.ensure(
            settlement != Settlement::DeadLetter || node.sub_queue == SubQueue::Main,
            "A message in a dead-letter queue cannot be dead-lettered.",
        )?;
        if !changes.is_empty() {
            apply_property_changes(Arc::make_mut(&mut stored.message), changes)?;
        }
        self.queue_mut(node)?.remove(stored.sequence);
        match settlement {
            Settlement::Complete => Ok(()),
            Settlement::Abandon => self.requeue(node, stored, LockLoss::Counted),
            Settlement::Release => self.requeue(node, stored, LockLoss::Uncounted),
            Settlement::DeadLetter => self.dead_letter(node, stored),
            Settlement::Defer => {
                let (state, failed_deliveries) =
                    (MessageState::Deferred, stored.failed_deliveries + 1);
                self.queue_mut(node)?.insert(StoredMessage {
                    state,
                    failed_deliveries,
                    lock: None,
                    ..stored
                });
                Ok(())
            }
        }
    }

    pub(super) fn requeue(
        &mut self,
        node: &Node,
        mut stored: StoredMessage,
        loss: LockLoss,
    ) -> Result<()> {
        stored.lock = None;
        stored.failed_deliveries += u32::from(loss == LockLoss::Counted);
        let max_deliveries = self.entity(&node.key)?.settings.max_deliveries;
        if node.sub_queue == SubQueue::Main && i64::from(stored.failed_deliveries) >= max_deliveries
        {
            let description =
                format!("Message could not be consumed after {max_deliveries} delivery attempts.");
            return self.dead_letter_with_reason(
                node,
                stored,
                "MaxDeliveryCountExceeded",
                &description,
            );
        }
        self.queue_mut(node)?.insert(stored);
        Ok(())
    }

    /// Unregisters `link` as a receiver of `node`, and releases its message and session locks.
    pub fn release_link_locks(&mut self, node: &Node, link: LinkId, loss: LockLoss) -> Result<()> {
        let queue = self.queue_mut(node)?;
        queue.receivers.retain(|&other| other != link);
        let sessions = queue.session_locks.extract_if(|_, lock| lock.owner == link);
        let sessions: Vec<_> = sessions.map(|(session, _)| session).collect();
        let locked_sequences = queue.locked().filter(|stored| {
            sessions.contains(&stored.session)
                || stored.lock.is_some_and(|lock| lock.owner == Some(link))
        });
        for sequence in locked_sequences.map(|stored| stored.sequence).collect::<Vec<_>>() {
            if self.keeps_orphaned_locks && !self.requires_session(node)? {
                self.update_lock(node, sequence, |lock| lock.owner = None)?;
            } else if let Some(stored) = self.queue_mut(node)?.remove(sequence) {
                self.requeue(node, stored, loss)?;
            }
        }
        Ok(())
    }

    pub fn discard_locks(&mut self) {
        for entity in self.entities.values_mut() {
            for (queue, sub_queue) in
                entity.queues.iter_mut().zip([SubQueue::Main, SubQueue::DeadLetters])
            {
                for sequence in queue.locked().map(|stored| stored.sequence).collect::<Vec<_>>() {
                    if let Some(stored) = queue.remove(sequence) {
                        queue.insert(StoredMessage { lock: None, ..stored });
                        self.changed_nodes.insert(Node { key: entity.key.clone(), sub_queue });
                    }
                }
            }
        }
    }
}

fn apply_property_changes(message: &mut Message, changes: &PropertyChanges) -> Result<()> {
    for (name, value) in changes {
        match value {
            Value::Null if name == DEAD_LETTER_REASON || name == DEAD_LETTER_DESCRIPTION => {
                continue;
            }
            Value::String(text)
                if name == DEAD_LETTER_REASON || name == DEAD_LETTER_DESCRIPTION =>
            {
                check_max_length(MAX_REASON_CHARS, name, text)?;
            }
            _ => {}
        }
        let value = SimpleValue::try_from(value.clone())
            .map_err(|_| ARGUMENT.error(format!("The property '{name}' is not a simple value.")))?;
        message.application.0.insert(name.clone(), value);
    }
    message.check_limits()
}
