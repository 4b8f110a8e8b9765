//! The reference that is sent instead of a body. Brokers store it, so its format is frozen.

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::key::{self, Blob, Pin, PinKind};
use crate::message::{Envelope, Name, header_names};

/// The location, size and digest of a stored body.
#[derive(Clone, Debug)]
pub(super) struct Reference {
    pub(super) blob: Blob,
    pub(super) size: usize,
    pub(super) sha256: String,
}

impl Reference {
    /// The error is the name of the missing or invalid header.
    pub(super) fn from_envelope(envelope: &Envelope) -> Result<Self, &'static str> {
        let is_digest = |text: &&str| {
            text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        Ok(Self {
            blob: read_blob(envelope).ok_or(header_names::CLAIM_CHECK)?,
            size: read_size(envelope).ok_or(header_names::CLAIM_SIZE)?,
            sha256: envelope
                .header(header_names::CLAIM_SHA256)
                .filter(is_digest)
                .ok_or(header_names::CLAIM_SHA256)?
                .to_owned(),
        })
    }

    /// Returns the reference to send instead of `full`. Its body is the blob's key, because some
    /// codecs decode an empty body as a default message.
    pub(super) fn build_envelope(&self, full: &Envelope) -> Envelope {
        let mut envelope = Envelope { body: self.blob.key().into(), ..full.clone() };
        envelope.set_header(header_names::CLAIM_CHECK, self.blob.key());
        envelope.set_header(header_names::CLAIM_SIZE, self.size.to_string());
        envelope.set_header(header_names::CLAIM_SHA256, &self.sha256);
        envelope
    }
}

/// Runs on a blocking thread, because hashing megabytes would stall the other tasks of this thread.
pub(super) async fn compute_sha256(body: &Bytes) -> String {
    let digest = |body: &[u8]| hex::encode(Sha256::digest(body));
    let task_body = body.clone();
    tokio::task::spawn_blocking(move || digest(&task_body)).await.unwrap_or_else(|_| digest(body))
}

/// For a bus with no claim check, `x-claim-check` without a digest is the application's own header.
pub(crate) fn is_reference(envelope: &Envelope, has_claim_check: bool) -> bool {
    envelope.headers.contains_key(header_names::CLAIM_CHECK)
        && (has_claim_check || envelope.headers.contains_key(header_names::CLAIM_SHA256))
}

/// Returns the message that the reference `envelope` stands for, given its `body`.
pub(crate) fn resolve(envelope: &Envelope, body: Bytes) -> Envelope {
    let mut full = Envelope { body, ..envelope.clone() };
    for header in [
        header_names::CLAIM_CHECK,
        header_names::CLAIM_SIZE,
        header_names::CLAIM_SHA256,
        header_names::CLAIM_OWNER,
        header_names::CLAIM_PIN,
    ] {
        full.headers.remove(header);
    }
    full
}

pub(super) fn read_blob(envelope: &Envelope) -> Option<Blob> {
    Blob::parse(envelope.header(header_names::CLAIM_CHECK)?)
}

/// The body size in bytes that the reference declares.
pub(crate) fn read_size(envelope: &Envelope) -> Option<usize> {
    envelope.header(header_names::CLAIM_SIZE)?.parse().ok()
}

/// The pin that this message is responsible for releasing.
pub(crate) fn read_pin(envelope: &Envelope) -> Option<Pin> {
    let token = key::parse_uuid(envelope.header(header_names::CLAIM_PIN)?)?;
    Some(Pin { blob: read_blob(envelope)?, kind: PinKind::Token(token) })
}

/// Whether `endpoint` is the blob's only consumer, so that no other message needs the blob.
pub(super) fn is_owned_by(envelope: &Envelope, endpoint: &Name) -> bool {
    envelope.header(header_names::CLAIM_OWNER) == Some(endpoint.as_str())
}

/// Records that another message needs the blob too. The header is emptied and not removed, because
/// a broker that parks a message by itself can only overwrite headers.
pub(super) fn clear_owner(envelope: &mut Envelope) {
    if let Some(owner) = envelope.headers.get_mut(header_names::CLAIM_OWNER) {
        *owner = "".into();
    }
}
