//! The uploads whose references the broker has not confirmed, so that a resend reuses its blob.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    key::{Pin, PinKind},
    reference::Reference,
};
use crate::{
    message::{MessageId, header_names},
    transport::{Outgoing, Route},
};

/// The maximum number of cached uploads. A resend that is not in the cache uploads again.
const MAX_ENTRIES: usize = 4096;
/// The maximum age of a cached upload.
const MAX_REUSE_AGE: Duration = Duration::from_hours(1);

pub(super) struct UploadCache {
    /// Oldest first.
    uploads: Mutex<VecDeque<Upload>>,
    max_age: Duration,
}

#[derive(Clone)]
pub(super) struct Upload {
    send_key: SendKey,
    pub(super) reference: Reference,
    pub(super) pin: Option<Pin>,
    pub(super) started_at: Instant,
    /// Whether another send may use the blob, so that the failure of one send must not delete it.
    pub(super) is_shared: bool,
}

/// The fields, besides the body, that a resend has in common with the first send.
#[derive(Clone, PartialEq)]
struct SendKey {
    id: Option<MessageId>,
    route: Route,
    is_delayed: bool,
    pending_handlers: Option<String>,
}

impl UploadCache {
    /// An upload is reused for at most a quarter of `retention`, so that its blob has most of the
    /// retention left.
    pub(super) fn new(retention: Option<Duration>) -> Self {
        let max_age = retention.map_or(MAX_REUSE_AGE, |retention| MAX_REUSE_AGE.min(retention / 4));
        Self { uploads: Mutex::default(), max_age }
    }

    /// Returns an earlier upload of `message` with the digest `sha256`, and marks it as shared.
    pub(super) fn reuse(&self, message: &Outgoing, sha256: &str) -> Option<Upload> {
        let (send_key, mut uploads) = (SendKey::from_message(message), self.uploads.lock());
        uploads.retain(|upload| upload.started_at.elapsed() < self.max_age);
        let upload = uploads
            .iter_mut()
            .find(|upload| upload.send_key == send_key && upload.reference.sha256 == sha256)?;
        upload.is_shared = true;
        Some(upload.clone())
    }

    pub(super) fn insert(&self, mut upload: Upload) {
        let mut uploads = self.uploads.lock();
        // If two sends have the same key, `remove` cannot tell which of them has ended.
        for other in uploads.iter_mut().filter(|other| other.send_key == upload.send_key) {
            (other.is_shared, upload.is_shared) = (true, true);
        }
        if uploads.len() == MAX_ENTRIES {
            uploads.pop_front();
        }
        uploads.push_back(upload);
    }

    /// Removes every upload of `message`, and returns the latest.
    pub(super) fn remove(&self, message: &Outgoing) -> Option<Upload> {
        let (send_key, mut uploads) = (SendKey::from_message(message), self.uploads.lock());
        let latest = uploads.iter().rfind(|upload| upload.send_key == send_key).cloned();
        uploads.retain(|upload| upload.send_key != send_key);
        latest
    }

    /// Returns the token pin of the latest upload of `message`.
    pub(super) fn find_pin(&self, message: &Outgoing) -> Option<Pin> {
        let (send_key, uploads) = (SendKey::from_message(message), self.uploads.lock());
        let pin = uploads.iter().rfind(|upload| upload.send_key == send_key)?.pin;
        pin.filter(|pin| matches!(pin.kind, PinKind::Token(_)))
    }
}

impl Upload {
    pub(super) fn new(message: &Outgoing, reference: Reference, pin: Option<Pin>) -> Self {
        let send_key = SendKey::from_message(message);
        Self { send_key, reference, pin, started_at: Instant::now(), is_shared: false }
    }
}

impl SendKey {
    fn from_message(message: &Outgoing) -> Self {
        Self {
            id: message.envelope.id.clone(),
            route: message.route.clone(),
            is_delayed: message.delay.is_some(),
            pending_handlers: message.envelope.header(header_names::PENDING).map(str::to_owned),
        }
    }
}
