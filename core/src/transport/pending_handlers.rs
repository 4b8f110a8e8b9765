//! The pending handlers of an outbox row on a non-durable transport. This is the stored format of the
//! column `owed`.
//!
//! It is a JSON object from each endpoint to its unfinished handlers, where an empty list means all.
//! If some of them failed permanently, `failed:ENDPOINT` lists those, and `error:ENDPOINT` has the
//! error. No endpoint's name contains a colon.

use std::collections::BTreeMap;

use crate::message::truncate_text;

const FAILED_PREFIX: &str = "failed:";
const ERROR_PREFIX: &str = "error:";
const MAX_ERROR_BYTES: usize = 4096;

type HandlersByEndpoint = BTreeMap<String, Vec<String>>;

#[derive(Clone, Default)]
pub(super) struct PendingHandlers {
    /// The handlers that the row's next attempt runs.
    pub(super) retriable: HandlersByEndpoint,
    /// The handlers that run again only after an operator's retry, by endpoint.
    pub(super) failed: BTreeMap<String, PermanentFailure>,
}

#[derive(Clone, Default)]
pub(crate) struct PermanentFailure {
    /// An empty list means all that were pending.
    pub(crate) handlers: Vec<String>,
    pub(crate) error: String,
}

impl PendingHandlers {
    /// A permanent failure increments `attempts`, so if that is 0 an operator has retried the row, and
    /// every unfinished handler is retriable.
    pub(super) fn parse(json: &str, attempts: u32) -> Option<Self> {
        let stored: HandlersByEndpoint = serde_json::from_str(json).ok()?;
        let mut pending = Self::default();
        for (endpoint, handlers) in stored.iter().filter(|(name, _)| !name.contains(':')) {
            let mut handlers = handlers.clone();
            let failed = stored.get(&format!("{FAILED_PREFIX}{endpoint}"));
            if let Some(failed) = failed.filter(|_| attempts > 0) {
                let error = stored.get(&format!("{ERROR_PREFIX}{endpoint}"));
                let error = error.map(|error| error.concat()).unwrap_or_default();
                pending.add_failure(endpoint, failed.clone(), &error);
                handlers.retain(|handler| !failed.contains(handler));
                if handlers.is_empty() {
                    continue;
                }
            }
            pending.retriable.insert(endpoint.clone(), handlers);
        }
        Some(pending)
    }

    pub(super) fn add_failure(&mut self, endpoint: &str, handlers: Vec<String>, error: &str) {
        let failure = self.failed.entry(endpoint.to_owned()).or_default();
        failure.handlers.extend(handlers);
        if !failure.error.is_empty() {
            failure.error += "; ";
        }
        failure.error += &truncate_text(error, MAX_ERROR_BYTES);
    }

    pub(super) fn to_json(&self) -> String {
        let mut stored = self.retriable.clone();
        for (endpoint, PermanentFailure { handlers, error }) in &self.failed {
            stored.entry(endpoint.clone()).or_default().extend(handlers.iter().cloned());
            stored.insert(format!("{FAILED_PREFIX}{endpoint}"), handlers.clone());
            stored.insert(format!("{ERROR_PREFIX}{endpoint}"), vec![error.clone()]);
        }
        serde_json::to_string(&stored).unwrap_or_default()
    }
}
