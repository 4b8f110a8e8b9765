//! Kafka, through ruststream-rdkafka. It has no admin client, so rdkafka creates and deletes the
//! topics.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Result, anyhow};
use harness::{BenchTarget, Flow, Job, Load, Order, PARTITIONS, Plan};
use rdkafka::{
    ClientConfig,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
};
use ruststream::ConnectedBroker;
use ruststream_rdkafka::{ConnectedKafkaBroker, KafkaPublisher, PARTITION_KEY_HEADER, prelude::*};

use crate::{
    sender::Sender,
    service::{Forward, PREFIX, Work, run, start},
};

const TIMEOUT: Duration = Duration::from_secs(30);

type Admin = AdminClient<DefaultClientContext>;

pub struct Kafka {
    /// Also the prefix of every other name. It is unique to the run, because the group of a killed
    /// run keeps its partitions until its session expires.
    topic: String,
    broker: KafkaBroker,
    connected_broker: ConnectedKafkaBroker,
    sender: Sender<KafkaPublisher>,
    admin: Admin,
}

impl BenchTarget for Kafka {
    async fn open(plan: &Plan) -> Result<Self> {
        let servers = harness::Broker::bootstrap_servers()?;
        let admin: Admin = ClientConfig::new().set("bootstrap.servers", &servers).create()?;
        delete_all(&admin).await?;
        let topic = format!("{PREFIX}-{}", UNIX_EPOCH.elapsed()?.as_millis());
        let (first, warmup_topic) = (format!("{topic}-first"), format!("{topic}-warm"));
        let mut topics = vec![new_topic(&topic, PARTITIONS), new_topic(&warmup_topic, 1)];
        if plan.flow == Flow::Forward {
            topics.push(new_topic(&first, PARTITIONS));
        }
        for created in admin.create_topics(&topics, &admin_options()).await? {
            created.map_err(|(name, code)| anyhow!("creating {name}: {code}"))?;
        }

        let broker = KafkaBroker::new([servers])
            .producer_config("enable.idempotence", "true")
            .producer_config("acks", "all")
            .producer_config("linger.ms", "0");
        let connected_broker = broker.clone().connect().await?;
        // The first send creates the producer, which connects and fetches its producer id.
        build_sender(&connected_broker, warmup_topic).send(&Load::new(1, 0).order(0)).await?;
        let destination = if plan.flow == Flow::Forward { first } else { topic.clone() };
        let key_header = (plan.flow == Flow::Keyed).then_some(PARTITION_KEY_HEADER);
        let sender = Sender { key_header, ..build_sender(&connected_broker, destination) };
        Ok(Self { topic, broker, connected_broker, sender, admin })
    }

    async fn send(&self, order: Order) -> Result<()> {
        self.sender.send(&order).await
    }

    async fn serve(&self, job: Arc<Job>) -> Result<()> {
        let mut services = Vec::new();
        for number in 0..job.plan.subscribers() {
            let source = build_source(&job.plan, &self.topic, number);
            services.push(start!(
                &job.plan,
                self.broker.clone(),
                source,
                Work(job.clone(), number)
            ));
        }
        if job.plan.flow == Flow::Forward {
            let forward =
                Forward(job.clone(), build_sender(&self.connected_broker, self.topic.clone()));
            let source = build_source(&job.plan, &self.sender.destination, 0);
            services.push(start!(&job.plan, self.broker.clone(), source, forward));
        }
        run(&job, services).await
    }

    async fn close(self) -> Result<()> {
        self.connected_broker.shutdown().await?;
        delete_all(&self.admin).await
    }
}

fn build_sender(
    connected_broker: &ConnectedKafkaBroker,
    destination: String,
) -> Sender<KafkaPublisher> {
    Sender {
        publisher: connected_broker.publisher(Publish::default()),
        destination,
        key_header: None,
    }
}

fn build_source(plan: &Plan, topic: &str, subscriber: usize) -> KafkaTopic {
    let source = KafkaTopic::new(topic)
        .group(format!("{topic}-{subscriber}"))
        .start(StartOffset::Earliest)
        // The default can commit past a running handler. `Tracked` commits only up to the first
        // unsettled record.
        .commit(Commit::Tracked)
        .lane_key(LaneKey::RecordKey)
        // The default waits leave a fast consumer idle.
        .config("fetch.queue.backoff.ms", "1")
        .config("fetch.wait.max.ms", "10")
        .config("max.partition.fetch.bytes", "8000000");
    if !matches!(plan.flow, Flow::Forward | Flow::FanOut) {
        return source;
    }
    // A subscription starts paused, and librdkafka can sleep for a second before it sees the
    // resume. That would be measured if another subscription had started. A metadata request wakes
    // it.
    source
        .config("topic.metadata.refresh.interval.ms", "20")
        .config("metadata.max.age.ms", "900000")
}

fn new_topic(name: &str, partitions: i32) -> NewTopic<'_> {
    NewTopic::new(name, partitions, TopicReplication::Fixed(-1))
}

fn admin_options() -> AdminOptions {
    AdminOptions::new().operation_timeout(Some(TIMEOUT))
}

/// Deletes the topics and groups of every run. A group whose killed member has not yet expired is
/// left for the next.
async fn delete_all(admin: &Admin) -> Result<()> {
    fn filter_by_prefix<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
        names.filter(|name| name.starts_with(PREFIX)).map(String::from).collect()
    }
    let client = admin.inner();
    let groups = filter_by_prefix(
        client.fetch_group_list(None, TIMEOUT)?.groups().iter().map(|group| group.name()),
    );
    let topics = filter_by_prefix(
        client.fetch_metadata(None, TIMEOUT)?.topics().iter().map(|topic| topic.name()),
    );
    for group in &groups {
        admin.delete_groups(&[group], &admin_options()).await?;
    }
    for topic in &topics {
        admin.delete_topics(&[topic], &admin_options()).await?;
    }
    Ok(())
}
