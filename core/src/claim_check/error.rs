use std::fmt;

use crate::{error::StoreError, message::Reason};

/// Why the body of a reference could not be downloaded.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct ClaimError {
    reason: Option<Reason>,
    text: String,
}

impl ClaimError {
    /// The reason with which the delivery is parked. `None` means that the store failed, and the
    /// message is not at fault.
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    pub(super) fn new(reason: Reason, text: impl fmt::Display) -> Self {
        Self { reason: Some(reason), text: text.to_string() }
    }

    pub(super) fn from_store_error(error: StoreError) -> Self {
        Self { reason: None, text: format!("cannot read from the claim check's store: {error}") }
    }
}
