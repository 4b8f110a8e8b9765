//! Sends a request and waits for its reply.

use std::{
    fmt::Display,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, timeout_at};

use super::{error::RequestError, listener::ReplyListener, unavailable::read_unavailable_cause};
use crate::{
    capability::Capability,
    claim_check::ClaimCheckStage,
    error::TransportError,
    message::{Codec, CodecError, Envelope, Fault, Json, Message, Request, type_name_of},
    policy::MAX_DELAY,
    runtime::RetryBackoff,
    send::{
        Draft, InitialStorage, Origin, Producer, SendError, SendErrorKind, SendOptions, Target,
    },
};

/// `timeout` covers connecting, sending and waiting.
pub(crate) async fn send_request<M: Request>(
    producer: &Producer,
    listener: &ReplyListener,
    endpoint: &str,
    request: &M,
    options: SendOptions,
    timeout: Duration,
) -> Result<M::Response, RequestError<M>> {
    let timeout = timeout.min(MAX_DELAY);
    let (deadline, expires_at) = (Instant::now() + timeout, SystemTime::now() + timeout);
    let refuse = |cause: &dyn Display| SendError::refused(&type_name_of::<M>(), cause);
    producer
        .capabilities()
        .require(Capability::Replies, "a request")
        .map_err(|error| refuse(&error))?;

    let draft = Draft::encode(Target::Endpoint(endpoint), request, options)?;
    let address = listener.wait_for_address(deadline).await;
    let origin = Origin::Request { reply_to: address.as_ref().ok().cloned(), expires_at };
    let message = producer.preparer.prepare(draft, origin, InitialStorage::Broker)?;
    let (id, to_send_error) = (message.id(), |error| SendError::new(&message, &error));
    address.map_err(to_send_error)?;

    let mut waiter = listener.waiters.register(id.clone()).ok_or_else(|| {
        refuse(&format_args!("a request with the id {id:?} is still waiting; give each its own"))
    })?;
    let confirmation = timeout_at(deadline, producer.start(&message)).await.unwrap_or_else(|_| {
        Err(TransportError::unavailable("the broker was unreachable until the request's deadline"))
    });
    let confirmation = confirmation.map_err(to_send_error)?;
    // A reply proves the send, so it need not wait for the confirmation. An unknown outcome does not
    // end the wait either.
    let send_failure = async {
        let error = to_send_error(confirmation.await.err()?);
        (error.kind() != SendErrorKind::Unknown).then_some(error)
    };
    let mut reply = tokio::select! {
        biased;
        reply = timeout_at(deadline, waiter.wait_for_reply()) => {
            reply.ok().flatten().ok_or_else(|| RequestError::Timeout { id: id.clone(), timeout })?
        }
        Some(error) = send_failure => return Err(error.into()),
    };
    if producer.claim_check.is_reference(&reply) {
        let download = Box::pin(download_reply(&producer.claim_check, &reply, deadline));
        reply = download.await.map_err(RequestError::Unreadable)?;
    }
    match read_unavailable_cause(&reply) {
        Some(cause) => Err(RequestError::ResponseUnavailable { id, cause }),
        None => decode_reply(&reply),
    }
}

/// Retries during an outage of the store, until `deadline`.
async fn download_reply(
    claim_check: &ClaimCheckStage,
    reference: &Envelope,
    deadline: Instant,
) -> Result<Arc<Envelope>, CodecError> {
    let mut cause = "the body was not read from the claim check in time".to_owned();
    let mut backoff = RetryBackoff::default();
    let retries = async {
        loop {
            match claim_check.download(reference).await {
                Err(outage) if outage.reason().is_none() => cause = outage.to_string(),
                result => return result.map_err(|error| CodecError::new(error.to_string())),
            }
            backoff.wait().await;
        }
    };
    timeout_at(deadline, retries).await.unwrap_or_else(|_| Err(CodecError::new(cause)))
}

fn decode_reply<M: Request>(reply: &Envelope) -> Result<M::Response, RequestError<M>> {
    let fault_type = type_name_of::<Fault<M>>();
    if !reply.message_type.as_deref().is_some_and(|name| name.eq_ignore_ascii_case(&fault_type)) {
        return reply
            .decode::<<M::Response as Message>::Codec, _>()
            .map_err(RequestError::Unreadable);
    }
    // An endpoint that does not know the type does not know its codec either.
    let is_json = reply.content_type.as_deref() == Some(Json::CONTENT_TYPE);
    let fault = if is_json { reply.decode::<Json, _>() } else { reply.decode::<M::Codec, _>() };
    Err(fault.map_or_else(RequestError::Unreadable, RequestError::Fault))
}
