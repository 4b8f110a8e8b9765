//! Handlers that record how they were called.

use std::{future::ready, sync::Arc, time::Instant};

use parking_lot::Mutex;
use surebus::{Context, Handler, HandlerError, Headers, Message};

use super::{Job, Latch, wait_for_value};

/// One invocation. It does not keep the `Context`, which would keep the bus connected.
#[derive(Clone, Debug)]
pub(crate) struct Call<M> {
    pub(crate) message: M,
    pub(crate) id: String,
    pub(crate) endpoint: String,
    pub(crate) handler: String,
    pub(crate) attempt: u32,
    pub(crate) redeliveries: u32,
    pub(crate) key: Option<String>,
    pub(crate) correlation_id: Option<String>,
    pub(crate) causation_id: Option<String>,
    pub(crate) headers: Headers,
    pub(crate) started_at: Instant,
}

impl<M> Call<M> {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.as_str()
    }
}

/// Creates handlers, and records their invocations in start order.
#[derive(Clone)]
pub(crate) struct Calls<M = Job>(Arc<Mutex<Vec<Call<M>>>>);

type Outcome = Result<(), HandlerError>;

impl<M: Message + Clone> Calls<M> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn async_handler<F: Future<Output = Outcome> + Send + 'static>(
        &self,
        name: &str,
        handle: impl Fn(M, Context) -> F + Send + Sync + 'static,
    ) -> Handler {
        let calls = self.clone();
        Handler::new(name, move |message: M, ctx: Context| {
            calls.0.lock().push(Call {
                message: message.clone(),
                id: ctx.message_id().into(),
                endpoint: ctx.endpoint().into(),
                handler: ctx.handler().into(),
                attempt: ctx.attempt(),
                redeliveries: ctx.redeliveries(),
                key: ctx.key().map(Into::into),
                correlation_id: ctx.correlation_id().map(Into::into),
                causation_id: ctx.causation_id().map(Into::into),
                headers: ctx.headers().clone(),
                started_at: Instant::now(),
            });
            handle(message, ctx)
        })
    }

    pub(crate) fn sync_handler(
        &self,
        name: &str,
        handle: impl Fn(M, Context) -> Outcome + Send + Sync + 'static,
    ) -> Handler {
        self.async_handler(name, move |message, ctx| ready(handle(message, ctx)))
    }

    pub(crate) fn succeeding_handler(&self, name: &str) -> Handler {
        self.sync_handler(name, |_, _| Ok(()))
    }

    /// Fails transiently, with the text `boom`.
    pub(crate) fn failing_handler(&self, name: &str) -> Handler {
        self.handler_failing_until(name, &Latch::default())
    }

    pub(crate) fn handler_failing_until(&self, name: &str, fixed: &Latch) -> Handler {
        let fixed = fixed.clone();
        self.sync_handler(
            name,
            move |_, _| if fixed.is_open() { Ok(()) } else { Err("boom".into()) },
        )
    }

    /// Succeeds once `latch` is open.
    pub(crate) fn blocking_handler(&self, name: &str, latch: &Latch) -> Handler {
        let latch = latch.clone();
        self.async_handler(name, move |_, _| {
            let latch = latch.clone();
            async move {
                latch.opened().await;
                Ok(())
            }
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub(crate) fn all(&self) -> Vec<Call<M>> {
        self.0.lock().clone()
    }

    /// Waits for at least `count` calls, and returns all calls so far.
    pub(crate) async fn wait_for_count(&self, count: usize) -> Vec<Call<M>> {
        wait_for_value("the number of calls", count, async || self.len().min(count)).await;
        self.all()
    }

    /// Applies `selector` to every call, in start order.
    pub(crate) fn map_calls<T>(&self, selector: impl Fn(Call<M>) -> T) -> Vec<T> {
        self.all().into_iter().map(selector).collect()
    }

    /// Applies `selector` to every call and sorts the results, for when the broker guarantees no order.
    pub(crate) fn map_sorted<T: Ord>(&self, selector: impl Fn(Call<M>) -> T) -> Vec<T> {
        let mut values = self.map_calls(selector);
        values.sort();
        values
    }
}
