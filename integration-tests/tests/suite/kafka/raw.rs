//! Direct access to Kafka through rdkafka, as an external program has it.

use std::collections::BTreeMap;

use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    admin::{
        AdminClient, AdminOptions, AlterConfig, ConfigSource, NewTopic, ResourceSpecifier,
        TopicReplication,
    },
    client::DefaultClientContext,
    config::FromClientConfig,
    consumer::{BaseConsumer, CommitMode, Consumer, StreamConsumer},
    error::KafkaError,
    message::{Header, Headers, OwnedHeaders},
    producer::{FutureProducer, FutureRecord},
};
use surebus_integration_tests::{wait_for_value, wait_until, with_timeout};

use super::fixture::REQUEST_TIMEOUT;

type Bytes = Option<Vec<u8>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub key: Bytes,
    pub value: Bytes,
    pub headers: Vec<(String, Bytes)>,
}

impl Record {
    pub fn header(mut self, name: &str, value: Option<&[u8]>) -> Self {
        self.headers.push((name.into(), value.map(Into::into)));
        self
    }
}

pub struct RawClient {
    servers: String,
    pub admin: AdminClient<DefaultClientContext>,
    producer: FutureProducer,
}

pub fn create_client<C: FromClientConfig>(servers: &str, settings: &[(&str, &str)]) -> C {
    // The transport initializes OpenSSL without its exit handler, if it is the first to use it.
    surebus_transport_kafka::Kafka::from_url("kafka://127.0.0.1").unwrap();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", servers).set("allow.auto.create.topics", "false");
    config.extend(settings.iter().map(|(name, value)| (name.to_string(), value.to_string())));
    config.create().unwrap()
}

impl RawClient {
    pub fn new(url: &str, producer_settings: &[(&str, &str)]) -> Self {
        let servers = url.trim_start_matches("kafka://").to_owned();
        let settings = [&[("message.max.bytes", "100000000")], producer_settings].concat();
        Self {
            admin: create_client(&servers, &[]),
            producer: create_client(&servers, &settings),
            servers,
        }
    }

    pub fn fetch_partition_count(&self, topic: &str) -> i32 {
        let metadata = self.admin.inner().fetch_metadata(Some(topic), REQUEST_TIMEOUT).unwrap();
        metadata.topics()[0].partitions().len() as i32
    }

    pub async fn create_topic(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let new_topic = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
        let new_topic = NewTopic { config: settings.to_vec(), ..new_topic };
        self.admin
            .create_topics([&new_topic], &AdminOptions::new())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
        wait_until("the topic", || {
            self.fetch_partition_count(topic) == partitions && self.is_recreated(topic)
        })
        .await;
    }

    /// A broker learns of a deletion some time after the response, and until then lists the old
    /// topic and accepts records for it. So only an empty log shows that the new topic exists.
    pub fn is_recreated(&self, topic: &str) -> bool {
        self.admin.inner().fetch_watermarks(topic, 0, REQUEST_TIMEOUT) == Ok((0, 0))
    }

    pub async fn delete_topic(&self, topic: &str) {
        self.admin.delete_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    }

    /// The settings that are set on the topic, and not inherited from the broker.
    pub async fn fetch_overrides(&self, topic: &str) -> BTreeMap<String, String> {
        self.fetch_broker_overrides(topic, None).await.unwrap_or_default()
    }

    /// Returns `None` if the broker does not know `topic`.
    pub async fn fetch_broker_overrides(
        &self,
        topic: &str,
        broker_id: Option<i32>,
    ) -> Option<BTreeMap<String, String>> {
        let (resource, options) =
            (ResourceSpecifier::Topic(topic), AdminOptions::new().broker_id(broker_id));
        let result = self.admin.describe_configs([&resource], &options).await.unwrap().remove(0);
        let entries = Some(result.unwrap().entries).filter(|entries| !entries.is_empty())?;
        let overrides =
            entries.into_iter().filter(|entry| entry.source == ConfigSource::DynamicTopic);
        Some(overrides.map(|entry| (entry.name, entry.value.unwrap())).collect())
    }

    /// Waits until every live broker knows `topic`, with settings that `is_expected` accepts.
    pub async fn wait_for_all_brokers(
        &self,
        topic: &str,
        is_expected: impl Fn(BTreeMap<String, String>) -> bool,
    ) {
        let metadata = self.admin.inner().fetch_metadata(Some(topic), REQUEST_TIMEOUT).unwrap();
        for broker_id in Vec::from_iter(metadata.brokers().iter().map(|broker| broker.id())) {
            wait_for_value(&format!("topic {topic} on broker {broker_id}"), true, async || {
                self.fetch_broker_overrides(topic, Some(broker_id)).await.is_some_and(&is_expected)
            })
            .await;
        }
    }

    pub async fn alter_settings(&self, topic: &str, changes: &[(&str, &str)]) {
        let mut settings = self.fetch_overrides(topic).await;
        settings.extend(changes.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        let entries = settings.iter().map(|(name, value)| (&**name, &**value)).collect();
        let change = AlterConfig { specifier: ResourceSpecifier::Topic(topic), entries };
        self.admin.alter_configs([&change], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        self.wait_for_all_brokers(topic, |actual| actual == settings).await;
    }

    pub async fn try_write_record(
        &self,
        topic: &str,
        partition: i32,
        record: &Record,
    ) -> Result<(), KafkaError> {
        let add_header = |headers: OwnedHeaders, (key, value): &(String, Bytes)| {
            headers.insert(Header { key, value: value.as_ref() })
        };
        let headers = record.headers.iter().fold(OwnedHeaders::new(), add_header);
        let request = FutureRecord::to(topic).partition(partition).headers(headers);
        let request =
            FutureRecord { key: record.key.as_ref(), payload: record.value.as_ref(), ..request };
        self.producer.send(request, REQUEST_TIMEOUT).await.map(drop).map_err(|(error, _)| error)
    }

    pub async fn write_record(&self, topic: &str, partition: i32, record: &Record) {
        self.try_write_record(topic, partition, record).await.unwrap();
    }

    /// Every record that a partition holds.
    pub async fn read_records(&self, topic: &str, partition: i32) -> Vec<Record> {
        let settings = [
            ("group.id", "raw"),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("fetch.wait.max.ms", "10"),
        ];
        let consumer: StreamConsumer = create_client(&self.servers, &settings);
        let (mut assignment, mut records) = (TopicPartitionList::new(), Vec::new());
        assignment.add_partition_offset(topic, partition, Offset::Beginning).unwrap();
        consumer.assign(&assignment).unwrap();
        loop {
            let record = match with_timeout("a record", consumer.recv()).await {
                Err(KafkaError::PartitionEOF(_)) => return records,
                record => record.unwrap(),
            };
            let headers = record.headers().into_iter().flat_map(Headers::iter);
            records.push(Record {
                key: record.key().map(Into::into),
                value: record.payload().map(Into::into),
                headers: headers
                    .map(|header| (header.key.into(), header.value.map(Into::into)))
                    .collect(),
            });
        }
    }

    /// The offset of a partition's first record, and the one after its last.
    pub fn fetch_watermarks(&self, topic: &str, partition: i32) -> (i64, i64) {
        self.admin.inner().fetch_watermarks(topic, partition, REQUEST_TIMEOUT).unwrap()
    }

    /// Like [`Self::fetch_commit`], without the creation time, which differs between runs.
    pub fn fetch_commit_without_time(&self, group: &str, topic: &str) -> (i64, String) {
        let (offset, metadata) = self.fetch_commit(group, topic);
        let words: Vec<_> = metadata.split(' ').filter(|word| !word.starts_with('-')).collect();
        (offset, words.join(" "))
    }

    /// Commits for the first partition of `topic`. The group must have no member.
    pub fn write_commit(&self, group: &str, topic: &str, offset: i64, metadata: &str) {
        let consumer: BaseConsumer = create_client(&self.servers, &[("group.id", group)]);
        let mut offsets = TopicPartitionList::new();
        let mut element = offsets.add_partition(topic, 0);
        element.set_offset(Offset::Offset(offset)).unwrap();
        element.set_metadata(metadata);
        consumer.commit(&offsets, CommitMode::Sync).unwrap();
    }

    /// Deletes the offsets of `group`, as Kafka does when the group has been idle for a week.
    pub async fn expire_offsets(&self, group: &str) {
        self.admin.delete_groups(&[group], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    }

    /// Waits until the broker responds to a request for the offsets of a group.
    pub async fn wait_for_coordinator(&self) {
        let consumer: BaseConsumer = create_client(&self.servers, &[("group.id", "start-up")]);
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition("start-up", 0);
        let fetch_error =
            async || consumer.committed_offsets(partitions.clone(), REQUEST_TIMEOUT).err();
        wait_for_value("the error of the group coordinator", None, fetch_error).await;
    }

    /// What `group` has committed for the first partition of `topic`, and its metadata.
    pub fn fetch_commit(&self, group: &str, topic: &str) -> (i64, String) {
        let consumer: BaseConsumer = create_client(&self.servers, &[("group.id", group)]);
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition(topic, 0);
        let commits = consumer.committed_offsets(partitions, REQUEST_TIMEOUT).unwrap();
        let commit = &commits.elements()[0];
        (commit.offset().to_raw().unwrap(), commit.metadata().into())
    }

    /// The ids of the members of `group`, or `None` during a rebalance.
    pub fn fetch_member_ids(&self, group: &str) -> Option<Vec<String>> {
        let list = self.admin.inner().fetch_group_list(Some(group), REQUEST_TIMEOUT).unwrap();
        let group =
            list.groups().first().filter(|group| ["Stable", "Empty"].contains(&group.state()))?;
        if group.state() == "Empty" {
            return Some(Vec::new());
        }
        Some(group.members().iter().map(|member| member.id().into()).collect())
    }
}
