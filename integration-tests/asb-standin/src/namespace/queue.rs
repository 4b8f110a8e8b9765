//! An ordered queue of messages, with indexes that make each operation logarithmic.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::stored_message::MessageState;
use super::{LinkId, LockToken, StoredMessage};
use crate::clock::Millis;

pub struct SessionLock {
    pub owner: LinkId,
    pub locked_until: Millis,
}

/// To modify a message, remove it and insert it again, which keeps the indexes consistent.
#[derive(Default)]
pub struct Queue {
    messages: BTreeMap<i64, StoredMessage>,
    /// The sequence numbers of deliverable messages, by session id.
    ready: HashMap<String, BTreeSet<i64>>,
    /// The first ready message of each session.
    session_heads: BTreeSet<i64>,
    locks: HashMap<LockToken, i64>,
    timers: BTreeSet<(Millis, i64)>,
    scheduled: usize,
    bytes: usize,
    pub(super) session_locks: HashMap<String, SessionLock>,
    pub session_states: HashMap<String, Vec<u8>>,
    /// The receivers in round-robin order.
    pub receivers: VecDeque<LinkId>,
}

impl Queue {
    pub(super) fn insert(&mut self, stored: StoredMessage) {
        let sequence = stored.sequence;
        if stored.is_ready() {
            self.update_ready_set(&stored.session, |ready| ready.insert(sequence));
        }
        self.locks.extend(stored.lock.map(|lock| (lock.token, sequence)));
        self.timers.extend(stored.next_deadline().map(|due| (due, sequence)));
        self.scheduled += usize::from(matches!(stored.state, MessageState::Scheduled(_)));
        self.bytes += stored.message.size;
        self.messages.insert(sequence, stored);
    }

    pub(super) fn remove(&mut self, sequence: i64) -> Option<StoredMessage> {
        let stored = self.messages.remove(&sequence)?;
        if stored.is_ready() {
            self.update_ready_set(&stored.session, |ready| ready.remove(&sequence));
        }
        if let Some(lock) = stored.lock {
            self.locks.remove(&lock.token);
        }
        if let Some(due) = stored.next_deadline() {
            self.timers.remove(&(due, sequence));
        }
        self.scheduled -= usize::from(matches!(stored.state, MessageState::Scheduled(_)));
        self.bytes -= stored.message.size;
        Some(stored)
    }

    fn update_ready_set(&mut self, session: &str, change: impl FnOnce(&mut BTreeSet<i64>) -> bool) {
        let ready = self.ready.entry(session.to_owned()).or_default();
        let before = ready.first().copied();
        change(ready);
        let after = ready.first().copied();
        if before != after {
            if let Some(head) = before {
                self.session_heads.remove(&head);
            }
            self.session_heads.extend(after);
        }
        if after.is_none() {
            self.ready.remove(session);
        }
    }

    pub(super) fn get(&self, sequence: i64) -> Option<&StoredMessage> {
        self.messages.get(&sequence)
    }

    pub fn starting_at(&self, sequence: i64) -> impl Iterator<Item = &StoredMessage> {
        self.messages.range(sequence..).map(|(_, stored)| stored)
    }

    pub(super) fn first_ready(&self, session: &str) -> Option<i64> {
        self.ready.get(session)?.first().copied()
    }

    /// The ids of the sessions with a deliverable message, ordered by their oldest one.
    pub(super) fn ready_sessions(&self) -> impl Iterator<Item = &str> {
        self.session_heads.iter().filter_map(|&head| self.get(head)).map(|stored| &*stored.session)
    }

    pub(super) fn locked(&self) -> impl Iterator<Item = &StoredMessage> {
        self.locks.values().filter_map(|&sequence| self.get(sequence))
    }

    pub(super) fn locked_by(&self, token: LockToken) -> Option<&StoredMessage> {
        self.get(*self.locks.get(&token)?)
    }

    pub(super) fn first_timer(&self) -> Option<(Millis, i64)> {
        self.timers.first().copied()
    }

    pub(super) fn len(&self) -> usize {
        self.messages.len()
    }

    pub(super) fn scheduled(&self) -> usize {
        self.scheduled
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}
