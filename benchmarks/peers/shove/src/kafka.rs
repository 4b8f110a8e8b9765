//! shove on Kafka, where its producer is always idempotent and waits for every replica. It would
//! create at least eight partitions per topic, so the topics are created here.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use harness::{Broker, Flow, Measurement, PARTITIONS, Plan, SUBSCRIBERS};
use rdkafka::{
    ClientConfig,
    admin::{AdminClient, AdminOptions, GroupResult, NewTopic, TopicReplication},
    client::DefaultClientContext,
    types::RDKafkaErrorCode,
};
use shove::{Backend, ConsumerOptions, Kafka, Topic, kafka::KafkaConfig};
use tokio::time::sleep;

use crate::{
    target::{Consumers, Server, Tuning},
    topics::{First, Keyed, PREFIX, Second, Third},
};

const GROUP_DELETION_TIMEOUT: Duration = Duration::from_secs(30);

impl Server for Kafka {
    type FanOut = First;

    async fn open(plan: &Plan) -> Result<Self::Client> {
        Self::delete_all().await?;
        create_topics(plan).await?;
        // Batching sends with `linger.ms` helps only when many are in flight.
        let linger = u32::from(
            plan.in_flight > 1
                && plan.flow != Flow::Forward
                && !matches!(plan.timed, Measurement::Latency(_)),
        );
        let config = KafkaConfig::new(Broker::bootstrap_servers()?).with_producer_linger_ms(linger);
        let client = Self::connect(config).await?;
        // The first send connects and fetches a producer id, which must not be measured.
        let publisher = shove::Broker::<Self>::from_client(client.clone()).publisher().await?;
        publisher.publish::<Third>(&plan.load.order(0)).await?;
        Ok(client)
    }

    fn tuning(plan: &Plan, _: bool) -> Tuning {
        // A failed message counts against the prefetch until it is redelivered.
        let prefetch = if plan.failing { 16_384 } else { 500 };
        // A second member of the group costs more in rebalancing than it gains.
        Tuning { consumers: 1, prefetch }
    }

    async fn start_fan_out(consumers: &mut Consumers<Self>) -> Result<()> {
        (0..SUBSCRIBERS).try_for_each(|number| {
            let options = ConsumerOptions::<Self>::new().with_group_id(group_name(number));
            consumers.start::<First>(number, options)
        })
    }

    async fn delete_all() -> Result<()> {
        let (admin, options) = (create_admin_client()?, AdminOptions::new());
        let (first, second, keyed) = (First::topology(), Second::topology(), Keyed::topology());
        let mut groups: Vec<_> = (0..SUBSCRIBERS).map(group_name).collect();
        groups.extend([first, second].map(|topology| format!("{}-consumer", topology.queue())));
        groups.push(format!("{}-fifo", keyed.queue()));
        let groups: Vec<_> = groups.iter().map(String::as_str).collect();
        // The members of a killed run stay in their group until their session ends.
        let has_members =
            |result: &GroupResult| matches!(result, Err((_, RDKafkaErrorCode::NonEmptyGroup)));
        let started_at = Instant::now();
        while admin.delete_groups(&groups, &options).await?.iter().any(has_members) {
            ensure!(
                started_at.elapsed() < GROUP_DELETION_TIMEOUT,
                "another run of shove is using this broker"
            );
            sleep(Duration::from_millis(500)).await;
        }
        let mut topics =
            vec![first.queue(), second.queue(), keyed.queue(), Third::topology().queue()];
        topics.extend(first.dlq().into_iter().chain(keyed.dlq()));
        for deleted in admin.delete_topics(&topics, &options).await? {
            match deleted {
                Ok(_) | Err((_, RDKafkaErrorCode::UnknownTopicOrPartition)) => {}
                Err((topic, code)) => bail!("cannot delete {topic}: {code}"),
            }
        }
        Ok(())
    }
}

async fn create_topics(plan: &Plan) -> Result<()> {
    let source = if plan.flow == Flow::Keyed { Keyed::topology() } else { First::topology() };
    let mut topics = vec![(source.queue(), PARTITIONS), (Third::topology().queue(), 1)];
    topics.extend(source.dlq().map(|name| (name, 1)));
    if plan.flow == Flow::Forward {
        topics.push((Second::topology().queue(), PARTITIONS));
    }
    let new = |(name, partitions)| NewTopic::new(name, partitions, TopicReplication::Fixed(-1));
    let topics: Vec<_> = topics.into_iter().map(new).collect();
    for created in create_admin_client()?.create_topics(&topics, &AdminOptions::new()).await? {
        created.map_err(|(topic, code)| anyhow!("cannot create {topic}: {code}"))?;
    }
    // A send to a partition that has no leader yet would be timed with its retry.
    sleep(Duration::from_millis(300)).await;
    Ok(())
}

fn group_name(subscriber: usize) -> String {
    format!("{PREFIX}-subscriber-{subscriber}")
}

fn create_admin_client() -> Result<AdminClient<DefaultClientContext>> {
    Ok(ClientConfig::new().set("bootstrap.servers", Broker::bootstrap_servers()?).create()?)
}
