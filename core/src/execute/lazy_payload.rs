use std::sync::Arc;

use tokio::sync::OnceCell;

use super::result::Interruption;
use crate::{
    claim_check::{ClaimCheckStage, ClaimError, Download},
    flow::FlowControl,
    message::{Envelope, Name, Reason},
    runtime::Shutdown,
};

/// The body behind a claim check reference. It is downloaded once for all the handlers of a delivery,
/// and only when one of them is about to run.
#[derive(Default)]
pub(crate) struct LazyPayload(OnceCell<Result<Download, ClaimError>>);

/// Why a reference has no body to handle.
pub(crate) enum PayloadError {
    /// The endpoint has already handled the message, and deleted its blob.
    Consumed,
    /// A shutdown or an outage of the store, which is not the message's fault.
    Interrupted(String),
    Invalid(Reason, String),
}

impl LazyPayload {
    /// The message with its body, once that has been downloaded.
    pub(crate) fn resolved(&self) -> Option<&Arc<Envelope>> {
        match self.0.get() {
            Some(Ok(Download::Resolved(envelope))) => Some(envelope),
            _ => None,
        }
    }

    pub(super) fn is_download_finished(&self) -> bool {
        self.0.initialized()
    }

    /// Downloads the body of `reference`, unless that has been tried. An outage pauses the endpoint.
    pub(super) async fn resolve(
        &self,
        reference: &Envelope,
        endpoint: &Name,
        claim_check: &ClaimCheckStage,
        flow: &FlowControl,
        shutdown: &Shutdown,
    ) -> Result<&Arc<Envelope>, PayloadError> {
        let download =
            self.0.get_or_init(|| claim_check.download_for_endpoint(endpoint, reference));
        let error = match shutdown.aborting.run_until_cancelled(download).await {
            Some(Ok(Download::Resolved(envelope))) => return Ok(envelope),
            Some(Ok(Download::Consumed)) => return Err(PayloadError::Consumed),
            Some(Err(error)) => error,
            None => return Err(PayloadError::Interrupted(Interruption::Shutdown.to_string())),
        };
        let Some(reason) = error.reason() else {
            flow.pause_for_store_outage(error.to_string());
            return Err(PayloadError::Interrupted(error.to_string()));
        };
        Err(PayloadError::Invalid(reason, error.to_string()))
    }
}
