//! The shove handlers that call [`Job::handle`].

use std::sync::Arc;

use harness::{Job, Order};
use shove::{
    Backend, BatchMessageHandler, MessageHandler, MessageMetadata, Outcome, Publisher, Topic,
};
use tokio::sync::Semaphore;

use crate::topics::{First, Second};

/// One subscriber, which its consumers share.
pub struct Handler<B: Backend> {
    job: Arc<Job>,
    subscriber: usize,
    /// Set if orders are forwarded instead of handled.
    forward_publisher: Option<Publisher<B>>,
    /// shove starts a handler for every prefetched message. Limiting concurrency here allows a
    /// prefetch above the plan's concurrency.
    semaphore: Semaphore,
}

impl<B: Backend> Handler<B> {
    pub fn new(
        job: &Arc<Job>,
        subscriber: usize,
        forward_publisher: Option<Publisher<B>>,
    ) -> Arc<Self> {
        let semaphore = Semaphore::new(job.plan.concurrency);
        Arc::new(Self { job: Arc::clone(job), subscriber, forward_publisher, semaphore })
    }
}

impl<B: Backend, T: Topic<Message = Order>> MessageHandler<T> for Handler<B> {
    type Context = ();

    async fn handle(&self, order: Order, _: MessageMetadata, (): &()) -> Outcome {
        let _permit = self.semaphore.acquire().await;
        let handled = match &self.forward_publisher {
            Some(publisher) => {
                self.job.start();
                publisher.publish::<Second>(&order).await.is_ok()
            }
            None => self.job.handle(&order, self.subscriber).await.is_ok(),
        };
        if handled { Outcome::Ack } else { Outcome::Retry }
    }
}

impl<B: Backend> BatchMessageHandler<First> for Handler<B> {
    type Context = ();

    async fn handle_batch(&self, orders: Vec<(Order, MessageMetadata)>, (): &()) -> Outcome {
        for (order, _) in orders {
            if self.job.handle(&order, self.subscriber).await.is_err() {
                return Outcome::Retry;
            }
        }
        Outcome::Ack
    }
}
