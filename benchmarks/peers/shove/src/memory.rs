//! shove's in-memory broker.

use anyhow::Result;
use harness::{Plan, SUBSCRIBERS};
use shove::{Backend, Broker, ConsumerOptions, InMemory, Topic, inmemory::InMemoryConfig};

use crate::{
    handler::Handler,
    target::{Consumers, SHUTDOWN_TIMEOUT, Server, Tuning, ensure_clean_stop},
    topics::{Broadcast, First, Keyed, Second},
};

/// A short queue stays in the processor's cache.
const CAPACITY: usize = 500;

impl Server for InMemory {
    type FanOut = Broadcast;

    async fn open(_: &Plan) -> Result<Self::Client> {
        let client = Self::connect(InMemoryConfig { default_capacity: CAPACITY }).await?;
        let topology = Broker::<Self>::from_client(client.clone()).topology();
        topology.declare_all::<(First, Second, Keyed, Broadcast)>().await?;
        Ok(client)
    }

    fn tuning(_: &Plan, _: bool) -> Tuning {
        Tuning { consumers: 1, prefetch: 32 }
    }

    /// A broadcast is its only fan-out here, and gives each subscriber one handler at a time.
    async fn start_fan_out(consumers: &mut Consumers<Self>) -> Result<()> {
        for number in 0..SUBSCRIBERS {
            let mut subscriber = consumers.broker().broadcast_subscriber();
            let handler = Handler::<Self>::new(&consumers.job, number, None);
            let options = ConsumerOptions::new().without_handler_timeout();
            subscriber.subscribe::<Broadcast, _>(handler, options)?;
            let done = consumers.done_signal();
            consumers.running.spawn(async {
                ensure_clean_stop(subscriber.run_until_timeout(done, SHUTDOWN_TIMEOUT).await)
            });
        }
        let topic = Broadcast::topology().queue();
        while consumers.client.broadcast_subscriber_count(topic) < SUBSCRIBERS {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn delete_all() -> Result<()> {
        Ok(())
    }
}
