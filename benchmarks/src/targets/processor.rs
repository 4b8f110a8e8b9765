//! The processing of each message by one consumer of a raw client.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{Stream, StreamExt};
use harness::{Flow, Job, Order};

pub(super) trait RawSender {
    /// Sends to a queue or a topic, and waits for the confirmation.
    async fn send_to(&self, name: &str, body: &[u8]) -> Result<()>;
}

pub(super) struct Processor {
    job: Arc<Job>,
    subscriber: usize,
    /// The queue or topic to which each message is forwarded, if any.
    forward_to: Option<String>,
    /// Whether forwarding is the only work, with no decoding.
    move_only: bool,
}

impl Processor {
    /// Returns a processor for each of `names` that has a consumer.
    pub(super) fn for_consumers(job: &Arc<Job>, names: &[String], move_only: bool) -> Vec<Self> {
        let forwards = job.plan.flow == Flow::Forward;
        let processor = |number| Self {
            job: Arc::clone(job),
            subscriber: if forwards { 0 } else { number },
            forward_to: (forwards && number == 0).then(|| names[1].clone()),
            move_only,
        };
        (0..if move_only { 1 } else { names.len() }).map(processor).collect()
    }

    pub(super) async fn handle(&self, body: &[u8], client: &impl RawSender) -> Result<()> {
        self.job.start();
        match &self.forward_to {
            Some(destination) if self.move_only => {
                client.send_to(destination, body).await?;
                self.job.record(parse_order_number(body).context("the body has no order number")?);
            }
            Some(destination) => {
                let order: Order = serde_json::from_slice(body)?;
                client.send_to(destination, &serde_json::to_vec(&order)?).await?;
            }
            None => self.job.handle(&serde_json::from_slice(body)?, self.subscriber).await?,
        }
        Ok(())
    }

    /// Runs `futures`, and yields their results in order, so that one settlement covers all earlier
    /// messages. Futures that never wait are fastest when run sequentially.
    pub(super) fn run<F: Future>(
        &self,
        futures: impl Stream<Item = F>,
    ) -> impl Stream<Item = F::Output> {
        if self.forward_to.is_some() || self.job.plan.work_ms > 0 {
            futures.buffered(self.job.plan.concurrency).left_stream()
        } else {
            futures.then(|future| future).right_stream()
        }
    }
}

fn parse_order_number(body: &[u8]) -> Option<usize> {
    let digits = body.strip_prefix(br#"{"number":"#)?.split(|byte| *byte == b',').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}
