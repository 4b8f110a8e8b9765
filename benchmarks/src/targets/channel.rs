//! A bare tokio channel that carries the same JSON.

use std::sync::Arc;

use anyhow::Result;
use harness::{BenchTarget, Job, Order, Plan};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc::{Receiver, Sender, channel},
    task::JoinSet,
};

use super::consumers::run_until_done;

/// A channel is fastest when its contents fit in the CPU cache.
const CAPACITY: usize = 1024;

pub struct Channel {
    senders: Vec<Sender<Vec<u8>>>,
    receivers: Mutex<Vec<Receiver<Vec<u8>>>>,
}

impl BenchTarget for Channel {
    async fn open(plan: &Plan) -> Result<Self> {
        let (senders, receivers) = (0..plan.subscribers()).map(|_| channel(CAPACITY)).unzip();
        Ok(Self { senders, receivers: Mutex::new(receivers) })
    }

    async fn send(&self, order: Order) -> Result<()> {
        let body = serde_json::to_vec(&order)?;
        for sender in &self.senders[1..] {
            sender.send(body.clone()).await?;
        }
        Ok(self.senders[0].send(body).await?)
    }

    async fn serve(&self, job: Arc<Job>) -> Result<()> {
        let mut consumers = JoinSet::new();
        for (subscriber, mut receiver) in self.receivers.lock().drain(..).enumerate() {
            let job = Arc::clone(&job);
            consumers.spawn(async move {
                while let Some(body) = receiver.recv().await {
                    job.handle(&serde_json::from_slice(&body)?, subscriber).await?;
                }
                Ok(())
            });
        }
        run_until_done(&job, consumers).await
    }

    async fn close(self) -> Result<()> {
        Ok(())
    }
}
