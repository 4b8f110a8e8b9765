//! Reports a parked message as a [`Fault`]. Each send is tried once, and counted if it is lost.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::SystemTime,
};

use futures_util::future::{join, join_all};

use crate::{
    claim_check::reference,
    endpoint::EndpointConfig,
    message::{Codec, Envelope, FAULT_SUFFIX, Failure, Fault, Json, MessageId, Name, Reason},
    request::send_reply,
    send::{Draft, InitialStorage, Origin, Producer},
    transport::{QueueKind, Route},
};

/// The size of the largest body that a fault includes.
const MAX_CONTENT_BYTES: usize = 64 << 10;

/// Stores and publishes the fault of a message that handlers failed on, and sends it to the requester.
pub(super) async fn publish_fault(
    producer: &Producer,
    config: &EndpointConfig,
    parked: &Arc<Envelope>,
    failures: Vec<Failure>,
) {
    let has_failed = |name: &str| failures.iter().any(|failure| failure.handler == name);
    let Some(handler) = config.handlers.iter().find(|handler| has_failed(&handler.name)) else {
        return;
    };
    let (endpoint, message_type) = (config.name(), &handler.message_type);
    let (Some(encode_fault), Ok(topic)) = (message_type.encode_fault, &message_type.topic) else {
        return;
    };

    let is_decodable = failures
        .iter()
        .all(|failure| matches!(failure.reason, Reason::Exhausted | Reason::Permanent));
    let content = if is_decodable { load_content(producer, config, parked).await } else { None };
    let fault = build_fault(endpoint, parked, &message_type.name, failures);
    let encode =
        |content| catch_unwind(AssertUnwindSafe(|| encode_fault(&fault, content))).ok()?.ok();
    let is_within_limit =
        |fault: &Envelope| fault.body.len() <= producer.capabilities().limits.body_bytes;
    let envelope = encode(content.as_deref()).filter(is_within_limit).or_else(|| encode(None));
    let Some(mut envelope) = envelope else {
        return producer.telemetry.counters.lost_faults.increment();
    };
    // The stored fault, the published one and the reply have one id.
    envelope.id = Some(MessageId::fresh());

    // A requester that still uses a former name of the type expects the fault under that name.
    let requested_type = parked.message_type.as_deref().unwrap_or_default().trim();
    let mut reply = envelope.clone();
    if let Some(name) =
        message_type.former_names.iter().find(|name| name.eq_ignore_ascii_case(requested_type))
    {
        reply.message_type = Some(format!("{name}{FAULT_SUFFIX}").into());
    }
    let routes = [
        Route::Endpoint(endpoint.clone(), QueueKind::Fault),
        Route::Topic(topic.with_suffix(FAULT_SUFFIX)),
    ];
    let reports =
        routes.map(|route| send_fault(producer, endpoint, parked, route, envelope.clone()));
    join(send_reply(producer, endpoint, parked, Ok(reply)), join_all(reports)).await;
}

/// Tells a requester that its request was parked before any handler ran.
pub(super) async fn send_rejection_reply(
    producer: &Producer,
    endpoint: &Name,
    parked: &Envelope,
    reason: Reason,
    cause: String,
) {
    let Some(type_name) = parked.message_type.as_deref().filter(|_| reason != Reason::Expired)
    else {
        return;
    };
    let failure = Failure { handler: String::new(), reason, attempts: 0, errors: vec![cause] };
    let reply =
        Json::encode(&build_fault(endpoint, parked, type_name, vec![failure])).map(|body| {
            Envelope {
                message_type: Some(format!("{type_name}{FAULT_SUFFIX}").into()),
                content_type: Some(Json::CONTENT_TYPE.into()),
                body: body.into(),
                ..Envelope::default()
            }
        });
    send_reply(producer, endpoint, parked, reply).await;
}

async fn send_fault(
    producer: &Producer,
    endpoint: &Name,
    parked: &Envelope,
    route: Route,
    fault: Envelope,
) {
    let send = async {
        let draft = Draft::new(route, fault);
        let message = (producer.preparer.prepare(
            draft,
            Origin::Fault { cause: parked },
            InitialStorage::Broker,
        ))
        .map_err(|error| error.to_string())?;
        producer.send(&message).await.map_err(|error| error.to_string())
    };
    if let Err(error) = send.await {
        producer.telemetry.counters.lost_faults.increment();
        tracing::warn!(%endpoint, message_id = ?parked.id, ?error, "a fault was lost");
    }
}

/// Returns the message as its handlers received it, unless that is too large for a fault.
async fn load_content(
    producer: &Producer,
    config: &EndpointConfig,
    parked: &Arc<Envelope>,
) -> Option<Arc<Envelope>> {
    let mut envelope = Arc::clone(parked);
    if producer.claim_check.is_reference(parked) {
        reference::read_size(parked).filter(|size| *size <= MAX_CONTENT_BYTES)?;
        envelope = producer.claim_check.download(parked).await.ok()?;
    }
    let translated = config.translate(&envelope).ok()?.map_or(envelope, Arc::new);
    (translated.body.len() <= MAX_CONTENT_BYTES).then_some(translated)
}

fn build_fault(
    endpoint: &Name,
    parked: &Envelope,
    type_name: &str,
    failures: Vec<Failure>,
) -> Fault<()> {
    Fault {
        message_id: parked.id.clone().unwrap_or_else(MessageId::fresh),
        message_type: type_name.to_owned(),
        message: None,
        endpoint: endpoint.to_string(),
        failures,
        time: SystemTime::now(),
    }
}
