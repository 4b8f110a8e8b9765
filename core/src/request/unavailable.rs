//! The reply to a repeated request whose response the inbox did not store. This format is frozen.

use crate::message::Envelope;

/// Not the type of a fault, which a requester would take for a failure of the handler.
const MESSAGE_TYPE: &str = "surebus.response-unavailable";
const MAX_CAUSE_BYTES: usize = 1024;

pub(crate) fn build_unavailable_reply(cause: String) -> Envelope {
    Envelope {
        message_type: Some(MESSAGE_TYPE.into()),
        content_type: Some("text/plain".into()),
        body: cause.into(),
        ..Envelope::default()
    }
}

/// Returns the cause, if `reply` is such a reply.
pub(super) fn read_unavailable_cause(reply: &Envelope) -> Option<String> {
    let cause = &reply.body[..reply.body.len().min(MAX_CAUSE_BYTES)];
    (reply.message_type.as_deref() == Some(MESSAGE_TYPE))
        .then(|| String::from_utf8_lossy(cause).into_owned())
}
