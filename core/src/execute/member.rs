//! The set of messages that one handler is executed for.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    lazy_payload::LazyPayload,
    result::{HandlerResult, Interruption},
};
use crate::{
    message::{Envelope, MessageId},
    transport::{Delivery, QueueKind},
};

/// Where the messages of an execution come from.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    /// `None` for `Bus::dispatch`, which has no delivery, and to which no pause applies.
    pub(crate) queue: Option<QueueKind>,
    /// When the oldest of the messages was received.
    pub(crate) received_at: Instant,
    pub(crate) is_probe: bool,
}

/// A message as handlers receive it.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    /// After translation. It has an id.
    pub(crate) envelope: &'a Arc<Envelope>,
    pub(crate) redelivery_count: u32,
    /// Borrowed, so that no step can settle it. `None` for a dispatch.
    pub(crate) delivery: Option<&'a Delivery>,
    /// Set if `envelope` is a claim check reference.
    pub(crate) payload: Option<&'a LazyPayload>,
}

/// One message of an execution, and its progress through the steps.
pub(crate) struct Member<'a> {
    pub(super) input: Input<'a>,
    /// `None` while the message is unfinished. Steps skip every other message.
    pub(super) result: Option<HandlerResult>,
    /// What a leased responder's inbox record is to hold. Set once its sends are confirmed.
    pub(super) stored_response: Option<Bytes>,
    /// Set once the message has lost its store connection too often. Its retries then count too.
    pub(super) has_exhausted_exemptions: bool,
}

impl Source {
    pub(crate) fn for_dispatch() -> Self {
        Self { queue: None, received_at: Instant::now(), is_probe: false }
    }

    pub(super) fn is_dispatch(self) -> bool {
        self.queue.is_none()
    }

    /// Whether a worker runs it, and so holds the shared [`IsolationLock`](crate::flow::IsolationLock).
    pub(super) fn is_input_queue(self) -> bool {
        self.queue == Some(QueueKind::Input)
    }
}

impl<'a> Member<'a> {
    pub(crate) fn new(input: Input<'a>) -> Self {
        Self { input, result: None, stored_response: None, has_exhausted_exemptions: false }
    }

    /// The handler's result. A message that no step has finished is returned to its queue.
    pub(crate) fn into_result(self) -> HandlerResult {
        self.result.unwrap_or_else(|| Interruption::Pause.into_result(0))
    }

    pub(super) fn is_unfinished(&self) -> bool {
        self.result.is_none()
    }

    pub(super) fn id(&self) -> MessageId {
        self.input.envelope.id.clone().unwrap_or_else(MessageId::fresh)
    }

    /// The message with its body, once that has been downloaded.
    pub(super) fn resolved_envelope(&self) -> &'a Arc<Envelope> {
        self.input.payload.and_then(LazyPayload::resolved).unwrap_or(self.input.envelope)
    }
}

pub(super) fn list_unfinished<'s, 'a>(
    members: &'s [Member<'a>],
) -> impl Iterator<Item = &'s Member<'a>> {
    members.iter().filter(|member| member.is_unfinished())
}

pub(super) fn has_unfinished(members: &[Member<'_>]) -> bool {
    members.iter().any(Member::is_unfinished)
}

/// Gives each unfinished message the result that `decide` returns for it.
pub(super) fn finish_remaining(
    members: &mut [Member<'_>],
    mut decide: impl FnMut(&Member<'_>) -> HandlerResult,
) {
    for member in members.iter_mut().filter(|member| member.is_unfinished()) {
        member.result = Some(decide(member));
    }
}
