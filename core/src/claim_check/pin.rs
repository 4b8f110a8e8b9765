//! Pins the blob of a parked or delayed message, and releases the pin afterwards.
//!
//! Each such message has its own pin, since several may share a blob. A pin is written before its
//! message is sent and released after it is removed, so a crash can leak a blob but never lose one.

use std::{
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::FutureExt;
use uuid::Uuid;

use super::{
    key::{Blob, Pin, PinKind},
    reference,
    runtime::ClaimCheckRuntime,
};
use crate::{
    error::{StoreError, TransportError},
    message::{Envelope, Name, header_names},
    transport::{Confirmation, Outgoing, QueueKind, Route},
};

/// The maximum number of releases that wait for the confirmation of a completion. Beyond this, or
/// after [`CONFIRMATION_TIMEOUT`], the blob is not deleted.
const MAX_PENDING_RELEASES: usize = 1 << 16;
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// Whether `message` may stay on the broker for longer than any retention.
pub(super) fn needs_pin(message: &Outgoing) -> bool {
    message.delay.is_some()
        || matches!(message.route, Route::Endpoint(_, QueueKind::Error | QueueKind::Skipped))
}

/// Assigns `copy` a new pin if it needs one. [`ClaimCheckRuntime::write_pin`] must then write it.
pub(super) fn assign_pin(copy: &mut Outgoing) {
    if needs_pin(copy) && reference::read_blob(&copy.envelope).is_some() {
        Arc::make_mut(&mut copy.envelope).set_header(header_names::CLAIM_PIN, Uuid::new_v4());
    }
}

/// The deletions to make in the store once the completion of a delivery is confirmed.
pub(super) struct Release {
    pin: Option<Pin>,
    /// The blob to delete, and the endpoint that has consumed it.
    consumed: Option<(Blob, Name)>,
}

impl ClaimCheckRuntime {
    /// Writes the pin of `copy`, unless `original` has the same pin.
    pub(super) async fn write_pin(
        &self,
        copy: &Envelope,
        original: &Envelope,
    ) -> Result<(), TransportError> {
        let new_pin =
            reference::read_pin(copy).filter(|pin| Some(*pin) != reference::read_pin(original));
        let Some(pin) = new_pin else { return Ok(()) };
        self.put_pin(pin).await.map_err(|error| {
            TransportError::unavailable(format!("cannot pin the body in the claim check: {error}"))
        })
    }

    /// Returns the deletions that follow the completion of the reference `envelope`. `consumer` is
    /// its endpoint, if that has read the body and every handler has succeeded.
    pub(super) fn plan_release(
        &self,
        envelope: &Envelope,
        consumer: Option<&Name>,
    ) -> Option<Release> {
        let owner = consumer.filter(|name| {
            self.options.delete_after_consume && reference::is_owned_by(envelope, name)
        });
        let (pin, consumed) =
            (reference::read_pin(envelope), reference::read_blob(envelope).zip(owner.cloned()));
        (pin.is_some() || consumed.is_some()).then_some(Release { pin, consumed })
    }

    /// Releases the pins of messages that were purged. A failure only leaks blobs, so it is logged.
    pub(super) async fn release_pins(&self, pins: Vec<Pin>) {
        for key in pins.into_iter().map(Pin::key) {
            if let Err(error) = self.options.call_store(self.options.store.delete(&key)).await {
                return log_delete_failure(&key, &error);
            }
        }
    }

    /// Releases the pin of a cancelled message. The message may have been delivered anyway, so its
    /// blob is kept for a full retention from now.
    pub(super) async fn release_cancelled_pin(&self, pin: Pin) {
        match self.put_pin(Pin { kind: PinKind::Timestamp(SystemTime::now()), ..pin }).await {
            Ok(()) => self.release_pins(vec![pin]).await,
            Err(error) => log_delete_failure(&pin.key(), &error),
        }
    }

    pub(super) async fn put_pin(&self, pin: Pin) -> Result<(), StoreError> {
        self.options.call_store(self.options.store.put(&pin.key(), Bytes::new())).await
    }
}

impl Release {
    /// Runs the release in the background, once `completion` is confirmed. If the transport cannot
    /// confirm a completion, the pin is deleted and the blob is kept.
    pub(super) fn spawn(self, runtime: Arc<ClaimCheckRuntime>, completion: Option<Confirmation>) {
        let supervisor = runtime.supervisor.clone();
        let has_capacity = supervisor.tracked_task_count() < MAX_PENDING_RELEASES;
        supervisor.spawn_tracked(async move {
            let result = if has_capacity {
                // A store that panics here only leaves a blob behind, which must not stop the bus.
                let result = AssertUnwindSafe(self.run(&runtime, completion)).catch_unwind().await;
                result.unwrap_or_else(|_| Err("the blob store panicked".into()))
            } else {
                Err("too many completions await their confirmation".into())
            };
            if let Err(error) = result {
                runtime.telemetry.counters.blobs_left.increment();
                tracing::warn!(?error, "a completed message has left its blob in the claim check");
            }
        });
    }

    async fn run(
        self,
        runtime: &ClaimCheckRuntime,
        completion: Option<Confirmation>,
    ) -> Result<(), String> {
        let (options, is_confirmed) = (&runtime.options, completion.is_some());
        if let Some(completion) = completion {
            let confirmed = tokio::time::timeout(CONFIRMATION_TIMEOUT, completion).await;
            confirmed
                .map_err(|_| "the broker did not confirm the completion")?
                .map_err(|error| error.to_string())?;
        }
        let to_text = |error: StoreError| error.to_string();
        if let Some(pin) = self.pin {
            options.call_store(options.store.delete(&pin.key())).await.map_err(to_text)?;
        }
        let Some((blob, endpoint)) = self.consumed else { return Ok(()) };
        if !is_confirmed {
            return Err("the transport cannot confirm a completion".into());
        }
        // The broker may hold a duplicate. Without the marker, it would be parked for its missing
        // body.
        let consumer = endpoint.to_string().into();
        options
            .call_store(options.store.put(&blob.consumed_marker_key(), consumer))
            .await
            .map_err(to_text)?;
        options.call_store(options.store.delete(&blob.key())).await.map_err(to_text)
    }
}

pub(super) fn log_delete_failure(key: &str, error: &StoreError) {
    tracing::warn!(key, error = ?error.to_string(), "cannot delete from the claim check's store");
}
