//! Runs handlers in this process, without the broker.

use std::sync::Arc;

use futures_util::future::join_all;

use super::handle::Bus;
use crate::{
    execute::{HandlerResult, Input, Source, execute_siblings},
    message::{
        Failure, Message, MessageId, Reason, encode_message, summarize_failures, type_name_of,
    },
    send::SendError,
};

/// Why a [`dispatch`](Bus::dispatch) did not succeed in every handler.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DispatchError {
    /// No handler ran, because this bus has none for the type.
    #[error("no endpoint of this bus handles {0:?}; add a handler, or send it to another service")]
    NoHandler(String),
    /// No handler ran, because the message does not encode.
    #[error(transparent)]
    Refused(#[from] SendError),
    /// These handlers failed. The others succeeded.
    #[error("{}", summarize_failures(.0))]
    Failed(Vec<Failure>),
}

impl Bus {
    /// Immediately runs every handler of this bus for the type of `message`, in this process, and
    /// returns every failure.
    ///
    /// Middleware, limits, timeouts and retries apply, and what the handlers send goes to the
    /// broker. Nothing is redelivered or parked: the caller must handle a failure.
    pub async fn dispatch<M: Message>(&self, message: &M) -> Result<(), DispatchError> {
        let type_name = type_name_of::<M>();
        let mut envelope =
            encode_message(message).map_err(|error| SendError::refused(&type_name, error))?;
        envelope.id = Some(MessageId::fresh());
        let envelope = &Arc::new(envelope);
        let input = Input { envelope, redelivery_count: 0, delivery: None, payload: None };
        let source = Source::for_dispatch();

        let mut executions = Vec::new();
        for consumer in self.consumers() {
            if let Some(indices) = consumer.config.handlers_by_type.get(&*type_name) {
                executions.push(async move {
                    let mut failures = Vec::new();
                    execute_siblings(
                        consumer.executor(),
                        indices,
                        source,
                        input,
                        |handler, result| {
                            failures.extend(convert_to_failure(&handler.name, result));
                        },
                    )
                    .await;
                    failures
                });
            }
        }
        if executions.is_empty() {
            return Err(DispatchError::NoHandler(type_name.into_owned()));
        }
        let failures = join_all(executions).await.concat();
        if failures.is_empty() { Ok(()) } else { Err(DispatchError::Failed(failures)) }
    }
}

fn convert_to_failure(handler: &str, result: HandlerResult) -> Option<Failure> {
    match result {
        HandlerResult::Done | HandlerResult::Duplicate | HandlerResult::Busy(_) => None,
        HandlerResult::Failed(failure) => Some(failure),
        HandlerResult::Interrupted { attempts, cause } => Some(Failure {
            handler: handler.to_owned(),
            reason: Reason::Exhausted,
            attempts,
            errors: vec![cause],
        }),
    }
}
