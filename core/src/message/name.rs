//! Names of endpoints and topics.

use std::fmt;

use smol_str::{SmolStr, format_smolstr};

/// The suffix of an endpoint's fault queue, and of the type and the topic of a fault.
pub(crate) const FAULT_SUFFIX: &str = "_fault";

/// The name of an endpoint or a topic, in a syntax that every broker accepts.
///
/// It has lower-case letters, digits, `.` and `-`, and starts and ends with a letter or a digit. `_` is
/// reserved for the library's suffixes, so a name never collides with one of them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(SmolStr);

/// Text that cannot be a [`Name`].
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{0:?} cannot name an endpoint or a topic: use lower-case letters, digits, `.` and `-`, and \
     start and end with a letter or a digit"
)]
pub struct InvalidName(String);

impl Name {
    /// Validates `text` as a name.
    pub fn new(text: &str) -> Result<Self, InvalidName> {
        if is_portable(text) { Ok(Self(text.into())) } else { Err(InvalidName(text.to_owned())) }
    }

    /// Like [`new`](Self::new), but also accepts the topics of faults.
    pub(crate) fn parse_topic(text: &str) -> Result<Self, InvalidName> {
        let name = Self(text.into());
        if is_portable(name.base_name()) { Ok(name) } else { Err(InvalidName(text.to_owned())) }
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns `prefix`, a dot and this name, for a transport that isolates several applications on one
    /// broker. Unlike [`new`](Self::new), it also works for the topics of faults.
    #[must_use]
    pub fn under(&self, prefix: &Self) -> Self {
        Self(format_smolstr!("{prefix}.{self}"))
    }

    /// The name without the fault suffix.
    pub(crate) fn base_name(&self) -> &str {
        self.0.strip_suffix(FAULT_SUFFIX).unwrap_or(&self.0)
    }

    pub(crate) fn with_suffix(&self, suffix: &str) -> Self {
        Self(format_smolstr!("{self}{suffix}"))
    }
}

/// Whether `text` can be a [`Name`]. It is `const` so that the derive can check at compile time.
pub const fn is_portable(text: &str) -> bool {
    let bytes = text.as_bytes();
    let mut index = 0;
    while index < bytes.len() {
        let is_interior = index > 0 && index + 1 < bytes.len();
        match bytes[index] {
            b'a'..=b'z' | b'0'..=b'9' => {}
            b'.' | b'-' if is_interior => {}
            _ => return false,
        }
        index += 1;
    }
    !bytes.is_empty()
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_portable_names_are_valid() {
        for valid in ["a", "billing", "billing.charge-card", "v2.orders"] {
            assert_eq!(Name::new(valid).unwrap().as_str(), valid);
        }
        for invalid in ["", "Billing", "billing_error", ".a", "a-", "a b", "é", "a/b"] {
            assert!(Name::new(invalid).is_err(), "{invalid:?}");
        }
    }
}
