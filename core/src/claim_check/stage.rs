//! The claim check as the rest of the bus calls it.

use std::{sync::Arc, time::Duration};

use super::{
    config::ClaimCheck,
    download::{Download, download, download_for_endpoint},
    error::ClaimError,
    key::Pin,
    pin::assign_pin,
    reference,
    runtime::ClaimCheckRuntime,
    upload_cache::UploadCache,
};
use crate::{
    capability::Limits,
    error::{Error, ErrorKind, TransportError},
    message::{Envelope, Name, trim_headers},
    observe::Telemetry,
    runtime::Supervisor,
    transport::{Delivery, Outgoing, Route},
};

/// Replaces a large outgoing body with a reference, and restores the body of an incoming reference.
///
/// Every bus has this stage. Without a configured [`ClaimCheck`], it changes no message and reports an
/// incoming reference as an error.
#[derive(Clone)]
pub(crate) struct ClaimCheckStage(Option<Arc<ClaimCheckRuntime>>);

impl ClaimCheckStage {
    /// Raises the body limit in `limits`, which are the transport's, to what the bus can now send.
    pub(crate) fn new(
        options: Option<ClaimCheck>,
        limits: &mut Limits,
        telemetry: &Arc<Telemetry>,
        supervisor: &Supervisor,
    ) -> Result<Self, Error> {
        let Some(mut options) = options else { return Ok(Self(None)) };
        options.validate()?;
        options.threshold = options.threshold.min(limits.body_bytes);
        limits.body_bytes = options.max_payload;
        Ok(Self(Some(Arc::new(ClaimCheckRuntime {
            upload_cache: UploadCache::new(options.retention),
            options,
            telemetry: Arc::clone(telemetry),
            supervisor: supervisor.clone(),
        }))))
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn is_reference(&self, envelope: &Envelope) -> bool {
        reference::is_reference(envelope, self.is_enabled())
    }

    /// Deletes expired blobs periodically, if this bus is configured to delete any.
    pub(crate) async fn run_sweep_loop(self) {
        if let Some(runtime) = &self.0 {
            runtime.run_sweep_loop().await;
        }
    }
}

/// Sending.
impl ClaimCheckStage {
    pub(crate) fn exceeds_threshold(&self, envelope: &Envelope) -> bool {
        self.0.as_ref().is_some_and(|runtime| envelope.body.len() > runtime.options.threshold)
    }

    /// Stores the body of `message`, and returns the message to send instead. An outage of the store
    /// is retried for `timeout`.
    pub(crate) async fn upload(
        &self,
        message: &Outgoing,
        timeout: Duration,
    ) -> Result<Outgoing, TransportError> {
        match &self.0 {
            Some(runtime) => runtime.upload(message, timeout).await,
            None => Ok(message.clone()),
        }
    }

    /// Records the broker's response to the reference of `message`. `None` is a confirmation.
    pub(crate) async fn record_send_result(
        &self,
        message: &Outgoing,
        error: Option<&TransportError>,
    ) {
        let Some(runtime) = &self.0 else { return };
        let Some(error) = error else {
            // After a confirmation, another send of `message` is a new message with its own blob.
            runtime.upload_cache.remove(message);
            return;
        };
        // After any other refusal, and any refusal of a publish, the broker may have kept the reference.
        let is_not_stored = error.kind() == ErrorKind::Missing || error.is_too_large();
        if is_not_stored && matches!(message.route, Route::Endpoint(..) | Route::Reply(_)) {
            runtime.delete_upload(message).await;
        }
    }

    /// The pin of `message`, between its upload and its confirmation.
    pub(crate) fn find_pin(&self, message: &Outgoing) -> Option<Pin> {
        self.0.as_ref()?.upload_cache.find_pin(message)
    }
}

/// Receiving.
impl ClaimCheckStage {
    /// Returns the message that `reference` stands for, if its body is exactly what was sent.
    pub(crate) async fn download(&self, reference: &Envelope) -> Result<Arc<Envelope>, ClaimError> {
        download(self.options(), reference).await
    }

    /// Like [`download`](Self::download), and recognizes a duplicate whose blob `endpoint` has deleted.
    pub(crate) async fn download_for_endpoint(
        &self,
        endpoint: &Name,
        reference: &Envelope,
    ) -> Result<Download, ClaimError> {
        download_for_endpoint(self.options(), endpoint, reference).await
    }

    fn options(&self) -> Option<&ClaimCheck> {
        self.0.as_ref().map(|runtime| &runtime.options)
    }
}

/// Settling.
impl ClaimCheckStage {
    /// Assigns each of the `copies` of a reference the pin that it needs, and clears the blob's
    /// owner if several copies share it.
    pub(crate) fn prepare_copies(&self, copies: &mut [Outgoing], max_header_bytes: usize) {
        let is_shared = copies.len() > 1;
        for copy in copies.iter_mut().filter(|copy| self.is_reference(&copy.envelope)) {
            if self.is_enabled() {
                assign_pin(copy);
            }
            let envelope = Arc::make_mut(&mut copy.envelope);
            if is_shared {
                reference::clear_owner(envelope);
            }
            trim_headers(envelope, max_header_bytes);
        }
    }

    /// Writes the pin of `copy` to the store, unless `original` has the same pin.
    pub(crate) async fn write_pin(
        &self,
        copy: &Envelope,
        original: &Envelope,
    ) -> Result<(), TransportError> {
        match &self.0 {
            Some(runtime) => runtime.write_pin(copy, original).await,
            None => Ok(()),
        }
    }

    /// Completes `delivery`, and releases its pin once the broker has recorded that. `consumer` is the
    /// endpoint that has read the body and finished with it, in which case the blob may be deleted too.
    ///
    /// Returns `false` if the delivery was no longer held.
    pub(crate) fn complete_and_release(&self, delivery: Delivery, consumer: Option<&Name>) -> bool {
        let Some(runtime) = &self.0 else { return delivery.complete() };
        let Some(release) = runtime.plan_release(delivery.envelope(), consumer) else {
            return delivery.complete();
        };
        let completion = delivery.watch_completion();
        let is_completed = delivery.complete();
        if is_completed {
            release.spawn(Arc::clone(runtime), completion);
        }
        is_completed
    }

    /// Releases the pins of messages that were purged.
    pub(crate) async fn release_pins(&self, pins: Vec<Pin>) {
        if let Some(runtime) = &self.0 {
            runtime.release_pins(pins).await;
        }
    }

    /// Releases the pin of a scheduled message that was cancelled.
    pub(crate) async fn release_cancelled_pin(&self, pin: Pin) {
        if let Some(runtime) = &self.0 {
            runtime.release_cancelled_pin(pin).await;
        }
    }
}
