//! Message ids.

use std::{
    cmp::Ordering,
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use arrayvec::ArrayString;
use serde::{Deserialize, Serialize};
use uuid::{Uuid, fmt::Hyphenated};

/// The id of a message: opaque text, which every copy of the message keeps unchanged.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct MessageId(IdStorage);

/// An id that is no longer than a UUID is always `Short`, and costs no allocation.
#[derive(Clone, PartialEq, Eq, Hash)]
enum IdStorage {
    Short(ArrayString<{ Hyphenated::LENGTH }>),
    Long(Arc<str>),
}

impl MessageId {
    /// A new UUIDv7.
    pub fn fresh() -> Self {
        Self::from_uuid(Uuid::now_v7())
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        match &self.0 {
            IdStorage::Short(text) => text,
            IdStorage::Long(text) => text,
        }
    }

    pub(crate) fn from_uuid(uuid: Uuid) -> Self {
        Self::from(&*uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()))
    }
}

/// Generates a random id for the owner of a lease.
pub(crate) fn generate_owner_id() -> i64 {
    // Keyed from the operating system's randomness, unlike `fastrand`, which an application can seed.
    RandomState::new().hash_one(()).cast_signed()
}

impl From<&str> for MessageId {
    fn from(text: &str) -> Self {
        Self(
            ArrayString::from(text).map_or_else(|_| IdStorage::Long(text.into()), IdStorage::Short),
        )
    }
}

impl From<String> for MessageId {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&MessageId> for MessageId {
    fn from(id: &MessageId) -> Self {
        id.clone()
    }
}

impl From<MessageId> for String {
    fn from(id: MessageId) -> Self {
        id.as_str().to_owned()
    }
}

impl Ord for MessageId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_str().cmp(other.as_str())
    }
}

impl PartialOrd for MessageId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
