use std::sync::Arc;

use crate::{
    message::{Envelope, MessageTypeInfo, Name},
    transport::Outgoing,
};

/// Receives the events of a bus that its transport cannot see. The test harness records them.
///
/// Methods run on the task that caused the event, so they must not block.
pub(crate) trait Observer: Send + Sync {
    /// The bus handles, or is about to send, a type that has `not_logged` fields.
    fn on_sensitive_type(&self, message_type: &MessageTypeInfo);

    /// A handler's attempt has succeeded or failed.
    fn on_attempt(&self, attempt: &AttemptEvent<'_>);

    /// A transactional handler has committed `messages` to the outbox.
    fn on_outbox_commit(&self, messages: &[Outgoing]);
}

#[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only the harness observes"))]
pub(crate) struct AttemptEvent<'a> {
    pub(crate) endpoint: &'a Name,
    pub(crate) handler: &'a str,
    pub(crate) message_type: &'a str,
    pub(crate) envelope: &'a Arc<Envelope>,
    /// The redacted error and its causes, if the attempt failed.
    pub(crate) errors: Option<&'a [String]>,
}
