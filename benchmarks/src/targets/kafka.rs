//! Raw rdkafka, tuned for speed. The producer is idempotent and waits for every replica. Consumers
//! use a consumer group, store offsets after handling, and commit in the background.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use harness::{BenchTarget, Broker, Flow, Job, Order, PARTITIONS, Plan};
use rdkafka::{
    ClientConfig, Message,
    admin::{AdminClient, NewTopic, TopicReplication},
    client::DefaultClientContext,
    consumer::{Consumer, StreamConsumer},
    message::{Header, OwnedHeaders},
    producer::{FutureProducer, FutureRecord, Producer},
};
use surebus::MessageId;
use tokio::{task::JoinSet, time::sleep};

use super::{
    consumers::run_until_done,
    names::build_names,
    processor::{Processor, RawSender},
};

/// With `MOVE_ONLY`, a forwarded record is done once it is confirmed, and its value is not decoded.
pub struct Rdkafka<const MOVE_ONLY: bool = false> {
    producer: FutureProducer,
    keyed: bool,
    groups: Vec<String>,
    topics: Vec<String>,
}

impl<const MOVE_ONLY: bool> BenchTarget for Rdkafka<MOVE_ONLY> {
    async fn open(plan: &Plan) -> Result<Self> {
        let groups = build_names(plan);
        let topics = groups[..if plan.flow == Flow::Forward { 2 } else { 1 }].to_vec();
        let producer = create_producer()?;
        for topic in &topics {
            let new_topic = NewTopic::new(topic, PARTITIONS, TopicReplication::Fixed(-1));
            for created in
                create_admin_client()?.create_topics([&new_topic], &Default::default()).await?
            {
                created.map_err(|error| anyhow!("{error:?}"))?;
            }
            // Partition leaders are elected shortly after creation.
            sleep(Duration::from_millis(200)).await;
            producer.client().fetch_metadata(Some(topic), Duration::from_secs(10))?;
        }
        Ok(Self { producer, keyed: plan.flow == Flow::Keyed, groups, topics })
    }

    async fn send(&self, order: Order) -> Result<()> {
        let (key, body) = (self.keyed.then(|| order.key()), serde_json::to_vec(&order)?);
        produce(&self.producer, &self.topics[0], key.as_deref(), &body).await
    }

    async fn serve(&self, job: Arc<Job>) -> Result<()> {
        let mut consumers = JoinSet::new();
        for (number, processor) in
            Processor::for_consumers(&job, &self.groups, MOVE_ONLY).into_iter().enumerate()
        {
            let topic = self.topics.get(number).unwrap_or(&self.topics[0]);
            let (consumer, producer) =
                (subscribe(&self.groups[number], topic)?, self.producer.clone());
            consumers.spawn(async move {
                let (processor, producer) = (&processor, &producer);
                let handled = consumer.stream().map(|record| async move {
                    let record = record?;
                    let body = record.payload().context("a record has no value")?;
                    processor.handle(body, producer).await?;
                    anyhow::Ok(record)
                });
                let mut handled = processor.run(handled).boxed();
                while let Some(record) = handled.next().await.transpose()? {
                    consumer.store_offset_from_message(&record)?;
                }
                Ok(())
            });
        }
        run_until_done(&job, consumers).await
    }

    async fn close(self) -> Result<()> {
        let topics: Vec<_> = self.topics.iter().map(String::as_str).collect();
        Ok(create_admin_client()?.delete_topics(&topics, &Default::default()).await.map(drop)?)
    }
}

fn client_config() -> Result<ClientConfig> {
    // Without this, OpenSSL's exit handler races with librdkafka's threads.
    openssl_sys::init();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", Broker::bootstrap_servers()?);
    Ok(config)
}

pub fn create_producer() -> Result<FutureProducer> {
    Ok(client_config()?
        .set("enable.idempotence", "true")
        .set("partitioner", "murmur2_random")
        .set("linger.ms", "0")
        .create()?)
}

fn create_admin_client() -> Result<AdminClient<DefaultClientContext>> {
    Ok(client_config()?.create()?)
}

pub fn subscribe(group: &str, topic: &str) -> Result<StreamConsumer> {
    let consumer: StreamConsumer = client_config()?
        .set("group.id", group)
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.offset.store", "false")
        .set("auto.commit.interval.ms", "100")
        .set("fetch.queue.backoff.ms", "1")
        .set("fetch.wait.max.ms", "10")
        .set("max.partition.fetch.bytes", "8000000")
        .create()?;
    consumer.subscribe(&[topic])?;
    Ok(consumer)
}

pub async fn produce(
    producer: &FutureProducer,
    topic: &str,
    key: Option<&str>,
    body: &[u8],
) -> Result<()> {
    let header = |key, value| Header { key, value: Some(value) };
    let id = MessageId::fresh();
    let headers = OwnedHeaders::new()
        .insert(header("message-id", id.as_str()))
        .insert(header("message-type", "bench.order"))
        .insert(header("content-type", "application/json"));
    let record = FutureRecord { key, ..FutureRecord::to(topic).payload(body).headers(headers) };
    let report = producer.send_result(record).map_err(|(error, _)| error)?;
    report.await?.map(drop).map_err(|(error, _)| error.into())
}

impl RawSender for FutureProducer {
    async fn send_to(&self, topic: &str, body: &[u8]) -> Result<()> {
        produce(self, topic, None, body).await
    }
}
