//! Helpers that the Service Bus tests share.

pub use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{
    BusBuilder, Error, MessageId,
    transport::{
        EndpointSpec, Envelope, Name, Outgoing, Provisioning, QueueKind, Route, SendOutcome,
        Topology, Transport, TransportError,
    },
};
pub use surebus::{Reason, SendErrorKind, prelude::*};
pub use surebus_integration_tests::{assert_contains_all, wait_for_value, wait_until};
pub use surebus_transport_asb::ServiceBus;
use tokio::sync::watch;

pub use crate::servers::asb::{DedicatedServer, Rights};

pub const WORK: &str = "work";
pub const TOPIC: &str = "job";
pub const SUBSCRIPTION: &str = "job/subscriptions/work";
pub const MIN_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "job")]
pub struct Job(pub u32);

pub fn build_jobs(count: u32) -> Vec<Job> {
    (0..count).map(Job).collect()
}

pub async fn start_bus(url: &str, builder: BusBuilder) -> Result<Bus, Error> {
    builder.start(ServiceBus::from_url(url)?).await
}

pub async fn start_consumer(url: &str, endpoint: Endpoint) -> Bus {
    start_bus(url, Bus::builder().endpoint(endpoint)).await.unwrap()
}

/// Starts a bus that creates the endpoint [`WORK`], and does not consume it.
pub async fn start_producer(url: &str) -> Bus {
    start_bus(url, Bus::builder().peer(Peer::new(WORK))).await.unwrap()
}

pub async fn connect_transport(url: &str) -> ServiceBus {
    let transport = ServiceBus::from_url(url).unwrap();
    transport.connect().await.unwrap();
    transport
}

/// The endpoint [`WORK`], which subscribes to [`TOPIC`].
pub fn build_spec() -> EndpointSpec {
    EndpointSpec::new(Name::new(WORK).unwrap(), [Name::new(TOPIC).unwrap()].into(), true)
}

/// A connected transport that has created the entities of [`build_spec`].
pub async fn provision_endpoint(server: &DedicatedServer) -> ServiceBus {
    let transport = connect_transport(&server.url()).await;
    transport
        .admin()
        .provision(&Topology::from_endpoints(vec![build_spec()]), Provisioning::Create)
        .await
        .unwrap();
    transport
}

pub async fn send_to_queue(transport: &ServiceBus) -> Result<SendOutcome, TransportError> {
    send_job(transport, Route::Endpoint(Name::new(WORK).unwrap(), QueueKind::Input)).await
}

pub async fn publish_to_topic(transport: &ServiceBus) -> Result<SendOutcome, TransportError> {
    send_job(transport, Route::Topic(Name::new(TOPIC).unwrap())).await
}

async fn send_job(transport: &ServiceBus, route: Route) -> Result<SendOutcome, TransportError> {
    let envelope =
        Envelope { id: Some(MessageId::fresh()), body: "1".into(), ..Envelope::default() };
    transport.send(&Outgoing::new(route, envelope)).await?.await
}

pub fn build_endpoint(handler: Handler) -> Endpoint {
    Endpoint::new(WORK).handler(handler)
}

/// Waits until [`WORK`] has no active or scheduled message, and `dead_letters` dead letters.
pub async fn wait_until_settled(server: &DedicatedServer, dead_letters: usize) {
    let counts =
        || server.counts(WORK).map(|counts| (counts.active, counts.scheduled, counts.dead_letters));
    wait_until("the queue to settle", || counts() == Some((0, 0, dead_letters))).await;
}

pub fn count_operations(server: &DedicatedServer, name: &str) -> u64 {
    server.activity().operations.get(&format!("com.microsoft:{name}")).copied().unwrap_or(0)
}

pub fn count_refusals(server: &DedicatedServer, name: &str) -> u64 {
    server.activity().refusals.get(&format!("com.microsoft:{name}")).copied().unwrap_or(0)
}

/// Records the invocations of its handlers, whose behaviour changes on [`release`](Self::release).
#[derive(Clone, Default)]
pub struct CallRecorder {
    invocations: Arc<Mutex<Vec<(u32, String)>>>,
    release_sender: watch::Sender<bool>,
}

impl CallRecorder {
    pub fn succeeding_handler(&self) -> Handler {
        self.build_handler(false, |_| Ok(()))
    }

    /// Blocks until [`release`](Self::release) is called, and then succeeds.
    pub fn blocking_handler(&self) -> Handler {
        self.build_handler(true, |_| Ok(()))
    }

    /// Fails until [`release`](Self::release) is called.
    pub fn failing_handler(&self) -> Handler {
        self.build_handler(
            false,
            |is_released| if is_released { Ok(()) } else { Err("boom".into()) },
        )
    }

    pub fn build_handler(
        &self,
        is_blocking: bool,
        outcome: fn(bool) -> Result<(), HandlerError>,
    ) -> Handler {
        let calls = self.clone();
        Handler::new("work", move |job: Job, ctx: Context| {
            calls.invocations.lock().push((job.0, ctx.message_id().into()));
            let mut release_receiver = calls.release_sender.subscribe();
            async move {
                outcome(
                    *release_receiver
                        .wait_for(|is_released| *is_released || !is_blocking)
                        .await
                        .unwrap(),
                )
            }
        })
    }

    pub fn release(&self) {
        self.release_sender.send_replace(true);
    }

    pub fn message_ids(&self) -> Vec<String> {
        self.invocations.lock().iter().map(|(_, id)| id.clone()).collect()
    }

    /// The job numbers, in the order of the invocations.
    pub fn job_numbers(&self) -> Vec<u32> {
        self.invocations.lock().iter().map(|(number, _)| *number).collect()
    }

    pub fn sorted_job_numbers(&self) -> Vec<u32> {
        let mut job_numbers = self.job_numbers();
        job_numbers.sort_unstable();
        job_numbers
    }

    pub async fn wait_for_count(&self, count: usize) {
        wait_until(&format!("{count} calls"), || self.invocations.lock().len() >= count).await;
    }
}
