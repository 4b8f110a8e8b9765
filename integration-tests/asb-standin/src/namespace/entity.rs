//! A queue, topic or subscription.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use super::{Queue, Rule, StoredMessage};
use crate::clock::{self, MAX_MILLIS, MINUTE, Millis};
use crate::error::{ARGUMENT, DISABLED, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntityKind {
    Queue,
    Topic,
    Subscription,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Active,
    Disabled,
    SendDisabled,
    ReceiveDisabled,
}

#[derive(Clone)]
pub struct Settings {
    pub lock_duration: Millis,
    pub max_megabytes: i64,
    pub detects_duplicates: bool,
    pub duplicate_window: Millis,
    pub requires_session: bool,
    pub time_to_live: Millis,
    pub dead_letters_expired: bool,
    pub dead_letters_filter_errors: bool,
    pub max_deliveries: i64,
    pub batched: bool,
    pub ordered: bool,
    pub partitioned: bool,
    pub express: bool,
    pub filters_before_publishing: bool,
    pub status: Status,
    pub forward_to: Option<String>,
    pub forward_dead_letters_to: Option<String>,
    pub metadata: Option<String>,
    pub auto_delete_on_idle: Millis,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            lock_duration: MINUTE,
            max_megabytes: 1024,
            detects_duplicates: false,
            duplicate_window: 10 * MINUTE,
            requires_session: false,
            time_to_live: MAX_MILLIS,
            dead_letters_expired: false,
            dead_letters_filter_errors: true,
            max_deliveries: 10,
            batched: true,
            ordered: true,
            partitioned: false,
            express: false,
            filters_before_publishing: false,
            status: Status::Active,
            forward_to: None,
            forward_dead_letters_to: None,
            metadata: None,
            auto_delete_on_idle: MAX_MILLIS,
        }
    }
}

/// How many messages an entity holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Waiting, locked or deferred.
    pub active: usize,
    /// The active messages that are locked.
    pub locked: usize,
    /// Not due yet.
    pub scheduled: usize,
    /// In the dead-letter queue.
    pub dead_letters: usize,
    /// In the transfer dead-letter queue.
    pub transfer_dead_letters: usize,
}

pub struct Entity {
    pub key: Arc<str>,
    /// The name in its original case, without a subscription's topic.
    pub name: String,
    pub kind: EntityKind,
    pub settings: Settings,
    pub rules: BTreeMap<String, Rule>,
    pub created: Millis,
    pub updated: Millis,
    pub accessed: Millis,
    /// Whether it rejects messages as over its size quota, regardless of its actual size.
    pub is_full: bool,
    /// Indexed by [`super::SubQueue`].
    pub(super) queues: [Queue; 3],
    last_sequence: i64,
    recent_ids: HashSet<String>,
    id_history: VecDeque<(Millis, String)>,
}

impl Entity {
    pub(super) fn new(path: &str, kind: EntityKind, settings: Settings) -> Result<Self> {
        let key = path.to_ascii_lowercase();
        let name = match kind {
            EntityKind::Subscription => {
                check_name(path.rsplit('/').next().unwrap_or_default(), 50)?
            }
            EntityKind::Queue | EntityKind::Topic => check_name(path, 260)?,
        };
        let now = clock::now();
        Ok(Self {
            key: key.into(),
            name: name.to_owned(),
            kind,
            settings,
            rules: BTreeMap::new(),
            created: now,
            updated: now,
            accessed: now,
            is_full: false,
            queues: Default::default(),
            last_sequence: 0,
            recent_ids: HashSet::new(),
            id_history: VecDeque::new(),
        })
    }

    pub fn counts(&self) -> Counts {
        let [main, dead, transfer_dead] = &self.queues;
        Counts {
            active: main.len() - main.scheduled(),
            locked: main.locked().count(),
            scheduled: main.scheduled(),
            dead_letters: dead.len(),
            transfer_dead_letters: transfer_dead.len(),
        }
    }

    pub fn move_to_transfer_dead_letters(&mut self) {
        let [main, _, transfer_dead] = &mut self.queues;
        for sequence in main.starting_at(0).map(|stored| stored.sequence).collect::<Vec<_>>() {
            if let Some(stored) = main.remove(sequence) {
                transfer_dead.insert(StoredMessage {
                    session: String::new(),
                    lock: None,
                    ..stored
                });
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.queues.iter().map(Queue::bytes).sum()
    }

    /// Fails if the status is `Disabled` or `blocking_status`.
    pub fn check_status(&self, blocking_status: Status) -> Result<()> {
        let status = self.settings.status;
        if status == Status::Disabled || status == blocking_status {
            let text = format!("Messaging entity '{}' is currently disabled.", self.key);
            return Err(DISABLED.error(text));
        }
        Ok(())
    }

    pub(super) fn next_sequence(&mut self) -> i64 {
        self.last_sequence += 1;
        self.last_sequence
    }

    /// Records `id`. Returns whether it is new within the duplicate detection window.
    pub(super) fn record_message_id(&mut self, id: String) -> bool {
        let now = clock::now();
        let window_start = now - self.settings.duplicate_window;
        while let Some((time, expired_id)) = self.id_history.front()
            && *time <= window_start
        {
            self.recent_ids.remove(expired_id);
            self.id_history.pop_front();
        }
        let first = self.recent_ids.insert(id.clone());
        if first {
            self.id_history.push_back((now, id));
        }
        first
    }
}

pub fn check_name(name: &str, max_length: usize) -> Result<&str> {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    let valid = name.len() <= max_length
        && name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && name.chars().all(|character| is_alphanumeric(character) || "._-/".contains(character))
        && name.split('/').all(|segment| !matches!(segment, "" | "." | ".."));
    if valid {
        return Ok(name);
    }
    Err(ARGUMENT.error(format!(
        "'{name}' is not a valid name. A name has at most {max_length} letters, numbers, periods, \
         hyphens and underscores, and starts and ends with a letter or a number."
    )))
}
