//! The keys of the objects in the blob store. They are stored, so their format is frozen.
//!
//! Text from a message is always parsed into these types, and keys are built only from them.

use std::time::{Duration, SystemTime};

use uuid::Uuid;

pub(super) const ROOT_PREFIX: &str = "claim-checks/";
pub(super) const PIN_PREFIX: &str = "claim-checks/pins/";
const CONSUMED_MARKER_PREFIX: &str = "claim-checks/consumed/";
const TIMESTAMP_PREFIX: &str = "due-";

/// One stored body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blob(Uuid);

/// An empty object that prevents the sweep from deleting a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pin {
    pub(super) blob: Blob,
    pub(super) kind: PinKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PinKind {
    /// Active until the message that carries this token is completed or purged.
    Token(Uuid),
    /// The blob's age is measured from this time. It is used when no single message can release the
    /// pin.
    Timestamp(SystemTime),
}

/// Accepts only the canonical form. `Uuid` parses several forms, but a blob must have one key.
pub(super) fn parse_uuid(text: &str) -> Option<Uuid> {
    Uuid::try_parse(text).ok().filter(|uuid| uuid.to_string() == text)
}

impl Blob {
    /// Anyone who can guess a key can put it in a reference, so the id is fully random.
    pub(super) fn generate() -> Self {
        Self(Uuid::new_v4())
    }

    pub(super) fn parse(key: &str) -> Option<Self> {
        parse_uuid(key.strip_prefix(ROOT_PREFIX)?.strip_suffix(".bin")?).map(Self)
    }

    pub(super) fn key(self) -> String {
        format!("{ROOT_PREFIX}{}.bin", self.0)
    }

    /// The key of the marker which records that the blob was deleted after its message was
    /// consumed.
    pub(super) fn consumed_marker_key(self) -> String {
        format!("{CONSUMED_MARKER_PREFIX}{}", self.0)
    }
}

pub(super) fn is_consumed_marker(key: &str) -> bool {
    key.strip_prefix(CONSUMED_MARKER_PREFIX).and_then(parse_uuid).is_some()
}

impl Pin {
    pub(crate) fn parse(key: &str) -> Option<Self> {
        let (blob, kind) = key.strip_prefix(PIN_PREFIX)?.split_once('.')?;
        let kind = match kind.strip_prefix(TIMESTAMP_PREFIX) {
            Some(seconds) => {
                let seconds = Duration::from_secs(seconds.parse().ok()?);
                PinKind::Timestamp(SystemTime::UNIX_EPOCH.checked_add(seconds)?)
            }
            None => PinKind::Token(parse_uuid(kind)?),
        };
        Some(Self { blob: Blob(parse_uuid(blob)?), kind })
    }

    pub(crate) fn key(self) -> String {
        match self.kind {
            PinKind::Token(token) => format!("{PIN_PREFIX}{}.{token}", self.blob.0),
            PinKind::Timestamp(time) => {
                let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                let seconds = since_epoch.as_secs() + u64::from(since_epoch.subsec_nanos() > 0);
                format!("{PIN_PREFIX}{}.{TIMESTAMP_PREFIX}{seconds}", self.blob.0)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::fuzz::build_proptest_config())]

        #[test]
        fn only_the_canonical_form_of_a_blob_key_is_parsed(
            bits in any::<u128>(),
            index in 0..53usize,
            removed_count in 0..3usize,
            inserted in "[./\\\\%{}A-Fa-g0-9 \\x00-]{0,3}",
        ) {
            let blob = Blob(Uuid::from_u128(bits));
            let mut key = blob.key();
            prop_assert_eq!(Blob::parse(&key), Some(blob));
            key.replace_range(index..key.len().min(index + removed_count), &inserted);
            prop_assert!(Blob::parse(&key).is_none_or(|parsed| parsed.key() == key));
        }
    }

    #[test]
    fn the_timestamp_of_a_pin_is_rounded_up() {
        let timestamp =
            |millis| PinKind::Timestamp(SystemTime::UNIX_EPOCH + Duration::from_millis(millis));
        let key = Pin { blob: Blob(Uuid::nil()), kind: timestamp(1_001) }.key();
        assert_eq!(key, "claim-checks/pins/00000000-0000-0000-0000-000000000000.due-2");
        assert_eq!(Pin::parse(&key).unwrap().kind, timestamp(2_000));
    }
}
