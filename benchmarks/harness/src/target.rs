//! The trait that a library implements to be benchmarked.

use std::sync::Arc;

use anyhow::Result;

use crate::{Job, Order, Plan};

/// One library, set up for one [`Plan`]. Queues are durable, and on RabbitMQ they are quorum queues.
pub trait BenchTarget: Sized + Send + Sync + 'static {
    /// Connects, and creates the plan's queues or topics, empty. Messages sent afterwards are
    /// queued until [`serve`](Self::serve), except in memory, where sending starts after
    /// [`Job::mark_ready`].
    fn open(plan: &Plan) -> impl Future<Output = Result<Self>> + Send;

    /// Encodes one order as JSON, and waits until the broker has confirmed it.
    fn send(&self, order: Order) -> impl Future<Output = Result<()>> + Send;

    /// Starts consuming, calls [`Job::mark_ready`], and stops after [`Job::wait_until_done`]. Each message is decoded,
    /// given to [`Job::handle`], and settled only after that.
    fn serve(&self, job: Arc<Job>) -> impl Future<Output = Result<()>> + Send;

    /// Deletes what [`open`](Self::open) created.
    fn close(self) -> impl Future<Output = Result<()>> + Send;
}
