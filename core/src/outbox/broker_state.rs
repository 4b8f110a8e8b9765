//! Which broker an outbox is relayed to.

use std::{collections::BTreeSet, fmt, sync::OnceLock};

use serde::{Deserialize, Serialize};

/// A broker as the store records it, in JSON.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Registration {
    pub(super) transport: String,
    /// Its id, or every address at which it was reached. Empty if the transport has neither.
    pub(super) identifiers: BTreeSet<String>,
}

/// The result of `Outbox::register_broker` for one bus.
#[derive(Default)]
pub(super) struct BrokerState {
    pub(super) accepted: OnceLock<Registration>,
    pub(super) refusal: OnceLock<String>,
}

impl Registration {
    /// Text that does not parse matches no transport.
    pub(super) fn parse(text: &str) -> Self {
        serde_json::from_str(text)
            .unwrap_or_else(|_| Self { transport: text.to_owned(), identifiers: BTreeSet::new() })
    }

    pub(super) fn matches(&self, other: &Self) -> bool {
        self.transport == other.transport
            && (self.identifiers.is_empty()
                || other.identifiers.is_empty()
                || !self.identifiers.is_disjoint(&other.identifiers))
    }
}

impl fmt::Display for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.transport)?;
        if self.identifiers.is_empty() {
            return Ok(());
        }
        write!(f, " {:?}", Vec::from_iter(&self.identifiers))
    }
}
