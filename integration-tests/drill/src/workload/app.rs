//! The application state, which records what the handlers receive.

use std::sync::Arc;

use surebus::{ClaimCheck, store::BlobStore};

use super::messages::Payload;
use crate::{Event, ExpectedWork, Plan, event_log::EventLog};

const LARGE_BYTES: usize = 4000;

/// Uses `delete_after_consume`, the setting with the most failure modes.
pub(crate) fn build_claim_check(blobs: impl BlobStore) -> ClaimCheck {
    ClaimCheck::new(blobs).threshold(LARGE_BYTES / 2).delete_after_consume()
}

/// The state of the handlers, and of the producers.
#[derive(Clone)]
pub(crate) struct App {
    pub(crate) plan: Plan,
    pub(crate) event_log: Arc<dyn EventLog>,
}

impl App {
    pub(super) fn record_completion(&self, payload: &Payload, work: ExpectedWork) {
        if work != ExpectedWork::FollowUp && payload.padding != self.build_padding(payload.number) {
            self.event_log.record(Event::Corrupt(payload.number));
        }
        if self.event_log.now() < payload.due_at_ms {
            self.event_log.record(Event::Early(payload.number));
        }
        self.event_log.record(Event::Completed(payload.number, work, payload.send_token));
    }

    /// Returns a payload whose send token is recorded as [`Event::MustNotArrive`].
    pub(super) fn new_forbidden_payload(&self, number: u64) -> Payload {
        let send_token = fastrand::u64(1..);
        self.event_log.record(Event::MustNotArrive(send_token));
        Payload { number, send_token, ..Payload::default() }
    }

    pub(super) fn build_padding(&self, number: u64) -> String {
        let padding_bytes = if self.plan.is_large(number) { LARGE_BYTES } else { 0 };
        format!("{number:020}").repeat(padding_bytes / 20)
    }
}
