//! The memory broker. Its queues have no bound, so a send never waits for a handler.

use std::sync::Arc;

use anyhow::{Result, ensure};
use harness::{BenchTarget, Flow, Job, Order, Plan};
use ruststream::{
    memory::{MemoryBroker, MemoryPublisher},
    prelude::*,
};

use crate::{
    sender::Sender,
    service::{PREFIX, Work, run, start},
};

pub struct Memory {
    broker: MemoryBroker,
    sender: Sender<MemoryPublisher>,
}

impl BenchTarget for Memory {
    async fn open(plan: &Plan) -> Result<Self> {
        ensure!(
            matches!(plan.flow, Flow::Plain | Flow::FanOut),
            "{:?} is not set up in memory",
            plan.flow
        );
        let broker = MemoryBroker::new();
        let sender =
            Sender { publisher: broker.publisher(), destination: PREFIX.into(), key_header: None };
        Ok(Self { broker, sender })
    }

    async fn send(&self, order: Order) -> Result<()> {
        // A publish never yields, which would starve the handlers that share its thread.
        tokio::task::coop::consume_budget().await;
        self.sender.send(&order).await
    }

    async fn serve(&self, job: Arc<Job>) -> Result<()> {
        let service =
            |number| start!(&job.plan, self.broker.clone(), PREFIX, Work(job.clone(), number));
        run(&job, (0..job.plan.subscribers()).map(service).collect()).await
    }

    async fn close(self) -> Result<()> {
        Ok(())
    }
}
