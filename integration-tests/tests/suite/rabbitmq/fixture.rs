//! A uniquely named endpoint, and a record of the notes that its handler has received.

use std::{ops::Range, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{
    ParkedMessage,
    prelude::*,
    transport::{EndpointSpec, Name, Provisioning, Topology, Transport},
};
use surebus_integration_tests::{wait_for_value, wait_until};
use tokio::sync::watch;

use super::{brokers::get_dedicated_broker, raw::RawClient};

#[derive(Clone, Copy, Serialize, Deserialize, Message)]
#[message(name = "test.note")]
pub struct Note(pub u32);

pub fn build_notes(range: Range<u32>) -> Vec<Note> {
    range.map(Note).collect()
}

pub fn decode_numbers(parked: &[ParkedMessage]) -> Vec<u32> {
    parked.iter().map(|message| message.decode::<Note>().unwrap().0).collect()
}

pub struct Fixture {
    pub url: String,
    pub name: String,
    pub raw: RawClient,
    received: Arc<Mutex<Vec<u32>>>,
    is_unblocked: watch::Sender<bool>,
}

impl Fixture {
    pub async fn new() -> Self {
        Self::connect(get_dedicated_broker().await.url()).await
    }

    pub async fn connect(url: String) -> Self {
        let (name, raw) = (format!("e{:016x}", fastrand::u64(..)), RawClient::connect(&url).await);
        Self { url, name, raw, received: Arc::default(), is_unblocked: watch::Sender::new(true) }
    }

    pub fn queue_name(&self, suffix: &str) -> String {
        format!("{}_{suffix}", self.name)
    }

    /// A handler that records each note, waits while handlers are [blocked](Self::block_handlers),
    /// and returns the result of `respond`.
    pub fn recording_handler(
        &self,
        respond: impl Fn(Note, Context<()>) -> Result<(), HandlerError> + Copy + Send + Sync + 'static,
    ) -> Handler {
        let (received, is_unblocked) = (Arc::clone(&self.received), self.is_unblocked.clone());
        Handler::new("note", move |note: Note, ctx: Context<()>| {
            received.lock().push(note.0);
            let mut is_unblocked = is_unblocked.subscribe();
            async move {
                is_unblocked.wait_for(|is_unblocked| *is_unblocked).await?;
                respond(note, ctx)
            }
        })
    }

    pub fn succeeding_endpoint(&self) -> Endpoint {
        Endpoint::new(&self.name).handler(self.recording_handler(|_, _| Ok(())))
    }

    pub fn failing_endpoint(&self) -> Endpoint {
        Endpoint::new(&self.name)
            .handler(self.recording_handler(|_, _| Err(HandlerError::permanent("no"))))
    }

    pub fn block_handlers(&self, is_blocked: bool) {
        self.is_unblocked.send_replace(!is_blocked);
    }

    pub async fn start_bus(&self, endpoint: Endpoint) -> Bus {
        Bus::builder().endpoint(endpoint).connect(&self.url).await.unwrap()
    }

    /// Starts a bus that creates the endpoint, and does not consume it.
    pub async fn start_producer(&self) -> Bus {
        Bus::builder().peer(Peer::new(&self.name)).connect(&self.url).await.unwrap()
    }

    /// Connects a transport without a bus, and creates the endpoint with subscriptions to `topics`.
    pub async fn open_transport(&self, topics: &[&str]) -> (Arc<dyn Transport>, EndpointSpec) {
        let transport = surebus::transport_for(&self.url).unwrap();
        transport.connect().await.unwrap();
        let topics = topics.iter().map(|topic| Name::new(topic).unwrap()).collect();
        let spec = EndpointSpec::new(Name::new(&self.name).unwrap(), topics, true);
        transport
            .admin()
            .provision(&Topology::from_endpoints(vec![spec.clone()]), Provisioning::Create)
            .await
            .unwrap();
        (transport, spec)
    }

    /// The numbers of the notes that handlers have received, sorted.
    pub fn received_notes(&self) -> Vec<u32> {
        let mut received = self.received.lock().clone();
        received.sort_unstable();
        received
    }

    /// Waits until handlers have received exactly the `expected` notes.
    pub async fn wait_for_notes(&self, expected: impl IntoIterator<Item = u32>) {
        let expected: Vec<_> = expected.into_iter().collect();
        wait_until("the notes", || self.received.lock().len() >= expected.len()).await;
        assert_eq!(self.received_notes(), expected);
    }

    /// Waits until `_error` has `count` messages, and returns them.
    pub async fn wait_for_parked(&self, bus: &Bus, count: u64) -> Vec<ParkedMessage> {
        wait_for_value("the errors", Some(count), async || {
            bus.errors(&self.name).count().await.ok()
        })
        .await;
        bus.errors(&self.name).browse(&Filter::all()).await.unwrap()
    }

    /// Shuts `bus` down, and asserts that the input queue is empty.
    pub async fn shutdown_and_assert_empty(&self, bus: Bus) {
        bus.shutdown().await.unwrap();
        assert_eq!(self.raw.wait_for_settled_count(&self.name).await, 0);
    }
}
