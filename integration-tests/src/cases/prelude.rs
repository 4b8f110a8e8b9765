//! The imports and helpers that the cases share.

use std::time::Duration;

pub(super) use futures_util::future::join_all;
use surebus::ParkedMessage;
pub(super) use surebus::{
    Capability, Reason,
    prelude::*,
    transport::{Envelope, QueueKind},
};

pub(super) use crate::harness::*;

/// The shortest delay above zero.
pub(super) const MIN_DELAY: Duration = Duration::from_millis(1);

/// The pause between two rounds of a loop that polls the broker or sends load.
pub(super) const LOOP_INTERVAL: Duration = Duration::from_millis(250);

/// The endpoint [`MAIN`], with `handlers`.
pub(super) fn main_endpoint(handlers: impl IntoIterator<Item = Handler>) -> Endpoint {
    handlers.into_iter().fold(Endpoint::new(MAIN), Endpoint::handler)
}

pub(super) fn fail_if(failing: bool) -> Result<(), HandlerError> {
    if failing { Err("boom".into()) } else { Ok(()) }
}

/// Gives `handler` retries and, if the transport supports them, redeliveries.
pub(super) fn with_retry_and_redelivery(test: &TestContext, handler: Handler) -> Handler {
    let redeliveries =
        if test.client.capabilities().has(Capability::DelayedDelivery) { 3 } else { 0 };
    handler.retry(Retry::fixed(3, MIN_DELAY)).redelivery(Redelivery::fixed(redeliveries, MIN_DELAY))
}

/// A job from an external producer, with `id` and `headers`.
pub(super) fn external_job(id: &str, headers: &[(&str, &str)]) -> Envelope {
    let headers = headers.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    Envelope { id: Some(id.into()), headers, ..envelope(&job(0)) }
}

pub(super) fn collect_ids(parked: &[ParkedMessage]) -> Vec<&str> {
    parked.iter().map(|message| message.id().unwrap().as_str()).collect()
}

/// Asserts that `copy` has the properties, body and headers of `original`. It may have more headers.
#[track_caller]
pub(super) fn assert_copy(copy: &Envelope, original: &Envelope) {
    let properties = |envelope: &Envelope| {
        let Envelope { id, message_type, content_type, correlation_id, reply_to, key, .. } =
            envelope.clone();
        (id, message_type, content_type, correlation_id, reply_to, key)
    };
    assert_eq!(properties(copy), properties(original));
    assert!(copy.body == original.body, "the body of {:?} has changed", original.id);
    for (name, value) in &original.headers {
        assert_eq!(copy.headers.get(name), Some(value), "the header {name:?}");
    }
}

/// Finds the parked copy of `original` by its id, and checks it with [`assert_copy`].
#[track_caller]
pub(super) fn find_copy<'a>(original: &Envelope, parked: &'a [ParkedMessage]) -> &'a ParkedMessage {
    let copy =
        parked.iter().find(|message| message.id() == original.id.as_ref()).expect("a parked copy");
    assert_copy(copy.envelope(), original);
    copy
}
