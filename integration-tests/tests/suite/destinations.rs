//! Deleted subscriptions, full subscribers and unknown counts, on tokio's paused clock.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};
use surebus::{
    SendErrorKind, Severity,
    prelude::*,
    transport::{
        BrokerIdentity, Capabilities, Confirmation, EndpointSpec, EndpointUsage, Name, Outgoing,
        Provisioning, QueueKind, Receiver, ReplyReceiver, Route, Scan, ScanOptions, Status,
        Topology, Transport, TransportAdmin, TransportError, async_trait,
    },
};
use surebus_integration_tests::assert_contains_all;
use surebus_transport_memory::Memory;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

const SECOND: Duration = Duration::from_secs(1);
/// `FaultyBroker` fails every send that has this key.
const STALLED_KEY: &str = "stalled";

#[derive(Serialize, Deserialize, Message)]
#[message(name = "event")]
struct Event(u32);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "command")]
struct Command(u32);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "other")]
struct OtherEvent;

/// The memory transport with RabbitMQ's faults: it reports no deletion, a subscriber's queue can be
/// full, a count can be unknown, and provisioning can be slow or verify nothing.
#[derive(Clone, Default)]
struct FaultyBroker {
    memory: Memory,
    is_subscriber_full: Arc<AtomicBool>,
    is_leaderless: Arc<AtomicBool>,
    is_provisioning_slow: Arc<AtomicBool>,
    skips_verification: Arc<AtomicBool>,
    skips_restoration: Arc<AtomicBool>,
}

#[async_trait]
impl Transport for FaultyBroker {
    fn capabilities(&self) -> Capabilities {
        self.memory.capabilities()
    }

    fn status(&self) -> watch::Receiver<Status> {
        self.memory.status()
    }

    async fn connect(&self) -> Result<(), TransportError> {
        self.memory.connect().await
    }

    fn admin(&self) -> &dyn TransportAdmin {
        self
    }

    async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        if message.envelope.key.as_deref() == Some(STALLED_KEY) {
            return Err(TransportError::unknown("the partition has no leader"));
        }
        let stored = self.memory.send(message).await?;
        if !matches!(message.route, Route::Topic(_))
            || !self.is_subscriber_full.load(Ordering::Relaxed)
        {
            return Ok(stored);
        }
        let (confirmer, confirmation) = Confirmation::channel();
        confirmer.resolve(Err(TransportError::backpressure("a queue is full")));
        Ok(confirmation)
    }

    async fn cancel_scheduled(&self, route: &Route, token: u64) -> Result<(), TransportError> {
        self.memory.cancel_scheduled(route, token).await
    }

    async fn open_receiver(
        &self,
        endpoint: &EndpointSpec,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        self.memory.open_receiver(endpoint).await
    }

    async fn open_attached_receiver(
        &self,
        queue: &str,
    ) -> Result<Box<dyn Receiver>, TransportError> {
        self.memory.open_attached_receiver(queue).await
    }

    async fn open_reply_receiver(
        &self,
        mode: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError> {
        self.memory.open_reply_receiver(mode).await
    }

    fn is_reply_address(&self, address: &str) -> bool {
        self.memory.is_reply_address(address)
    }

    async fn close(&self) {}
}

#[async_trait]
impl TransportAdmin for FaultyBroker {
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>, TransportError> {
        self.memory.admin().identify_broker().await
    }

    async fn provision(
        &self,
        topology: &Topology,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        if self.is_provisioning_slow.load(Ordering::Relaxed) {
            sleep(25 * SECOND).await;
        }
        if mode == Provisioning::Verify && self.skips_verification.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.memory.provision(topology, mode).await
    }

    async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.provision(topology, Provisioning::Verify).await
    }

    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<(), TransportError> {
        if self.skips_restoration.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.memory.restore_subscriptions(endpoint, mode).await
    }

    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>> {
        None
    }

    async fn count_messages(
        &self,
        endpoint: &Name,
        queue: QueueKind,
    ) -> Result<u64, TransportError> {
        if self.is_leaderless.load(Ordering::Relaxed) {
            return Err(TransportError::unknown("the queue has no leader"));
        }
        self.memory.admin().count_messages(endpoint, queue).await
    }

    async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError> {
        self.memory.count_delayed(endpoint).await
    }

    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Box<dyn Scan>, TransportError> {
        self.memory.admin().open_scan(endpoint, options).await
    }

    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>, TransportError> {
        self.memory.admin().list_endpoints().await
    }

    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, TransportError> {
        self.memory.admin().describe_endpoint(endpoint).await
    }

    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<(), TransportError> {
        self.memory.admin().unsubscribe(endpoint, topic).await
    }

    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool, TransportError> {
        self.memory.admin().remove_if_empty(endpoint).await
    }

    async fn remove_topology(&self, topology: &Topology) -> Result<(), TransportError> {
        self.memory.admin().remove_topology(topology).await
    }
}

impl FaultyBroker {
    async fn add_subscriber_after_a_second(&self) {
        sleep(SECOND).await;
        self.provision_for(Bus::builder().peer(Peer::new("billing").subscribes::<Event>())).await;
    }

    async fn provision_for(&self, builder: BusBuilder) {
        builder.start(self.memory.clone()).await.unwrap().shutdown().await.unwrap();
    }

    async fn start_verify_only(&self, new_builder: impl Fn() -> BusBuilder) -> Bus {
        self.provision_for(new_builder()).await;
        new_builder().verify_only().start(self.clone()).await.unwrap()
    }

    async fn delete_subscription(&self) {
        self.memory.unsubscribe(&Name::new("audit").unwrap(), "event").await.unwrap();
    }
}

/// The endpoint `audit`, and the number of events that it has handled.
fn new_subscriber() -> (BusBuilder, Arc<AtomicUsize>) {
    let event_count = Arc::<AtomicUsize>::default();
    let counter = Arc::clone(&event_count);
    let handler = Handler::new("count", move |_: Event, _: Context| {
        counter.fetch_add(1, Ordering::Relaxed);
        std::future::ready(Ok(()))
    });
    (Bus::builder().endpoint(Endpoint::new("audit").handler(handler)), event_count)
}

fn new_peer_publisher() -> BusBuilder {
    Bus::builder().peer(Peer::new("audit").subscribes::<Event>())
}

fn read_health(bus: &Bus) -> String {
    serde_json::to_string(&bus.health()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_publish_waits_until_a_running_subscriber_has_restored_its_subscription() {
    for reports_deletions in [false, true] {
        let (broker, (subscriber, event_count)) = (FaultyBroker::default(), new_subscriber());
        let _subscriber = match reports_deletions {
            true => subscriber.start(broker.memory.clone()).await.unwrap(),
            false => subscriber.start(broker.clone()).await.unwrap(),
        };
        let publisher = Bus::builder().start(broker.clone()).await.unwrap();
        publisher.publish(&Event(0)).await.unwrap();
        broker.delete_subscription().await;

        publisher.publish(&Event(1)).await.unwrap();
        sleep(SECOND).await;
        assert_eq!((event_count.load(Ordering::Relaxed), publisher.counters().unrouted), (2, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_whose_subscription_was_deleted_is_not_accepted() {
    let (broker, (subscriber, _)) = (FaultyBroker::default(), new_subscriber());
    let bus = subscriber.start(broker.clone()).await.unwrap();
    broker.delete_subscription().await;
    let error = bus.publish_batch(&[Event(0), Event(1)]).await.unwrap_err();
    for outcome in error.outcomes() {
        assert_eq!(outcome.as_ref().unwrap_err().kind(), SendErrorKind::Unavailable);
    }
    assert_contains_all(read_health(&bus), &["topic `event`", "deleted"]);
}

#[tokio::test(start_paused = true)]
async fn a_publisher_restores_the_subscription_of_its_peer() {
    let broker = FaultyBroker::default();
    let publisher = new_peer_publisher().start(broker.clone()).await.unwrap();
    broker.delete_subscription().await;
    publisher.publish(&Event(0)).await.unwrap();
    assert_eq!(publisher.waiting("audit").await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_permanently_removed_subscriber_delays_only_one_publish() {
    let broker = FaultyBroker::default();
    broker.provision_for(new_peer_publisher()).await;
    let publisher = Bus::builder().start(broker.clone()).await.unwrap();
    publisher.publish(&Event(0)).await.unwrap();
    broker.delete_subscription().await;
    for expected_delay in [10 * SECOND..13 * SECOND, Duration::ZERO..SECOND] {
        let started_at = Instant::now();
        publisher.publish(&Event(1)).await.unwrap();
        assert!(expected_delay.contains(&started_at.elapsed()), "{:?}", started_at.elapsed());
    }
    assert_eq!(publisher.counters().unrouted, 2);
}

#[tokio::test(start_paused = true)]
async fn a_subscription_that_the_bus_may_not_restore_shows_in_health_until_it_is_recreated() {
    let (broker, (subscriber, _)) = (FaultyBroker::default(), new_subscriber());
    let _first = new_peer_publisher().start(broker.clone()).await.unwrap();
    let bus = subscriber.verify_only().start(broker.clone()).await.unwrap();
    broker.delete_subscription().await;
    sleep(10 * SECOND).await;
    assert_contains_all(read_health(&bus), &["subscription", "`event`"]);

    let _second = new_peer_publisher().start(broker.clone()).await.unwrap();
    sleep(10 * SECOND).await;
    assert_eq!(bus.health().endpoints[0].problem, None);
}

#[tokio::test(start_paused = true)]
async fn a_full_subscriber_causes_few_copies_for_the_others_and_shows_in_health() {
    let (broker, (subscriber, event_count)) = (FaultyBroker::default(), new_subscriber());
    let publish = async |Command(n), ctx: Context| ctx.publish(&Event(n)).map(drop);
    let publisher = Endpoint::new("orders").handler(Handler::new("publish", publish));
    let bus = subscriber.endpoint(publisher).start(broker.clone()).await.unwrap();
    broker.is_subscriber_full.store(true, Ordering::Relaxed);
    bus.send("orders", &Command(0)).await.unwrap();

    sleep(30 * SECOND).await;
    let early_copies = event_count.swap(0, Ordering::Relaxed);
    assert!((1..=10).contains(&early_copies), "{early_copies}");
    sleep(30 * SECOND).await;
    assert!(event_count.load(Ordering::Relaxed) < early_copies);
    assert_contains_all(read_health(&bus), &["topic `event`", "a queue is full"]);

    broker.is_subscriber_full.store(false, Ordering::Relaxed);
    sleep(40 * SECOND).await;
    assert!(!read_health(&bus).contains("a queue is full"));
    bus.shutdown().await.unwrap();
    assert_eq!(
        broker
            .admin()
            .count_messages(&Name::new("orders").unwrap(), QueueKind::Input)
            .await
            .unwrap(),
        0
    );
}

#[tokio::test(start_paused = true)]
async fn an_unknown_count_is_a_problem_in_a_diagnosis_and_prevents_a_removal() {
    let broker = FaultyBroker::default();
    let bus = new_peer_publisher().start(broker.clone()).await.unwrap();
    broker.is_leaderless.store(true, Ordering::Relaxed);
    assert_contains_all(bus.operator().check_remove("audit").await.unwrap_err(), &["no leader"]);
    let topology = new_peer_publisher().topology().unwrap();
    let [finding] = bus.operator().diagnose(&topology).await.unwrap().try_into().unwrap();
    assert_eq!(finding.severity, Severity::Problem);
    assert_contains_all(finding.text, &["no leader"]);
}

#[tokio::test(start_paused = true)]
async fn a_topic_is_held_for_as_long_as_the_subscription_of_a_peer_cannot_be_restored() {
    let broker = FaultyBroker::default();
    let publisher = broker.start_verify_only(new_peer_publisher).await;
    broker.delete_subscription().await;
    for _ in 0..2 {
        let error = publisher.publish(&Event(0)).await.unwrap_err();
        assert_eq!(error.kind(), SendErrorKind::Unavailable);
    }
    assert_contains_all(read_health(&publisher), &["peer `audit`"]);

    broker.provision_for(new_peer_publisher()).await;
    publisher.publish(&Event(1)).await.unwrap();
    assert_eq!(publisher.waiting("audit").await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_publish_that_misses_a_peer_fails_even_if_verification_cannot_see_the_deletion() {
    let broker = FaultyBroker::default();
    let publisher = broker.start_verify_only(new_peer_publisher).await;
    broker.skips_verification.store(true, Ordering::Relaxed);
    broker.skips_restoration.store(true, Ordering::Relaxed);
    broker.delete_subscription().await;
    for _ in 0..3 {
        let error = publisher.publish(&Event(0)).await.unwrap_err();
        assert_eq!(error.kind(), SendErrorKind::Unavailable);
    }
    assert_contains_all(read_health(&publisher), &["topic `event`", "deleted"]);

    broker.provision_for(new_peer_publisher()).await;
    publisher.publish(&Event(1)).await.unwrap();
    assert_eq!((publisher.waiting("audit").await.unwrap(), publisher.counters().unrouted), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_topic_is_held_until_a_slow_restoration_of_a_peer_has_finished() {
    let broker = FaultyBroker::default();
    let publisher = new_peer_publisher().start(broker.clone()).await.unwrap();
    broker.is_provisioning_slow.store(true, Ordering::Relaxed);
    broker.delete_subscription().await;
    let publish = async { while publisher.publish(&Event(0)).await.is_err() {} };
    tokio::join!(publish, broker.add_subscriber_after_a_second());
    assert_eq!(publisher.waiting("audit").await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_subscription_of_a_peer_that_cannot_be_restored_holds_only_its_own_topic() {
    let broker = FaultyBroker::default();
    let new_publisher =
        || Bus::builder().peer(Peer::new("audit").subscribes::<Event>().subscribes::<OtherEvent>());
    let publisher = broker.start_verify_only(new_publisher).await;
    broker.delete_subscription().await;
    publisher.publish(&Event(0)).await.unwrap_err();
    publisher.publish(&OtherEvent).await.unwrap();
    assert_eq!(publisher.waiting("audit").await.unwrap(), 1);

    broker.is_subscriber_full.store(true, Ordering::Relaxed);
    publisher.publish(&OtherEvent).await.unwrap_err();
    broker.is_subscriber_full.store(false, Ordering::Relaxed);
    publisher.publish(&OtherEvent).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_topic_is_held_while_only_other_subscribers_than_the_peer_are_restored() {
    let broker = FaultyBroker::default();
    let publisher = broker.start_verify_only(new_peer_publisher).await;
    broker.skips_verification.store(true, Ordering::Relaxed);
    broker.delete_subscription().await;
    let (result, ()) =
        tokio::join!(publisher.publish(&Event(0)), broker.add_subscriber_after_a_second());
    assert_contains_all(result.unwrap_err(), &["peer `audit`"]);
}

#[tokio::test(start_paused = true)]
async fn a_destination_at_which_only_some_sends_fail_stays_in_health() {
    let bus = new_peer_publisher().start(FaultyBroker::default()).await.unwrap();
    let mut problem_counts = Vec::new();
    for _ in 0..3 {
        bus.send_with("audit", &Command(0), SendOptions::new().key(STALLED_KEY)).await.unwrap_err();
        bus.send("audit", &Command(1)).await.unwrap();
        problem_counts.push(bus.health().destination_problems.len());
        sleep(15 * SECOND).await;
    }
    assert_eq!(problem_counts, [0, 1, 1]);
    sleep(15 * SECOND).await;
    assert_eq!(bus.health().destination_problems, [""; 0]);
}
