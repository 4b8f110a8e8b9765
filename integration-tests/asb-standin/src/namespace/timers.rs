//! Timers: the activation of scheduled messages, and the expiry of locks, messages and idle
//! entities.

use super::stored_message::MessageState;
use super::{Entity, LockLoss, Namespace, Node, StoredMessage};
use crate::clock::{self, MAX_MILLIS};
use crate::error::Result;

impl Namespace {
    pub fn fire_timers(&mut self) {
        for node in std::mem::take(&mut self.nodes_with_timers) {
            let fired = self.fire_node_timers(&node).and_then(|()| self.queue(&node));
            if fired.is_ok_and(|queue| queue.first_timer().is_some()) {
                self.nodes_with_timers.insert(node);
            }
        }
    }

    pub(super) fn fire_node_timers(&mut self, node: &Node) -> Result<()> {
        let now = clock::now();
        while let Some((due, sequence)) = self.queue(node)?.first_timer()
            && due <= now
            && let Some(stored) = self.queue_mut(node)?.remove(sequence)
        {
            if stored.lock.is_some() {
                self.requeue(node, stored, LockLoss::Counted)?;
            } else if let MessageState::Scheduled(_) = stored.state {
                // The message is appended to the queue with a new sequence number.
                self.route_message(&node.key, stored.message, MessageState::Active, 0)?;
            } else {
                self.expire(node, stored)?;
            }
        }
        Ok(())
    }

    pub(super) fn expire(&mut self, node: &Node, stored: StoredMessage) -> Result<()> {
        if !self.entity(&node.key)?.settings.dead_letters_expired {
            return Ok(());
        }
        let description = "The message expired and was dead lettered.";
        self.dead_letter_with_reason(node, stored, "TTLExpiredException", description)
    }

    pub fn delete_idle(&mut self) {
        let (now, max_idle) = (clock::now(), self.max_auto_delete_idle.unwrap_or(MAX_MILLIS));
        let idle = |entity: &&Entity| {
            let limit = entity.settings.auto_delete_on_idle;
            limit < MAX_MILLIS
                && entity.counts().scheduled == 0
                && entity.accessed.max(entity.updated) + limit.min(max_idle) <= now
        };
        let idle = self.entities.values().filter(idle).map(|entity| entity.key.clone());
        for key in idle.collect::<Vec<_>>() {
            // A subscription may already have been deleted with its topic.
            let _ = self.delete(&key);
        }
    }
}
