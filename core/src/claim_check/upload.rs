//! Converts a message to a reference. The body is stored before the reference is sent to the
//! broker.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use uuid::Uuid;

use super::{
    key::{Blob, Pin, PinKind},
    pin::{log_delete_failure, needs_pin},
    reference::{self, Reference},
    runtime::ClaimCheckRuntime,
    upload_cache::Upload,
};
use crate::{
    error::{StoreError, TransportError},
    message::{Envelope, header_names},
    runtime::RetryBackoff,
    transport::{Outgoing, QueueKind, Route},
};

impl ClaimCheckRuntime {
    /// Stores the body, and returns the message to send instead. An outage of the store is retried
    /// for `retry_timeout`.
    pub(super) async fn upload(
        &self,
        message: &Outgoing,
        retry_timeout: Duration,
    ) -> Result<Outgoing, TransportError> {
        let sha256 = reference::compute_sha256(&message.envelope.body).await;
        let Upload { reference, pin, .. } = match self.upload_cache.reuse(message, &sha256) {
            Some(upload) => upload,
            None => {
                let (blob, size) = (Blob::generate(), message.envelope.body.len());
                let upload = Upload::new(
                    message,
                    Reference { blob, size, sha256 },
                    create_pin(message, blob),
                );
                self.put_blob_and_pin(&upload, &message.envelope, retry_timeout)
                    .await
                    .map_err(classify_upload_error)?;
                self.telemetry.counters.offloaded.increment();
                // A repeated request is not a duplicate: it needs another reply, and so its own
                // blob.
                if message.is_copy || message.envelope.reply_to.is_none() {
                    self.upload_cache.insert(upload.clone());
                }
                upload
            }
        };
        let mut envelope = reference.build_envelope(&message.envelope);
        if let Some(Pin { kind: PinKind::Token(token), .. }) = pin {
            envelope.set_header(header_names::CLAIM_PIN, token.to_string());
        }
        if let (Route::Endpoint(name, QueueKind::Input), false) = (&message.route, message.is_copy)
        {
            envelope.set_header(header_names::CLAIM_OWNER, name.as_str());
        }
        Ok(Outgoing { envelope: Arc::new(envelope), ..message.clone() })
    }

    /// Deletes the blob and the pin of `message`, whose reference the broker has certainly not
    /// stored.
    pub(super) async fn delete_upload(&self, message: &Outgoing) {
        let Some(upload) = self.upload_cache.remove(message).filter(|upload| !upload.is_shared)
        else {
            return;
        };
        let options = &self.options;
        for key in upload.pin.map(Pin::key).into_iter().chain([upload.reference.blob.key()]) {
            if let Err(error) = options.call_store(options.store.delete(&key)).await {
                return log_delete_failure(&key, &error);
            }
        }
    }

    async fn put_blob_and_pin(
        &self,
        upload: &Upload,
        envelope: &Envelope,
        retry_timeout: Duration,
    ) -> Result<(), StoreError> {
        let (options, key) = (&self.options, upload.reference.blob.key());
        let mut backoff = RetryBackoff::default();
        while let Err(error) =
            options.call_store(options.store.put(&key, envelope.body.clone())).await
        {
            if !error.is_outage() || upload.started_at.elapsed() >= retry_timeout {
                return Err(error);
            }
            backoff.wait().await;
        }
        match upload.pin {
            Some(pin) => self.put_pin(pin).await,
            None => Ok(()),
        }
    }
}

/// A publish has no single receiver that could release a pin, so its pin only postpones the blob's
/// expiry.
fn create_pin(message: &Outgoing, blob: Blob) -> Option<Pin> {
    let kind = match (&message.route, message.delay) {
        (Route::Topic(_) | Route::Exchange(_), Some(delay)) => {
            let due = message.envelope.time_header(header_names::DUE);
            PinKind::Timestamp(due.unwrap_or_else(|| SystemTime::now() + delay))
        }
        _ if needs_pin(message) => PinKind::Token(Uuid::new_v4()),
        _ => return None,
    };
    Some(Pin { blob, kind })
}

/// The outcome is never `Unknown`: even if the blob was stored, nothing was sent to the broker.
fn classify_upload_error(error: StoreError) -> TransportError {
    let text = format!("cannot write to the claim check's store: {error}");
    if error.is_outage() {
        TransportError::unavailable(text)
    } else if error.is_environment_fault() {
        TransportError::access_denied(text)
    } else {
        TransportError::refused(text)
    }
}
