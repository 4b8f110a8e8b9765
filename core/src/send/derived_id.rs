//! The ids of a handler's sends. A rerun of the handler derives the same ids, so that receivers can
//! detect the duplicates. Stored messages and inbox records contain them, so the derivation is frozen.

use std::{borrow::Cow, collections::HashMap};

use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::options::SendOptions;
use crate::{
    message::{Envelope, MessageId, Name},
    observe::TRACE_HEADERS,
    transport::Route,
};

/// How many sends of one attempt have had each fingerprint.
#[derive(Default)]
pub(crate) struct FingerprintCounts(HashMap<[u8; 32], u64>);

/// The attempt that ids are derived for.
///
/// The oldest names of the handler and of the message type are used, because the rerun may be in a
/// version that has renamed them.
pub(crate) struct IdScope<'a> {
    pub(crate) endpoint: &'a Name,
    pub(crate) oldest_handler_name: &'a str,
    pub(crate) fingerprint_counts: &'a mut FingerprintCounts,
}

impl IdScope<'_> {
    /// Returns the id of the attempt's next send. `cause` is the message that is being handled.
    pub(super) fn derive_id(
        &mut self,
        cause: &Envelope,
        route: &Route,
        envelope: &Envelope,
        oldest_type_name: Option<&str>,
        options: &SendOptions,
    ) -> MessageId {
        let (route_kind, destination): (_, Cow<'_, str>) = match route {
            Route::Endpoint(name, _) => ("endpoint", name.as_str().into()),
            Route::Topic(name) => ("topic", name.as_str().into()),
            Route::Reply(address) => ("reply", address.into()),
            Route::Exchange(route) => ("exchange", route.to_text().into()),
        };
        let parts = [
            self.endpoint.as_str(),
            self.oldest_handler_name,
            cause.id.as_ref().map_or("", MessageId::as_str),
            route_kind,
            &destination,
            oldest_type_name.or(envelope.message_type.as_deref()).unwrap_or_default(),
        ];
        let option_parts = list_option_parts(options).into_iter().map(str::as_bytes);
        let mut hash = Sha256::new();
        for part in
            parts.map(str::as_bytes).into_iter().chain([&envelope.body[..]]).chain(option_parts)
        {
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        let fingerprint: [u8; 32] = hash.finalize().into();
        let ordinal = self.fingerprint_counts.0.entry(fingerprint).or_default();
        let digest =
            Sha256::new().chain_update(fingerprint).chain_update(ordinal.to_be_bytes()).finalize();
        *ordinal += 1;
        MessageId::from_uuid(Uuid::new_v8(std::array::from_fn(|index| digest[index])))
    }
}

/// The options that distinguish two sends of one body, as parts of their fingerprints.
///
/// The delay and the trace context are left out, because they usually differ on a rerun. A send with
/// no key and no header has no parts: its id was frozen without the correlation id.
fn list_option_parts(options: &SendOptions) -> Vec<&str> {
    let key = options.key.iter().flat_map(|key| ["key", key]);
    let headers = options
        .headers
        .iter()
        .filter(|(name, _)| !TRACE_HEADERS.iter().any(|trace| name.eq_ignore_ascii_case(trace)))
        .flat_map(|(name, value)| ["header", name, value.as_str().unwrap_or_default()]);
    let mut parts: Vec<_> = key.chain(headers).collect();
    if let Some(correlation_id) = options.correlation_id.as_deref().filter(|_| !parts.is_empty()) {
        parts.extend(["correlation-id", correlation_id]);
    }
    parts
}
