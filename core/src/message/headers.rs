//! Typed access to the library's headers. Stored messages carry these formats, so they are frozen.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{envelope::Envelope, header_names, id::MessageId, name::Name};

/// The value of the header `surebus-pending`. The endpoint and the id keep the list from applying to
/// another message that the header is forwarded to.
#[derive(Serialize, Deserialize)]
struct PendingHeader {
    endpoint: String,
    id: Option<MessageId>,
    handlers: Vec<String>,
}

impl Envelope {
    pub(crate) fn set_time_header(&mut self, name: &str, time: SystemTime) {
        self.set_header(name, humantime::format_rfc3339_micros(time).to_string());
    }

    pub(crate) fn time_header(&self, name: &str) -> Option<SystemTime> {
        humantime::parse_rfc3339(self.header(name)?).ok()
    }

    pub(crate) fn counter_header(&self, name: &str) -> Option<u32> {
        self.header(name)?.parse().ok()
    }

    /// Whether this is a request whose sender has stopped waiting.
    pub(crate) fn has_expired(&self) -> bool {
        self.time_header(header_names::EXPIRES).is_some_and(|expiry| expiry <= SystemTime::now())
    }

    pub(crate) fn set_pending_handlers(&mut self, endpoint: &Name, handlers: Vec<String>) {
        let header =
            PendingHeader { endpoint: endpoint.to_string(), id: self.id.clone(), handlers };
        self.set_header(header_names::PENDING, serde_json::to_string(&header).unwrap_or_default());
    }

    /// The handlers of `endpoint` that have not finished this message. `None` means all of them.
    pub(crate) fn pending_handlers(&self, endpoint: &Name) -> Option<Vec<String>> {
        let header: PendingHeader =
            serde_json::from_str(self.header(header_names::PENDING)?).ok()?;
        let applies = header.endpoint == endpoint.as_str() && header.id == self.id;
        (applies && !header.handlers.is_empty()).then_some(header.handlers)
    }
}
