use std::{
    fmt,
    future::Future,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::sync::oneshot;

use super::{
    receipt::Receipt,
    topology::{ExchangeRoute, QueueKind},
};
use crate::{
    error::TransportError,
    message::{Envelope, MessageId, Name},
};

/// The destination of a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// To one queue of one endpoint. If that does not exist, the send fails as `Missing`.
    Endpoint(Name, QueueKind),
    /// To every endpoint that subscribes to this topic. If the topic does not exist, the send or its
    /// confirmation fails as `Missing`.
    Topic(Name),
    /// To a requester, at an address that [`is_reply_address`](super::Transport::is_reply_address)
    /// has accepted. Nothing is ever created for it.
    Reply(String),
    /// To an external exchange, which is never created. Used only on a transport with
    /// [`Capability::Exchanges`](super::Capability::Exchanges).
    Exchange(Arc<ExchangeRoute>),
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Endpoint(name, QueueKind::Input) => write!(f, "endpoint `{name}`"),
            Self::Endpoint(name, queue) => write!(f, "`{}`", queue.name(name)),
            Self::Topic(name) => write!(f, "topic `{name}`"),
            Self::Reply(address) => write!(f, "reply address {address:?}"),
            Self::Exchange(route) => {
                write!(f, "exchange {:?} with the key {:?}", route.exchange, route.key)
            }
        }
    }
}

/// A message to send.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outgoing {
    /// The destination.
    pub route: Route,
    /// How long the broker delays the delivery. It is set only for [`QueueKind::Input`] and topics,
    /// only as the capabilities allow, and only to one of the tiers where delays are emulated.
    pub delay: Option<Duration>,
    /// The message.
    pub envelope: Arc<Envelope>,
    /// Whether a delivery cannot be settled until this is sent. A transport with bounded queues
    /// reserves capacity for these, or a full queue could never drain.
    pub blocks_settlement: bool,
    /// Whether it replaces a message that the broker already had, with the same id. A broker's
    /// duplicate detection must not drop it.
    pub is_copy: bool,
    /// Whether its sender may cancel it during its delay, and so needs [`SendOutcome::Scheduled`].
    pub cancellable: bool,
    /// Set for an outbox row, if the transport is not durable.
    pub receipt: Option<Receipt>,
}

impl Outgoing {
    /// A message with no delay, which blocks no settlement.
    pub fn new(route: Route, envelope: impl Into<Arc<Envelope>>) -> Self {
        let envelope = envelope.into();
        Self {
            route,
            delay: None,
            envelope,
            blocks_settlement: false,
            is_copy: false,
            cancellable: false,
            receipt: None,
        }
    }

    /// Every message that the application sends has an id.
    pub(crate) fn id(&self) -> MessageId {
        self.envelope.id.clone().unwrap_or_else(|| "".into())
    }
}

/// What the broker did with a message that it confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendOutcome {
    /// The broker has stored it durably.
    Stored,
    /// It was published to a topic with no subscriber.
    NoSubscriber,
    /// The broker has stored it, and this token identifies it for
    /// [`Transport::cancel_scheduled`](super::Transport::cancel_scheduled).
    Scheduled(u64),
}

type SendResult = Result<SendOutcome, TransportError>;

/// The broker's response to one send. The send continues whether or not this is awaited.
#[derive(Debug)]
#[must_use = "a send is not safe until it is confirmed"]
pub struct Confirmation {
    state: ConfirmationState,
    /// For a publish, the state of its topic when it started.
    pub(crate) topic_state: Option<TopicState>,
}

/// What a bus has observed about a topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TopicState {
    #[default]
    Unseen,
    Exists,
    Subscribed,
}

#[derive(Debug)]
enum ConfirmationState {
    Ready(SendOutcome),
    Pending(oneshot::Receiver<SendResult>),
}

/// Resolves a [`Confirmation`]. Dropping it makes the outcome unknown.
#[derive(Debug)]
pub struct Confirmer(oneshot::Sender<SendResult>);

impl Confirmation {
    /// Creates the confirmation of a send that has already succeeded.
    pub fn ready(outcome: SendOutcome) -> Self {
        Self { state: ConfirmationState::Ready(outcome), topic_state: None }
    }

    /// Creates a pending confirmation, and the [`Confirmer`] that resolves it.
    pub fn channel() -> (Confirmer, Self) {
        let (sender, receiver) = oneshot::channel();
        (Confirmer(sender), Self { state: ConfirmationState::Pending(receiver), topic_state: None })
    }

    pub(crate) fn with_topic_state(self, topic_state: Option<TopicState>) -> Self {
        Self { topic_state, ..self }
    }
}

impl Confirmer {
    /// Resolves the confirmation with the broker's response.
    pub fn resolve(self, result: Result<SendOutcome, TransportError>) {
        // The sender may have stopped waiting.
        let _ = self.0.send(result);
    }
}

impl Future for Confirmation {
    type Output = SendResult;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<SendResult> {
        match &mut self.state {
            ConfirmationState::Ready(outcome) => Poll::Ready(Ok(*outcome)),
            ConfirmationState::Pending(receiver) => Pin::new(receiver).poll(cx).map(|result| {
                let build_disconnect_error =
                    || TransportError::unknown("the connection closed before the broker responded");
                result.unwrap_or_else(|_| Err(build_disconnect_error()))
            }),
        }
    }
}
