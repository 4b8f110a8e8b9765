//! Endpoints, as an application declares them.

use std::{collections::BTreeSet, fmt, sync::Arc};

use crate::{
    handler::{ErasedHandler, Handler, Layer, Middleware, build_layer},
    inbox::Inbox,
    message::{
        CodecError, Envelope, InvalidName, Message, Name, Translation, Translator, topics_of,
        type_name_of,
    },
    options::EndpointOptions,
    policy::{KillSwitch, Ordered, Redelivery},
    transport::{EndpointSpec, ExchangeRoute},
};

/// A named queue and the handlers that consume it.
///
/// It receives what is sent to its name, and subscribes to the topic of every type that it handles.
/// The instances of a service that declare the same endpoint share its messages.
#[must_use]
pub struct Endpoint<S = ()> {
    definition: EndpointDefinition,
    handlers: Vec<Handler<S>>,
    layers: Vec<Layer<S>>,
}

/// An endpoint with its state type erased, not yet validated.
pub(crate) struct EndpointDefinition {
    pub(crate) name: String,
    pub(crate) handlers: Vec<ErasedHandler>,
    pub(crate) concurrency: usize,
    pub(crate) unknown_messages: UnknownMessagePolicy,
    pub(crate) external_sources: ExternalSources,
    pub(crate) ordered: Option<Ordered>,
    pub(crate) kill_switch: Option<KillSwitch>,
    pub(crate) inbox: Option<Inbox>,
    /// These are applied at start-up, when all the handlers are known.
    pub(crate) options: Vec<EndpointOptions>,
}

impl EndpointDefinition {
    /// Builds the broker's view of the endpoint.
    pub(crate) fn build_spec(&self) -> Result<EndpointSpec, InvalidName> {
        let ExternalSources { topics: attached, bindings, queues, .. } = &self.external_sources;
        let topics = self
            .handlers
            .iter()
            .flat_map(|handler| handler.message_type.subscriptions.iter().cloned());
        let mut topics = topics.collect::<Result<BTreeSet<_>, _>>()?;
        let is_bound = |topic: &str| bindings.iter().any(|binding| binding.exchange == topic);
        topics.retain(|topic| !attached.contains(topic.as_str()) && !is_bound(topic.as_str()));
        Ok(EndpointSpec {
            attached: attached.clone(),
            bindings: bindings.clone(),
            attached_queues: queues.clone(),
            ordered: self.ordered.is_some(),
            ..EndpointSpec::new(Name::new(&self.name)?, topics, true)
        })
    }
}

/// The external topics, exchanges and queues that an endpoint consumes, and its translation hook.
#[derive(Default)]
pub(crate) struct ExternalSources {
    pub(crate) topics: BTreeSet<String>,
    pub(crate) bindings: BTreeSet<ExchangeRoute>,
    pub(crate) queues: BTreeSet<String>,
    pub(crate) translator: Option<Translator>,
}

/// What an endpoint does with messages for a type or a handler that it does not have.
#[derive(Default)]
pub(crate) struct UnknownMessagePolicy {
    pub(crate) assumed_type: Option<String>,
    pub(crate) ignored_types: Vec<String>,
    pub(crate) ignore_all: bool,
    pub(crate) retired: Vec<String>,
    pub(crate) grace: Option<Redelivery>,
}

impl<S: Send + Sync + 'static> Endpoint<S> {
    /// `name` has lower-case letters, digits, `.` and `-`.
    pub fn new(name: impl Into<String>) -> Self {
        let definition = EndpointDefinition {
            name: name.into(),
            handlers: Vec::new(),
            concurrency: 32,
            unknown_messages: UnknownMessagePolicy::default(),
            external_sources: ExternalSources::default(),
            ordered: None,
            kill_switch: None,
            inbox: None,
            options: Vec::new(),
        };
        Self { definition, handlers: Vec::new(), layers: Vec::new() }
    }

    /// Adds a handler. All handlers of one type run concurrently, and fail independently.
    pub fn handler(mut self, handler: Handler<S>) -> Self {
        self.handlers.push(handler);
        self
    }

    /// Sets how many messages this process handles concurrently, from 1 to 10,000. The default is 32.
    pub fn concurrency(mut self, concurrency: usize) -> Self {
        self.definition.concurrency = concurrency;
        self
    }

    /// Handles the messages of one key one at a time and in order, across all instances.
    ///
    /// An endpoint is created as ordered or unordered, and that cannot change. Order holds within one
    /// topic, or among direct sends. Messages with no key are unordered.
    pub fn ordered(mut self, on_failure: Ordered) -> Self {
        self.definition.ordered = Some(on_failure);
        self
    }

    /// Pauses the endpoint when its deliveries keep failing.
    pub fn kill_switch(mut self, kill_switch: KillSwitch) -> Self {
        self.definition.kill_switch = Some(kill_switch);
        self
    }

    /// Deduplicates messages for every handler of this endpoint with `inbox`, instead of the bus's
    /// inbox.
    pub fn inbox(mut self, inbox: Inbox) -> Self {
        self.definition.inbox = Some(inbox);
        self
    }

    /// Wraps each attempt of every handler in `middleware`, inside any added before.
    pub fn middleware(mut self, middleware: impl Middleware<S>) -> Self {
        self.layers.push(build_layer(middleware));
        self
    }

    /// Also consumes the external `topic`, named as on the broker. It must exist, and is never changed.
    /// If its messages carry no type, add [`assume_type`](Self::assume_type).
    ///
    /// This needs [`Capability::Attaching`](crate::Capability::Attaching). On RabbitMQ it binds to an
    /// exchange with `#`, so for a direct exchange use [`bind`](Self::bind).
    pub fn attach(mut self, topic: impl Into<String>) -> Self {
        self.definition.external_sources.topics.insert(topic.into());
        self
    }

    /// Also consumes the messages that the external `exchange` routes to `routing_key`. The exchange
    /// must exist. The binding is never removed.
    ///
    /// This needs [`Capability::Exchanges`](crate::Capability::Exchanges).
    pub fn bind(mut self, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        let route = ExchangeRoute { exchange: exchange.into(), key: routing_key.into() };
        self.definition.external_sources.bindings.insert(route);
        self
    }

    /// Also consumes the external `queue`, by forwarding its messages to this endpoint's queue. It must
    /// exist, and is never declared. A Service Bus subscription is the queue
    /// `topic/Subscriptions/name`.
    ///
    /// This needs [`Capability::AttachingQueues`](crate::Capability::AttachingQueues).
    pub fn attach_queue(mut self, queue: impl Into<String>) -> Self {
        self.definition.external_sources.queues.insert(queue.into());
        self
    }

    /// Sets the `hook` that determines the id, type and body of each message. It replaces any earlier
    /// hook.
    ///
    /// Handlers and the inbox see the translated message, but the original is what is redelivered or
    /// parked. The hook runs on every delivery, and must be deterministic. If it fails or panics, the
    /// message is parked.
    pub fn translate(
        mut self,
        hook: impl Fn(&Envelope) -> Result<Translation, CodecError> + Send + Sync + 'static,
    ) -> Self {
        self.definition.external_sources.translator = Some(Translator(Box::new(hook)));
        self
    }

    /// Counts `handler`, which an earlier version had, as done for the messages that are pending for
    /// it.
    pub fn retired(mut self, handler: impl Into<String>) -> Self {
        self.definition.unknown_messages.retired.push(handler.into());
        self
    }

    /// Redelivers a message for a type or a handler that this process does not have, before skipping
    /// it, so that a newer instance can handle it during a deploy.
    pub fn grace(mut self, redelivery: Redelivery) -> Self {
        self.definition.unknown_messages.grace = Some(redelivery);
        self
    }

    /// Applies each value that is set in `options`, to the endpoint and its handlers.
    pub fn options(mut self, options: EndpointOptions) -> Self {
        self.definition.options.push(options);
        self
    }

    /// Treats a message that carries no type as an `M`, instead of skipping it.
    pub fn assume_type<M: Message>(mut self) -> Self {
        self.definition.unknown_messages.assumed_type = Some(type_name_of::<M>().into_owned());
        self
    }

    /// Completes and counts messages of the type named `message_type`, instead of skipping them.
    /// This is for the other types on a shared topic.
    pub fn ignore(mut self, message_type: impl Into<String>) -> Self {
        self.definition.unknown_messages.ignored_types.push(message_type.into());
        self
    }

    /// Ignores every message that carries a type with no handler. Such messages are permanently
    /// discarded.
    pub fn ignore_unknown(mut self) -> Self {
        self.definition.unknown_messages.ignore_all = true;
        self
    }

    pub(crate) fn with_state(self, state: &Arc<S>) -> EndpointDefinition {
        let erase_types = |handler| ErasedHandler::new(handler, Arc::clone(state), &self.layers);
        EndpointDefinition {
            handlers: self.handlers.into_iter().map(erase_types).collect(),
            ..self.definition
        }
    }
}

impl<S> fmt::Debug for Endpoint<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("name", &self.definition.name)
            .field("handlers", &self.handlers)
            .finish()
    }
}

/// An endpoint that another service consumes, and that must exist for this service.
///
/// Start-up provisions or verifies it, so that a producer can be deployed before its consumers, and
/// its messages wait for them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Peer {
    pub(crate) name: String,
    pub(crate) topics: Vec<Result<Name, InvalidName>>,
    pub(crate) ordered: bool,
}

impl Peer {
    /// Declares the endpoint `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), topics: Vec::new(), ordered: false }
    }

    /// Declares that the endpoint is [ordered](Endpoint::ordered), so that it is created as such.
    pub fn ordered(mut self) -> Self {
        self.ordered = true;
        self
    }

    /// Subscribes the endpoint to the topic of `M`.
    pub fn subscribes<M: Message>(mut self) -> Self {
        self.topics.extend(topics_of::<M>());
        self
    }
}
