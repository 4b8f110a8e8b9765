//! Maps between the dead-letter properties of the service and the parking headers of the bus.

use fe2o3_amqp::types::definitions::Fields;
use serde::{
    Deserialize,
    de::value::{Error, StrDeserializer},
};
use surebus_core::{
    Reason,
    transport::{
        Envelope,
        header_names::{DROPPED_HEADERS, ERROR, ORIGINAL_PREFIX, PREFIX, REASON},
    },
};

use super::message::{AMQP_PREFIX, ID_HEADER};

const DEAD_LETTER_REASON: &str = "DeadLetterReason";
const DEAD_LETTER_DESCRIPTION: &str = "DeadLetterErrorDescription";

const UNDECODABLE_DESCRIPTION: &str = "the AMQP client cannot decode it";

/// The properties that dead-lettering adds to the original of `parked`. The message keeps its own
/// properties, so these are only the headers that the bus wrote, and its id.
pub(crate) fn build_parking_properties(parked: &Envelope) -> Vec<(String, String)> {
    let is_library_header = |name: &&String| {
        let is_passed_through = name.starts_with(ORIGINAL_PREFIX) || name.starts_with(AMQP_PREFIX);
        name.starts_with(PREFIX) && !is_passed_through && *name != DROPPED_HEADERS
    };
    let headers = parked.headers.keys().filter(is_library_header);
    let headers = headers.filter_map(|name| Some((name.clone(), parked.header(name)?.to_owned())));
    headers.chain(parked.id.iter().map(|id| (ID_HEADER.into(), id.to_string()))).collect()
}

/// The `info` fields of a rejection that dead-letters an undecodable message.
pub(crate) fn build_undecodable_fields() -> Fields {
    let fields = [
        (DEAD_LETTER_REASON, Reason::Undecodable.as_str()),
        (DEAD_LETTER_DESCRIPTION, UNDECODABLE_DESCRIPTION),
    ];
    fields.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

pub(crate) fn apply_undecodable_headers(envelope: &mut Envelope) {
    envelope.headers.insert(REASON.into(), Reason::Undecodable.as_str().into());
    envelope.headers.insert(ERROR.into(), UNDECODABLE_DESCRIPTION.into());
}

/// Replaces the reason and error headers with the service's dead-letter properties. Those are more
/// recent: a message that was resubmitted manually still has the headers of its last parking.
pub(crate) fn apply_dead_letter_headers(envelope: &mut Envelope) {
    let mut take_header = |name| envelope.headers.remove(name)?.as_str().map(str::to_owned);
    let (reason, description) =
        (take_header(DEAD_LETTER_REASON).unwrap_or_default(), take_header(DEAD_LETTER_DESCRIPTION));
    let known_reason = Reason::deserialize(StrDeserializer::<Error>::new(&reason));
    let is_library_reason = envelope.header(REASON) == Some(&reason)
        || known_reason.is_ok_and(|known_reason| known_reason != Reason::Other);
    let error = if is_library_reason {
        envelope.headers.insert(REASON.into(), reason.into());
        description.unwrap_or_default()
    } else {
        envelope.headers.remove(REASON);
        let parts = [reason].into_iter().chain(description).filter(|part| !part.is_empty());
        parts.collect::<Vec<_>>().join(": ")
    };
    envelope.headers.insert(ERROR.into(), error.into());
}
