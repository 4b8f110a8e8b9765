//! An endpoint that exists for one sample, for the cases that do not use a [`Plan`](harness::Plan).

use std::sync::Arc;

use anyhow::Result;
use harness::{Broker, Load, Sample, Stopwatch};
use surebus::prelude::*;

use crate::targets::surebus::{Order, remove_endpoints, wait_for_queue_depth};

pub struct BenchEndpoint {
    pub url: String,
    pub endpoint: String,
    pub producer: Bus,
}

impl BenchEndpoint {
    /// Runs `sample`, and cleans up after it.
    pub async fn run<F: Future<Output = Result<Sample>>>(
        broker: Broker,
        sample: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<Sample> {
        let bench = Self::open(broker.url()?).await?;
        let sample = sample(Arc::clone(&bench)).await;
        bench.producer.shutdown().await?;
        remove_endpoints(&bench.url, std::slice::from_ref(&bench.endpoint)).await?;
        sample
    }

    pub async fn open(url: String) -> Result<Arc<Self>> {
        let endpoint = format!("bench-{}", std::process::id());
        let producer = Bus::builder().peer(Peer::new(&endpoint)).connect(&url).await?;
        Ok(Arc::new(Self { url, endpoint, producer }))
    }

    pub async fn send_load(&self, load: Load, in_flight: usize) -> Result<()> {
        send(&self.producer, &self.endpoint, load, in_flight).await
    }

    pub async fn wait_for_queue_depth(&self, messages: usize) -> Result<()> {
        wait_for_queue_depth(&self.producer, &self.endpoint, messages).await
    }

    /// Measures `sending`, and verifies that all of `load` is then waiting in the queue.
    pub async fn measure_send(
        &self,
        load: Load,
        sending: impl Future<Output = Result<()>>,
    ) -> Result<Sample> {
        let stopwatch = Stopwatch::start()?;
        sending.await?;
        let sample = stopwatch.rate(load.messages)?;
        self.wait_for_queue_depth(load.messages).await.map(|()| sample)
    }
}

pub async fn send(bus: &Bus, endpoint: &str, load: Load, in_flight: usize) -> Result<()> {
    let send = |order| async move { Ok(bus.send(endpoint, &Order(order)).await.map(drop)?) };
    load.send(in_flight, send).await
}
