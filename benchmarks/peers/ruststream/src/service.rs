//! The handlers, and the services that run them.

use std::{num::NonZeroUsize, sync::Arc};

use anyhow::Result;
use futures_util::future::{BoxFuture, try_join_all};
use harness::{Broker, Flow, Job, Order, Plan, REDELIVERY_DELAY};
use ruststream::{prelude::*, runtime::RustStreamError};
use tokio::time::sleep;

use crate::sender::Sender;

/// The prefix of every queue, topic and group name.
pub const PREFIX: &str = "bench-ruststream";

/// Calls [`Job::handle`] for the subscriber with this index.
pub struct Work(pub Arc<Job>, pub usize);

impl Handle<Order> for Work {
    async fn handle(
        &self,
        order: &Order,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        let Self(job, subscriber) = self;
        match job.handle(order, *subscriber).await {
            Ok(()) => Ok(()),
            // On Kafka, `retry_after` settles the record and keeps its copy in memory, where a crash
            // loses it. `retry` leaves the offset uncommitted, but has no delay of its own.
            Err(_) if job.plan.broker == Broker::Kafka => {
                sleep(REDELIVERY_DELAY).await;
                Err(HandlerOutcome::retry())
            }
            Err(_) => Err(HandlerOutcome::retry_after(REDELIVERY_DELAY)),
        }
    }
}

/// Forwards the order. A `reply` handler would have to clone it.
pub struct Forward<P>(pub Arc<Job>, pub Sender<P>);

impl<P: Publisher> Handle<Order> for Forward<P> {
    async fn handle(
        &self,
        order: &Order,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        self.0.start();
        self.1.send(order).await.map_err(|_| HandlerOutcome::retry())
    }
}

pub fn worker_count(plan: &Plan) -> NonZeroUsize {
    // A Kafka ack does not await, so a handler that also does not await is fastest with one worker.
    let is_single_worker =
        plan.broker == Broker::Kafka && plan.flow == Flow::Keyed && plan.work_ms == 0;
    NonZeroUsize::new(plan.concurrency).filter(|_| !is_single_worker).unwrap_or(NonZeroUsize::MIN)
}

/// Returns the future that starts a service with one handler. It is a macro because the bounds of
/// `include` name hidden traits.
macro_rules! start {
    ($plan:expr, $broker:expr, $source:expr, $handler:expr) => {{
        let (subscriber, workers) =
            (subscriber($source, $handler), $crate::service::worker_count($plan));
        let subscriber = match $plan.flow {
            harness::Flow::Keyed => subscriber.workers_by_key(workers),
            _ => subscriber.workers(workers),
        };
        let service = RustStream::new(AppInfo::new($crate::service::PREFIX, "0")).with_broker(
            $broker,
            |scope| {
                scope.include(subscriber.build());
            },
        );
        futures_util::FutureExt::boxed(service.start())
    }};
}

pub(crate) use start;

/// Runs `services` until `job` is done. They start concurrently, so that no subscription's startup
/// is measured.
pub async fn run(
    job: &Job,
    services: Vec<BoxFuture<'_, Result<RunningApp, RustStreamError>>>,
) -> Result<()> {
    let services = try_join_all(services).await?;
    job.mark_ready();
    job.wait_until_done().await;
    try_join_all(services.into_iter().map(RunningApp::shutdown)).await?;
    Ok(())
}
