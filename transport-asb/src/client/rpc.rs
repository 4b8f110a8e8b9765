//! Concurrent requests to a node of the service, matched with their replies by correlation id.

use std::collections::HashMap;

use fe2o3_amqp::{
    Receiver, Sender,
    session::SessionHandle,
    types::{
        definitions::SenderSettleMode,
        messaging::{
            AmqpValue, ApplicationProperties, Body, Message, MessageId, Outcome, Properties,
        },
        primitives::SimpleValue,
    },
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde_amqp::Value;
use surebus_core::transport::Resource;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{
    session_factory::SessionFactory,
    timeouts::{LINK_IDLE_TIMEOUT, THROTTLE_RETRY_DELAY, THROTTLE_RETRY_TIMEOUT, with_timeout},
    token::TokenGuard,
};
use crate::{
    error::{Cause, ClientError, convert_rejection, to_client_error},
    mapping::format_value,
    names::generate_link_name,
};

type ReplySender = oneshot::Sender<Result<Value, ClientError>>;
type PendingRequests = Mutex<HashMap<String, ReplySender>>;

/// A pair of links to one node. They close after an idle timeout, or when every clone is dropped.
#[derive(Clone)]
pub(crate) struct RpcClient(mpsc::UnboundedSender<Request>);

struct Request {
    properties: ApplicationProperties,
    body: Value,
    reply: ReplySender,
}

impl Resource for RpcClient {
    fn is_open(&self) -> bool {
        self.0.is_open()
    }
}

impl RpcClient {
    pub(crate) async fn open(
        session_factory: &SessionFactory,
        node: &str,
        token_guard: Option<TokenGuard>,
    ) -> Result<Self, ClientError> {
        let address = generate_link_name("replies");
        let (session, sender, receiver) =
            with_timeout(attach_link_pair(session_factory, node, &address)).await?;
        let (requests, mut queued) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let (_guards, pending) = ((session, token_guard), PendingRequests::default());
            let error = tokio::select! {
                error = run_request_loop(sender, &address, &mut queued, &pending) => error,
                error = run_reply_loop(receiver, &pending) => error,
            };
            let error = error.into_link_error();
            queued.close();
            let unsent = std::iter::from_fn(|| queued.try_recv().ok()).map(|request| request.reply);
            for reply in pending.into_inner().into_values().chain(unsent) {
                let _ = reply.send(Err(error.clone()));
            }
        });
        Ok(Self(requests))
    }

    /// Returns the body of a successful reply. A throttled request was not executed, so it is retried.
    pub(crate) async fn call(
        &self,
        operation: &str,
        properties: &[(&str, SimpleValue)],
        body: Value,
    ) -> Result<Value, ClientError> {
        let entries = properties.iter().cloned().chain([("operation", operation.into())]);
        let properties =
            ApplicationProperties(entries.map(|(name, value)| (name.into(), value)).collect());
        let started_at = Instant::now();
        loop {
            let (reply, reply_receiver) = oneshot::channel();
            let _ =
                self.0.send(Request { properties: properties.clone(), body: body.clone(), reply });
            let to_closed_error =
                |_| ClientError::new(Cause::ForcedDetach, "the request link has ended");
            match with_timeout(async { reply_receiver.await.map_err(to_closed_error)? }).await {
                Err(error)
                    if error.cause == Cause::Throttled
                        && started_at.elapsed() < THROTTLE_RETRY_TIMEOUT =>
                {
                    sleep(THROTTLE_RETRY_DELAY).await;
                }
                result => return result,
            }
        }
    }
}

async fn attach_link_pair(
    session_factory: &SessionFactory,
    node: &str,
    reply_address: &str,
) -> Result<(SessionHandle<()>, Sender, Receiver), ClientError> {
    let mut session = session_factory.begin().await?;
    let sender = Sender::builder()
        .name(generate_link_name("requests"))
        .source(reply_address)
        .target(node)
        .sender_settle_mode(SenderSettleMode::Mixed);
    let sender = sender.attach(&mut session).await.map_err(to_client_error)?;
    let receiver = Receiver::builder()
        .name(reply_address)
        .source(node)
        .target(reply_address)
        .auto_accept(true);
    let receiver = receiver.attach(&mut session).await.map_err(to_client_error)?;
    Ok((session, sender, receiver))
}

async fn run_request_loop(
    mut sender: Sender,
    reply_address: &str,
    queued: &mut mpsc::UnboundedReceiver<Request>,
    pending: &PendingRequests,
) -> ClientError {
    let (mut outcomes, mut request_count) = (FuturesUnordered::new(), 0_u64);
    loop {
        let Request { properties, body, reply } = tokio::select! {
            biased;
            detached = sender.on_detach() => return to_client_error(detached),
            Some((id, outcome)) = outcomes.next() => {
                if let Ok(Outcome::Rejected(rejected)) = outcome
                    && let Some(reply) = pending.lock().remove(&id)
                {
                    let _ = reply.send(Err(convert_rejection(&rejected)));
                }
                continue;
            }
            request = timeout(LINK_IDLE_TIMEOUT, queued.recv()) => match request {
                Ok(Some(request)) => request,
                _ => return ClientError::new(Cause::ForcedDetach, "the request link was idle"),
            },
        };
        request_count += 1;
        let id = request_count.to_string();
        let message = Message::builder()
            .properties(
                Properties::builder().message_id(id.clone()).reply_to(reply_address).build(),
            )
            .application_properties(properties)
            .body(AmqpValue(body))
            .build();
        if request_count.is_multiple_of(1024) {
            pending.lock().retain(|_, reply| !reply.is_closed());
        }
        pending.lock().insert(id.clone(), reply);
        match with_timeout(async { sender.send_batchable(message).await.map_err(to_client_error) })
            .await
        {
            Ok(outcome) => outcomes.push(async move { (id, outcome.await) }),
            Err(error) if error.cause == Cause::TooLarge => {
                pending.lock().remove(&id).map(|reply| reply.send(Err(error)));
            }
            Err(error) => return error,
        }
    }
}

async fn run_reply_loop(mut receiver: Receiver, pending: &PendingRequests) -> ClientError {
    loop {
        let message = match receiver.recv::<Body<Value>>().await {
            Ok(delivery) => delivery.into_message(),
            Err(error) => return to_client_error(error),
        };
        if let Some(MessageId::String(id)) =
            message.properties.as_ref().and_then(|properties| properties.correlation_id.as_ref())
            && let Some(reply) = pending.lock().remove(id)
        {
            let _ = reply.send(parse_reply(message));
        }
    }
}

/// The CBS node and the management nodes use different names for the same three properties.
fn parse_reply(reply: Message<Body<Value>>) -> Result<Value, ClientError> {
    let properties = reply.application_properties.unwrap_or_default();
    let get_text = |names: [&str; 2]| {
        names
            .iter()
            .find_map(|name| properties.get(*name))
            .and_then(format_value)
            .unwrap_or_default()
    };
    match (get_text(["statusCode", "status-code"]).parse().unwrap_or(0), reply.body) {
        (200..300, Body::Value(AmqpValue(body))) => Ok(body),
        (200..300, _) => Ok(Value::Null),
        (status, _) => Err(ClientError::from_response(
            &get_text(["errorCondition", "error-condition"]),
            status,
            &get_text(["statusDescription", "status-description"]),
        )),
    }
}
