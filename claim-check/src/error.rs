//! Converts object_store's errors to [`StoreError`].

use std::{io, iter};

use object_store::Error;
use surebus_core::store::StoreError;

/// object_store has no error variant for a denied listing, so the HTTP status is only in the text.
const DENIED_STATUSES: [&str; 2] = ["401 Unauthorized", "403 Forbidden"];

/// The responses of S3 and Azure Blob to a body that exceeds their size limit.
const TOO_LARGE_CODES: [&str; 2] = ["<Code>EntityTooLarge<", "413 Payload Too Large"];

/// Only a size error is attributed to the message. An unknown error is an outage, so that it is
/// retried.
pub(crate) fn convert_error(store_name: &str, error: &Error) -> StoreError {
    // S3's response to an invalid signature repeats the signed request, including the session
    // token.
    let full_text = error.to_string();
    let cause = full_text.split_once("</Message>").map_or(&*full_text, |(before, _)| before);
    let text = format!("{store_name}: {cause}");
    let io_kind = find_io_kind(error);
    let is_denied = matches!(error, Error::PermissionDenied { .. } | Error::Unauthenticated { .. })
        || DENIED_STATUSES.iter().any(|status| cause.contains(status));
    if is_denied {
        StoreError::misconfigured(format!("{text}; check the credentials and their permissions"))
    } else if matches!(error, Error::NotSupported { .. } | Error::NotImplemented { .. }) {
        StoreError::misconfigured(text)
    } else if io_kind == Some(io::ErrorKind::PermissionDenied) {
        StoreError::misconfigured(format!("{text}; check the permissions of the process's user"))
    } else if io_kind == Some(io::ErrorKind::FileTooLarge)
        || TOO_LARGE_CODES.iter().any(|code| cause.contains(code))
    {
        StoreError::refused(format!("{text}; lower `max_payload` to the store's limit"))
    } else {
        StoreError::unavailable(text)
    }
}

fn find_io_kind(error: &(dyn std::error::Error + 'static)) -> Option<io::ErrorKind> {
    let mut chain = iter::successors(Some(error), |&error| error.source());
    chain.find_map(|error| error.downcast_ref::<io::Error>()).map(io::Error::kind)
}
