//! surebus on its defaults, on any transport.

use std::{marker::PhantomData, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use harness::{BenchTarget, Broker, Flow, Job, Plan, REDELIVERY_DELAY};
use serde::{Deserialize, Serialize};
use surebus::{
    Blobs, Memory,
    prelude::*,
    transport::{EndpointSpec, Name, Topology},
};

use super::names::build_names;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "bench.order", response = Order)]
#[serde(transparent)]
pub struct Order(pub harness::Order);

/// The configuration that a case adds to the defaults.
pub trait Extension: Send + Sync + 'static {
    fn configure_bus<S: Send + Sync + 'static>(builder: BusBuilder<S>) -> Result<BusBuilder<S>> {
        Ok(builder)
    }

    fn configure_endpoint(
        endpoint: Endpoint<Arc<Job>>,
        handler: Handler<Arc<Job>>,
    ) -> Endpoint<Arc<Job>> {
        endpoint.handler(handler)
    }

    fn close() -> Result<()> {
        Ok(())
    }
}

impl Extension for () {}

/// A concurrency limit, a rate limit, a circuit breaker and a kill switch, set so that none
/// triggers.
pub struct AllLimits;

impl Extension for AllLimits {
    fn configure_endpoint(
        endpoint: Endpoint<Arc<Job>>,
        handler: Handler<Arc<Job>>,
    ) -> Endpoint<Arc<Job>> {
        let second = Duration::from_secs(1);
        let handler = handler
            .concurrency_limit(32)
            .rate_limit(RateLimit::new(100_000, second / 100))
            .circuit_breaker(CircuitBreaker::new(5, second));
        endpoint.handler(handler).kill_switch(KillSwitch::ratio(0.5, 60 * second, 20, second))
    }
}

/// A claim check on the local disk.
pub struct LocalClaimCheck;

impl LocalClaimCheck {
    fn directory() -> PathBuf {
        std::env::temp_dir().join(format!("surebus-bench-{}", std::process::id()))
    }
}

impl Extension for LocalClaimCheck {
    fn configure_bus<S: Send + Sync + 'static>(builder: BusBuilder<S>) -> Result<BusBuilder<S>> {
        std::fs::create_dir_all(Self::directory())?;
        Ok(builder.claim_check(ClaimCheck::new(Blobs::local(Self::directory())?)))
    }

    fn close() -> Result<()> {
        Ok(std::fs::remove_dir_all(Self::directory())?)
    }
}

pub struct Surebus<X = ()> {
    plan: Plan,
    memory: Memory,
    producer: Bus,
    endpoints: Vec<String>,
    extension: PhantomData<X>,
}

impl<X: Extension> BenchTarget for Surebus<X> {
    async fn open(plan: &Plan) -> Result<Self> {
        let (memory, endpoints) = (Memory::new(), build_names(plan));
        let peers = endpoints.iter().map(Peer::new).map(|peer| match plan.flow {
            Flow::Keyed => peer.ordered(),
            Flow::FanOut => peer.subscribes::<Order>(),
            Flow::Plain | Flow::Forward => peer,
        });
        let builder = X::configure_bus(peers.fold(Bus::builder(), BusBuilder::peer))?;
        let producer = start_bus(builder, plan.broker, &memory).await?;
        Ok(Self { plan: *plan, memory, producer, endpoints, extension: PhantomData })
    }

    async fn send(&self, order: harness::Order) -> Result<()> {
        let (bus, destination, order) = (&self.producer, &self.endpoints[0], Order(order));
        match self.plan.flow {
            Flow::Plain | Flow::Forward => bus.send(destination, &order).await?,
            Flow::Keyed => {
                bus.send_with(destination, &order, SendOptions::new().key(order.0.key())).await?
            }
            Flow::FanOut => bus.publish(&order).await?,
        };
        Ok(())
    }

    async fn serve(&self, job: Arc<Job>) -> Result<()> {
        let mut builder = X::configure_bus(Bus::builder().state(Arc::clone(&job)))?;
        for (index, name) in self.endpoints.iter().enumerate() {
            let mut endpoint = Endpoint::new(name).concurrency(self.plan.concurrency);
            if self.plan.flow == Flow::Keyed {
                endpoint = endpoint.ordered(Ordered::ParkAndContinue);
            }
            let mut handler = match (self.plan.flow, index) {
                (Flow::Forward, 0) => build_forward_handler(self.endpoints[1].as_str().into()),
                (Flow::Forward, _) => build_handler(0),
                _ => build_handler(index),
            };
            if self.plan.failing {
                handler = handler.redelivery(Redelivery::fixed(3, REDELIVERY_DELAY));
            }
            builder = builder.endpoint(X::configure_endpoint(endpoint, handler));
        }
        let bus = start_bus(builder, self.plan.broker, &self.memory).await?;
        job.mark_ready();
        job.wait_until_done().await;
        bus.shutdown().await?;
        wait_for_queue_depth(&self.producer, &self.endpoints[0], 0).await
    }

    async fn close(self) -> Result<()> {
        self.producer.shutdown().await?;
        remove_endpoints(&self.plan.broker.url()?, &self.endpoints).await?;
        X::close()
    }
}

async fn start_bus<S>(builder: BusBuilder<S>, broker: Broker, memory: &Memory) -> Result<Bus>
where
    S: Send + Sync + 'static,
{
    Ok(match broker {
        Broker::Memory => builder.start(memory.clone()).await?,
        _ => builder.connect(&broker.url()?).await?,
    })
}

pub fn build_handler(subscriber: usize) -> Handler<Arc<Job>> {
    Handler::new("record", move |order: Order, ctx: Context<Arc<Job>>| async move {
        Ok(ctx.state().handle(&order.0, subscriber).await?)
    })
}

fn build_forward_handler(destination: Arc<str>) -> Handler<Arc<Job>> {
    Handler::new("forward", move |order: Order, ctx: Context<Arc<Job>>| {
        ctx.state().start();
        std::future::ready(ctx.send(&destination, &order).map(drop))
    })
}

/// Waits up to 5 seconds for `expected_count` waiting messages, because a broker's count can lag.
pub async fn wait_for_queue_depth(bus: &Bus, endpoint: &str, expected_count: usize) -> Result<()> {
    let mut waiting = 0;
    for _ in 0..100 {
        waiting = bus.waiting(endpoint).await?;
        if waiting == expected_count as u64 {
            break;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    ensure!(
        waiting == expected_count as u64,
        "{waiting} messages are waiting; expected {expected_count}"
    );
    Ok(())
}

/// Deletes the endpoints, and the orders' topic.
pub async fn remove_endpoints(url: &str, endpoints: &[String]) -> Result<()> {
    let (transport, topic) = (surebus::transport_for(url)?, Name::new(Order::TOPIC)?);
    let spec = |name| Ok(EndpointSpec::new(Name::new(name)?, [topic.clone()].into(), true));
    let specs = endpoints.iter().map(String::as_str).map(spec).collect::<Result<_>>()?;
    transport.connect().await?;
    transport.admin().remove_topology(&Topology::from_endpoints(specs)).await?;
    transport.close().await;
    Ok(())
}
