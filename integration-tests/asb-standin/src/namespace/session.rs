//! Sessions: one receiver at a time holds all the messages that have one session id.

use super::queue::SessionLock;
use super::{LinkId, Namespace, Node, SubQueue};
use crate::clock::{self, Millis};
use crate::error::{Result, SESSION_CANNOT_BE_LOCKED, SESSION_LOCK_LOST, check_max_length};

impl Namespace {
    pub fn requires_session(&self, node: &Node) -> Result<bool> {
        Ok(self.entity(&node.key)?.settings.requires_session && node.sub_queue == SubQueue::Main)
    }

    /// Returns the id of the unlocked session with the oldest deliverable message.
    pub fn next_session(&self, node: &Node) -> Option<String> {
        let queue = self.queue(node).ok()?;
        let mut ready = queue.ready_sessions();
        ready.find(|&session| !queue.session_locks.contains_key(session)).map(str::to_owned)
    }

    /// A session need not have messages to be locked.
    pub fn lock_session(&mut self, node: &Node, session: &str, owner: LinkId) -> Result<Millis> {
        check_max_length(128, "The session id", session)?;
        let locked_until = self.lock_deadline(node)?;
        let locks = &mut self.queue_mut(node)?.session_locks;
        if locks.contains_key(session) {
            return Err(SESSION_CANNOT_BE_LOCKED.error(format!(
                "The requested session '{session}' cannot be accepted. It may be locked by \
                 another receiver."
            )));
        }
        locks.insert(session.to_owned(), SessionLock { owner, locked_until });
        Ok(locked_until)
    }

    pub fn check_session(&self, node: &Node, session: &str, connection: u64) -> Result<()> {
        let lock = self.queue(node)?.session_locks.get(session);
        SESSION_LOCK_LOST.ensure(
            lock.is_some_and(|lock| {
                lock.owner.connection == connection && lock.locked_until > clock::now()
            }),
            "The session lock has expired on the MessageSession. Accept a new MessageSession.",
        )
    }

    pub fn renew_session(&mut self, node: &Node, session: &str) -> Result<Millis> {
        let locked_until = self.lock_deadline(node)?;
        if let Some(lock) = self.queue_mut(node)?.session_locks.get_mut(session) {
            lock.locked_until = locked_until;
        }
        Ok(locked_until)
    }
}
