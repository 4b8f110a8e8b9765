//! A handler with its message and state types erased, as an endpoint runs it.

use std::sync::Arc;

use super::{
    attempt::{Attempt, HandlerFuture},
    context::Context,
    definition::Handler,
    middleware::Layer,
    policy::Policy,
    transaction::BindStoreFn,
};
use crate::message::{CodecError, MessageTypeInfo};

/// Decodes the attempt's message, and returns the invocation of the middleware and the handler.
type ErasedInvocationFn = dyn Fn(Arc<Attempt>) -> Result<HandlerFuture, CodecError> + Send + Sync;

pub(crate) struct ErasedHandler {
    pub(crate) name: String,
    former_names: Vec<String>,
    pub(crate) message_type: MessageTypeInfo,
    /// Set for a responder.
    pub(crate) response_type: Option<MessageTypeInfo>,
    pub(crate) policy: Policy,
    /// Set for a transactional handler.
    pub(crate) bind_store: Option<BindStoreFn>,
    pub(crate) create_invocation: Box<ErasedInvocationFn>,
}

impl ErasedHandler {
    pub(crate) fn new<S: Send + Sync + 'static>(
        handler: Handler<S>,
        state: Arc<S>,
        endpoint_layers: &[Layer<S>],
    ) -> Self {
        let Handler {
            name,
            former_names,
            message_type,
            response_type,
            create_invocation,
            layers,
            policy,
            bind_store,
        } = handler;
        let layers = [endpoint_layers, &layers].concat();
        let create_invocation = Box::new(move |attempt: Arc<Attempt>| {
            let ctx = Context::new(Arc::clone(&state), attempt);
            if layers.is_empty() {
                return create_invocation(ctx);
            }
            let innermost =
                Arc::clone(&ctx.attempt).discard_sends_on_failure(create_invocation(ctx.clone())?);
            Ok(layers.iter().rfold(innermost, |inner, layer| layer(ctx.clone(), inner)))
        });
        Self {
            name,
            former_names,
            message_type,
            response_type,
            policy,
            bind_store,
            create_invocation,
        }
    }

    pub(crate) fn is_responder(&self) -> bool {
        self.response_type.is_some()
    }

    /// Every name that stored messages and inbox records may refer to, oldest first.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.former_names.iter().chain([&self.name]).map(String::as_str)
    }

    pub(crate) fn matches_name(&self, name: &str) -> bool {
        self.names().any(|known_name| known_name == name)
    }
}
