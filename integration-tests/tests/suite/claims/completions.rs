//! A completion that did not reach the broker deletes no blob. The Kafka case is in the Kafka
//! tests.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use surebus::{
    BusBuilder, MemoryBlobs,
    prelude::*,
    transport::{EndpointSpec, Name, Topology, Transport},
};
use surebus_integration_tests::wait_until;
use surebus_transport_asb::ServiceBus;
use surebus_transport_rabbitmq::RabbitMq;
use tokio::{sync::watch, time::sleep};

use crate::servers::{self, Proxy};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "job")]
struct Job;

/// An endpoint whose handler's n-th call returns only once `allowed_count` is at least n.
struct CompletionFixture {
    name: String,
    blobs: MemoryBlobs,
    started_count: watch::Sender<u32>,
    allowed_count: watch::Sender<u32>,
}

impl CompletionFixture {
    fn new() -> Self {
        let (blobs, started_count, allowed_count) = Default::default();
        Self { name: format!("e{:016x}", fastrand::u64(..)), blobs, started_count, allowed_count }
    }

    fn builder(&self) -> BusBuilder {
        let (started_count, allowed_count) =
            (self.started_count.clone(), self.allowed_count.clone());
        let handler = Handler::new("work", move |_: Job, _: Context| {
            started_count.send_modify(|count| *count += 1);
            let (call_number, mut allowed_count) =
                (*started_count.borrow(), allowed_count.subscribe());
            async move { Ok(allowed_count.wait_for(|count| *count >= call_number).await.map(drop)?) }
        });
        let claim_check = ClaimCheck::new(self.blobs.clone()).threshold(0).delete_after_consume();
        Bus::builder().claim_check(claim_check).endpoint(Endpoint::new(&self.name).handler(handler))
    }

    fn has_body(&self) -> bool {
        self.blobs.keys().iter().any(|key| key.ends_with(".bin"))
    }

    /// Calls `lose_completion` before the first completion, and then `trigger_redelivery`. The blob
    /// must exist until the second completion.
    async fn assert_blob_survives_lost_completion(
        &self,
        bus: &Bus,
        lose_completion: impl Fn(),
        trigger_redelivery: impl Fn(),
    ) {
        bus.send(&self.name, &Job).await.unwrap();
        wait_until("the first run", || *self.started_count.borrow() == 1).await;
        lose_completion();
        self.allowed_count.send_replace(1);
        sleep(Duration::from_millis(500)).await;
        trigger_redelivery();
        wait_until("the second run", || *self.started_count.borrow() == 2).await;
        assert!(self.has_body());
        self.allowed_count.send_replace(2);
        wait_until("the deletion", || !self.has_body()).await;
        bus.shutdown().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_blob_is_kept_if_rabbitmq_never_received_the_acknowledgement() {
    let (fixture, url) = (CompletionFixture::new(), servers::rabbitmq::get_shared_url().await);
    let proxy = Proxy::start(&url);
    let bus = fixture.builder().start(RabbitMq::from_url(&proxy.url()).unwrap()).await.unwrap();
    let trigger_redelivery = || {
        proxy.close_connections();
        proxy.set_black_hole(false);
    };
    fixture
        .assert_blob_survives_lost_completion(
            &bus,
            || proxy.set_black_hole(true),
            trigger_redelivery,
        )
        .await;

    let spec = EndpointSpec::new(Name::new(&fixture.name).unwrap(), Default::default(), true);
    let broker = RabbitMq::from_url(&url).unwrap();
    broker.connect().await.unwrap();
    broker.admin().remove_topology(&Topology::from_endpoints(vec![spec])).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blob_is_kept_if_the_service_bus_lock_was_lost_before_completion() {
    let (fixture, server) = (CompletionFixture::new(), servers::asb::DedicatedServer::start());
    let bus = fixture.builder().start(ServiceBus::from_url(&server.url()).unwrap()).await.unwrap();
    fixture.assert_blob_survives_lost_completion(&bus, || server.discard_locks(), || ()).await;
}
