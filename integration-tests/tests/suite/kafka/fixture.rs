//! Fixtures: a broker that these tests share, and a new endpoint on it for each test.

use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{
    BusBuilder,
    prelude::*,
    transport::{EndpointSpec, Name, Topology, Transport},
};
use surebus_integration_tests::{wait_for_value, wait_until};
use surebus_transport_kafka::Kafka;
use tokio::sync::{OnceCell, watch};

use super::raw::{RawClient, Record};
use crate::servers::kafka::DedicatedServer;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// A URL setting with which the group evicts a crashed process after 3 seconds.
pub const SHORT_SESSION_TIMEOUT: &str = "session.timeout.ms=3000";

#[derive(Serialize, Deserialize, Message)]
#[message(name = "job")]
pub struct Job {
    pub number: u32,
}

/// A job as an external producer writes it.
pub fn build_job_record(number: u32) -> Record {
    let value = Some(serde_json::to_vec(&Job { number }).unwrap());
    Record { value, ..Record::default() }.header("message-type", Some(b"job"))
}

/// Starts the broker on first use. It compacts immediately, allows short sessions, and creates
/// topics automatically if a client allows that. Its default retention is unlimited, and it has
/// Event Hubs' limit on commit metadata.
pub async fn get_shared_broker() -> &'static DedicatedServer {
    static BROKER: OnceCell<DedicatedServer> = OnceCell::const_new();
    let properties = "log.cleaner.backoff.ms=200\n\
                      group.min.session.timeout.ms=1000\n\
                      log.retention.ms=-1\n\
                      offset.metadata.max.bytes=1024\n\
                      auto.create.topics.enable=true";
    let start_broker = async || {
        let broker = DedicatedServer::start(properties).await;
        // The first request of any group makes the broker create and load its offsets topic.
        RawClient::new(&broker.url(), &[]).wait_for_coordinator().await;
        broker
    };
    BROKER.get_or_init(start_broker).await
}

pub async fn start_bus(builder: BusBuilder, url: &str) -> Result<Bus, surebus::Error> {
    builder.start(Kafka::from_url(url)?).await
}

pub async fn connect_transport(url: &str) -> Kafka {
    let transport = Kafka::from_url(url).unwrap();
    transport.connect().await.unwrap();
    transport
}

/// One endpoint, whose handler records each job as it starts.
pub struct KafkaFixture {
    pub name: String,
    pub url: String,
    pub raw: RawClient,
    started_jobs: Arc<Mutex<Vec<u32>>>,
    /// The jobs whose handlers block.
    blocked_jobs: watch::Sender<Range<u32>>,
}

impl KafkaFixture {
    pub async fn new(query: &str) -> Self {
        Self::with_url(&get_shared_broker().await.url(), query)
    }

    pub fn with_url(url: &str, query: &str) -> Self {
        Self {
            name: format!("e{:08x}", fastrand::u32(..)),
            url: format!("{url}?{query}"),
            raw: RawClient::new(url, &[]),
            started_jobs: Arc::default(),
            blocked_jobs: watch::Sender::new(0..0),
        }
    }

    /// The name of one of the endpoint's topics.
    pub fn topic(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.name)
    }

    /// The endpoint as a consumer declares it, with no subscription.
    pub fn spec(&self) -> EndpointSpec {
        EndpointSpec::new(Name::new(&self.name).unwrap(), [].into(), true)
    }

    pub fn topology(&self) -> Topology {
        Topology::from_endpoints(vec![self.spec()])
    }

    pub fn block_jobs(&self, jobs: Range<u32>) {
        self.blocked_jobs.send_replace(jobs);
    }

    pub fn endpoint(&self) -> Endpoint {
        let (started_jobs, blocked_jobs) =
            (Arc::clone(&self.started_jobs), self.blocked_jobs.clone());
        Endpoint::new(&self.name).handler(Handler::new("work", move |job: Job, _: Context| {
            started_jobs.lock().push(job.number);
            let mut blocked_jobs = blocked_jobs.subscribe();
            async move {
                Ok(blocked_jobs
                    .wait_for(|blocked_jobs| !blocked_jobs.contains(&job.number))
                    .await
                    .map(drop)?)
            }
        }))
    }

    pub async fn start_consumer(&self, endpoint: Endpoint) -> Bus {
        let builder = Bus::builder().endpoint(endpoint);
        start_bus(builder.drain_timeout(Duration::from_secs(2)), &self.url).await.unwrap()
    }

    /// Starts a bus that creates the endpoint, and does not consume it.
    pub async fn start_client(&self) -> Bus {
        start_bus(Bus::builder().peer(Peer::new(&self.name)), &self.url).await.unwrap()
    }

    pub async fn send_jobs(&self, bus: &Bus, jobs: Range<u32>) {
        let jobs: Vec<_> = jobs.map(|number| Job { number }).collect();
        bus.send_batch(&self.name, &jobs).await.unwrap();
    }

    /// The numbers of the jobs that have started, sorted, including duplicates.
    pub fn started_jobs(&self) -> Vec<u32> {
        let mut started_jobs = self.started_jobs.lock().clone();
        started_jobs.sort_unstable();
        started_jobs
    }

    pub async fn wait_for_start_count(&self, count: usize) {
        wait_until(&format!("{count} jobs"), || self.started_jobs.lock().len() >= count).await;
    }

    pub async fn wait_until_drained(&self, bus: &Bus) {
        let is_drained = async || bus.waiting(&self.name).await.is_ok_and(|waiting| waiting == 0);
        wait_for_value("an empty queue", true, is_drained).await;
    }

    pub async fn wait_for_member_count(&self, count: usize) {
        let is_stable = async || {
            self.raw
                .fetch_member_ids(&self.name)
                .is_some_and(|member_ids| member_ids.len() == count)
        };
        wait_for_value(&format!("{count} members"), true, is_stable).await;
    }
}
