//! The identifiers of queues and links.

use std::sync::Arc;

/// Identifies the main queue or a dead-letter queue of an entity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// The entity's path, in lower case.
    pub key: Arc<str>,
    pub sub_queue: SubQueue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SubQueue {
    Main,
    DeadLetters,
    TransferDeadLetters,
}

impl Node {
    pub fn from_path(path: &str) -> Self {
        let (key, sub_queue) = if let Some(key) = path.strip_suffix("/$transfer/$deadletterqueue") {
            (key, SubQueue::TransferDeadLetters)
        } else if let Some(key) = path.strip_suffix("/$deadletterqueue") {
            (key, SubQueue::DeadLetters)
        } else {
            (path, SubQueue::Main)
        };
        Self { key: key.into(), sub_queue }
    }

    pub(super) fn main(key: &Arc<str>) -> Self {
        Self { key: key.clone(), sub_queue: SubQueue::Main }
    }
}

/// Identifies a link, as a receiver or as the owner of a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId {
    pub connection: u64,
    pub channel: u16,
    pub handle: u32,
}
