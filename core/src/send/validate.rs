//! Checks a new message against the limits of the transport and of a store.

use crate::{
    capability::{Capabilities, Capability},
    message::{Envelope, Headers, header_names},
    store::validate_key,
    transport::Route,
};

/// The part of the header limit that a new message leaves free for the headers of parking.
const RESERVED_HEADER_BYTES: usize = 8 << 10;

pub(super) fn validate_header_names(headers: &Headers) -> Result<(), String> {
    match headers.keys().find(|name| name.is_empty() || header_names::is_reserved(name)) {
        Some(name) => Err(format!(
            "{name:?} cannot name a header; give a name that does not start with `{}`",
            header_names::PREFIX
        )),
        None => Ok(()),
    }
}

/// Checks that an outbox row can hold the id and the key.
pub(crate) fn validate_row_keys(envelope: &Envelope) -> Result<(), String> {
    envelope.id.iter().try_for_each(|id| validate_key("id", id.as_str()))?;
    envelope.key.iter().try_for_each(|key| validate_key("key", key))
}

pub(super) fn validate_limits(
    route: &Route,
    envelope: &Envelope,
    capabilities: &Capabilities,
) -> Result<(), String> {
    let limits = &capabilities.limits;
    match route {
        Route::Endpoint(name, _) | Route::Topic(name) => {
            validate_size("destination name", name.base_name().len(), limits.name_bytes)?;
        }
        Route::Reply(address) => {
            validate_size("reply address", address.len(), limits.property_bytes)?
        }
        Route::Exchange(route) => {
            let requirement =
                capabilities.require(Capability::Exchanges, "`SendOptions::exchange`");
            requirement.map_err(|error| error.to_string())?;
            if route.exchange.is_empty() {
                return Err("the exchange has an empty name; name one".into());
            }
            validate_size("exchange name", route.exchange.len(), limits.property_bytes)?;
            validate_size("routing key", route.key.len(), limits.property_bytes)?;
        }
    }
    validate_size("body", envelope.body.len(), limits.body_bytes)?;
    let names = envelope.headers.keys().map(|name| ("header name", name.as_str()));
    for (part, value) in envelope.properties().chain(names) {
        validate_size(part, value.len(), limits.property_bytes)?;
    }
    let max_header_bytes = limits.header_bytes.saturating_sub(RESERVED_HEADER_BYTES);
    validate_size("set of headers", envelope.headers_size(), max_header_bytes)
}

fn validate_size(part: &str, size: usize, max_bytes: usize) -> Result<(), String> {
    if size <= max_bytes {
        return Ok(());
    }
    Err(format!(
        "the {part} of {size} bytes is over the size limit of {max_bytes} bytes; make it smaller"
    ))
}
