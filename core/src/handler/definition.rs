//! Handlers, as an application declares them.

use std::{fmt, future::Future, sync::Arc, time::Duration};

use super::{
    attempt::HandlerFuture,
    context::Context,
    error::HandlerError,
    middleware::{Layer, Middleware, build_layer},
    policy::Policy,
    transaction::BindStoreFn,
};
use crate::{
    message::{CodecError, Message, MessageTypeInfo, Request, encode_message},
    options::HandlerPolicy,
    policy::{CircuitBreaker, RateLimit, Redelivery, Retry},
};

/// Decodes the message, and returns the handler's future, not yet polled.
type CreateInvocationFn<S> =
    Box<dyn Fn(Context<S>) -> Result<HandlerFuture, CodecError> + Send + Sync>;

/// An async function or closure of the form
/// `async fn(message: M, ctx: Context<S>) -> Result<R, HandlerError>`, where `R` is `()` for all
/// but a responder.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    label = "this does not have a handler's signature",
    note = "a handler is `async fn(message: M, ctx: Context<State>) -> Result<(), HandlerError>`",
    note = "`M` is taken by value and derives `Message`, and `State` is the type passed to the builder's `state`",
    note = "to return a response instead of `()`, use `Handler::responder`",
    note = "whatever it holds across an `.await` must be `Send`"
)]
pub trait HandlerFn<M, S, R = ()>: Send + Sync + 'static {
    /// Handles one message.
    fn call(
        &self,
        message: M,
        ctx: Context<S>,
    ) -> impl Future<Output = Result<R, HandlerError>> + Send + 'static;
}

#[diagnostic::do_not_recommend]
impl<F, Fut, M, S, R> HandlerFn<M, S, R> for F
where
    M: Message,
    F: Fn(M, Context<S>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<R, HandlerError>> + Send + 'static,
{
    fn call(
        &self,
        message: M,
        ctx: Context<S>,
    ) -> impl Future<Output = Result<R, HandlerError>> + Send + 'static {
        self(message, ctx)
    }
}

/// With only one candidate implementation, the compiler reports some mismatches in its own words, and
/// omits the notes of [`HandlerFn`]. This second implementation applies to no type.
mod diagnostic_impl {
    use super::{Context, HandlerError, HandlerFn};

    pub enum NoMessage {}

    pub trait NoFunction: Send + Sync + 'static {}

    #[diagnostic::do_not_recommend]
    impl<F: NoFunction, S> HandlerFn<NoMessage, S> for F {
        fn call(
            &self,
            _: NoMessage,
            _: Context<S>,
        ) -> impl Future<Output = Result<(), HandlerError>> + Send + 'static {
            std::future::pending()
        }
    }
}

/// A function that handles one type of message, with its name and its failure policy.
///
/// With no policy, a failure parks the message immediately.
#[must_use]
pub struct Handler<S = ()> {
    pub(super) name: String,
    pub(super) former_names: Vec<String>,
    pub(super) message_type: MessageTypeInfo,
    pub(super) response_type: Option<MessageTypeInfo>,
    pub(super) create_invocation: CreateInvocationFn<S>,
    pub(super) layers: Vec<Layer<S>>,
    pub(super) policy: Policy,
    pub(super) bind_store: Option<BindStoreFn>,
}

impl<S: Send + Sync + 'static> Handler<S> {
    /// `name` is unique within the endpoint. Delayed and parked messages refer to it, so it must not
    /// change when the function is renamed.
    pub fn new<M: Message>(name: impl Into<String>, handle: impl HandlerFn<M, S>) -> Self {
        let handle = Arc::new(handle);
        let create_invocation = move |ctx: Context<S>| -> Result<HandlerFuture, CodecError> {
            let message = ctx.envelope().decode::<M::Codec, M>()?;
            let handle = Arc::clone(&handle);
            Ok(Box::pin(async move { handle.call(message, ctx).await }))
        };
        Self {
            name: name.into(),
            former_names: Vec::new(),
            message_type: MessageTypeInfo::of::<M>(),
            create_invocation: Box::new(create_invocation),
            layers: Vec::new(),
            policy: Policy::default(),
            response_type: None,
            bind_store: None,
        }
    }

    /// A handler whose result is the reply to a [request](crate::Bus::request). The reply is sent once
    /// the handler's other sends are confirmed. If the message was not sent as a request, the result is
    /// dropped.
    pub fn responder<M: Request>(
        name: impl Into<String>,
        respond: impl HandlerFn<M, S, M::Response>,
    ) -> Self {
        let respond = Arc::new(respond);
        let handle = move |request: M, ctx: Context<S>| {
            let (respond, attempt) = (Arc::clone(&respond), Arc::clone(&ctx.attempt));
            async move {
                respond
                    .call(request, ctx)
                    .await
                    .map(|response| attempt.set_reply(encode_message(&response)))
            }
        };
        Self {
            response_type: Some(MessageTypeInfo::of::<M::Response>()),
            ..Self::new(name, handle)
        }
    }

    /// Adds a former name of the handler, which stored messages and inbox records may refer to. Add
    /// several oldest first.
    pub fn formerly(mut self, name: impl Into<String>) -> Self {
        self.former_names.push(name.into());
        self
    }

    /// Applies each value that is set in `policy`.
    pub fn policy(mut self, policy: HandlerPolicy) -> Self {
        self.policy.apply_overrides(policy);
        self
    }

    /// Invokes the handler again, in this process, after a transient failure.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.policy.retry = retry;
        self
    }

    /// Has the broker deliver the message again later, when the retries are exhausted.
    pub fn redelivery(mut self, redelivery: Redelivery) -> Self {
        self.policy.redelivery = redelivery;
        self
    }

    /// Cancels an attempt after `timeout`, as a transient failure. The default is 5 minutes, or less if
    /// all the attempts would otherwise hold a delivery longer than the broker allows.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.policy.timeout = timeout;
        self.policy.has_explicit_timeout = true;
        self
    }

    /// Runs at most `limit` attempts concurrently in this process.
    pub fn concurrency_limit(mut self, limit: usize) -> Self {
        self.policy.concurrency_limit = Some(limit);
        self
    }

    /// Starts attempts no faster than `limit` in this process.
    pub fn rate_limit(mut self, limit: RateLimit) -> Self {
        self.policy.rate_limit = Some(limit);
        self
    }

    /// Pauses the whole endpoint when this handler keeps failing.
    pub fn circuit_breaker(mut self, breaker: CircuitBreaker) -> Self {
        self.policy.circuit_breaker = Some(breaker);
        self
    }

    /// Wraps each attempt in `middleware`, inside the endpoint's and inside any added before.
    pub fn middleware(mut self, middleware: impl Middleware<S>) -> Self {
        self.layers.push(build_layer(middleware));
        self
    }
}

impl<S> fmt::Debug for Handler<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handler").field("name", &self.name).finish_non_exhaustive()
    }
}
