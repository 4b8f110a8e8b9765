//! Resolves a reference to its message. Neither the reference nor the store is trusted.

use std::sync::Arc;

use super::{
    config::ClaimCheck,
    error::ClaimError,
    reference::{self, Reference},
};
use crate::message::{Envelope, Name, Reason};

/// The result of resolving a reference.
pub(crate) enum Download {
    Resolved(Arc<Envelope>),
    /// The reference is a duplicate of one that this endpoint has handled, and whose blob it has
    /// deleted.
    Consumed,
}

/// Like [`download`], for a delivery to `endpoint`.
pub(super) async fn download_for_endpoint(
    options: Option<&ClaimCheck>,
    endpoint: &Name,
    envelope: &Envelope,
) -> Result<Download, ClaimError> {
    let error = match download(options, envelope).await {
        Ok(resolved) => return Ok(Download::Resolved(resolved)),
        Err(error) => error,
    };
    let (Some(Reason::ClaimMissing), Some(options), Some(blob)) =
        (error.reason(), options, reference::read_blob(envelope))
    else {
        return Err(error);
    };
    let (key, name) = (blob.consumed_marker_key(), endpoint.as_str());
    let marker = options.call_store(options.store.get(&key, name.len() + 1)).await;
    let marker = marker.map_err(ClaimError::from_store_error)?;
    if marker.is_some_and(|consumer| consumer == name) {
        Ok(Download::Consumed)
    } else {
        Err(error)
    }
}

/// Returns the message that the reference `envelope` stands for, if its body is exactly what was
/// sent.
pub(super) async fn download(
    options: Option<&ClaimCheck>,
    envelope: &Envelope,
) -> Result<Arc<Envelope>, ClaimError> {
    let Reference { blob, size, sha256 } =
        Reference::from_envelope(envelope).map_err(|header| {
            let cause =
                format!("the `{header}` header is missing, or is not in the claim check's format");
            ClaimError::new(Reason::ClaimInvalid, cause)
        })?;
    let key = blob.key();
    let body_error =
        |reason, cause: &str| ClaimError::new(reason, format!("the body `{key}` {cause}"));
    let Some(options) = options else {
        return Err(body_error(
            Reason::NoClaimCheck,
            "is in a claim check, and this bus has none; give it the sender's store with \
             `BusBuilder::claim_check`",
        ));
    };
    if size > options.max_payload {
        let limit = options.max_payload;
        let cause = format!("has {size} bytes, and the limit is {limit}; raise `max_payload`");
        return Err(body_error(Reason::ClaimOversize, &cause));
    }
    let body = options.call_store(options.store.get(&key, size.saturating_add(1))).await;
    let body = body.map_err(ClaimError::from_store_error)?.ok_or_else(|| {
        let cause = "is not in the store; restore it, or check that the sender has the same store";
        body_error(Reason::ClaimMissing, cause)
    })?;
    if body.len() > size {
        let cause = format!("is longer than the {size} bytes that were sent; restore it");
        return Err(body_error(Reason::ClaimOversize, &cause));
    }
    if body.len() < size || reference::compute_sha256(&body).await != sha256 {
        return Err(body_error(Reason::ClaimAltered, "is not what was sent; restore it"));
    }
    Ok(Arc::new(reference::resolve(envelope, body)))
}
