//! Checkpoints: an endpoint's position in each topic that it reads, stored in its subscriptions
//! topic, which never expires.
//!
//! Kafka deletes the offsets of a group that has been idle for a week, and a group that has never
//! run has none. The checkpoints are the fallback.

use std::{collections::BTreeMap, ops::ControlFlow, time::SystemTime};

use rdkafka::Message;
use serde::{Deserialize, Serialize};
use surebus_core::transport::{Confirmation, Name, TransportError};

use super::{
    metadata::count_readable_partitions,
    producer::{Partitioning, enqueue_record},
    reader::Reader,
};
use crate::{
    config::is_topic_name,
    connection::Clients,
    mapping::{Record, to_epoch_millis},
    names::{Partition, Role, Source, build_subscriptions_name},
};

/// The value of a checkpoint record. Its key is `topic/partition`, or `topic@partition` for the
/// endpoint's own topics.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// No record before this offset is pending for the endpoint.
    pub(crate) offset: i64,
    /// When `offset` was valid, in milliseconds since the Unix epoch.
    pub(crate) time: i64,
    attached: bool,
}

const SHARED_SEPARATOR: char = '/';
/// Differs from [`SHARED_SEPARATOR`], because every key with that separator denotes a subscription.
const OWN_SEPARATOR: char = '@';

/// The checkpoints by topic and partition.
#[derive(Default)]
pub(crate) struct Checkpoints {
    shared: BTreeMap<(String, i32), Checkpoint>,
    own: BTreeMap<(String, i32), Checkpoint>,
}

impl Checkpoints {
    /// Reads the subscriptions topic of `endpoint`. Blocks.
    pub(crate) fn read(
        clients: &Clients,
        reader: &Reader,
        endpoint: &Name,
    ) -> Result<Self, TransportError> {
        let (topic, mut checkpoints) = (build_subscriptions_name(endpoint), Self::default());
        count_readable_partitions(clients, &topic)?;
        reader.read(&topic, reader.fetch_offset_range(clients, &topic)?, |record| {
            let key = record.key().unwrap_or_default();
            let shared_entry =
                parse_subscription_key(key).map(|key| (key, &mut checkpoints.shared));
            let own_entry = split_key(key, OWN_SEPARATOR).map(|key| (key, &mut checkpoints.own));
            if let Some((key, entries)) = shared_entry.or(own_entry) {
                // If the value is invalid, the partition is read from its beginning, which skips
                // nothing.
                let from_beginning = Checkpoint { offset: 0, time: 0, attached: true };
                match record.payload() {
                    Some(value) => {
                        entries.insert(key, serde_json::from_slice(value).unwrap_or(from_beginning))
                    }
                    None => entries.remove(&key),
                };
            }
            ControlFlow::Continue(())
        })?;
        Ok(checkpoints)
    }

    pub(crate) fn get(&self, partition: &Partition) -> Option<Checkpoint> {
        let entries = if partition.role.is_shared() { &self.shared } else { &self.own };
        entries.get(&(partition.topic.clone(), partition.index)).copied()
    }

    /// Deletes the checkpoints of `topic`. That of partition 0, which denotes the subscription, is
    /// deleted first.
    pub(crate) fn write_tombstones(
        &self,
        clients: &Clients,
        endpoint: &Name,
        topic: &str,
    ) -> Result<Vec<Confirmation>, TransportError> {
        let write_tombstone = |(_, index): &(String, i32)| {
            let key = Some(format!("{topic}{SHARED_SEPARATOR}{index}").into_bytes().into());
            let tombstone = Record { key, ..Record::default() };
            enqueue_record(
                clients,
                &build_subscriptions_name(endpoint),
                Partitioning::First,
                tombstone,
            )
        };
        self.shared
            .keys()
            .filter(|(checkpoint_topic, _)| checkpoint_topic == topic)
            .map(write_tombstone)
            .collect()
    }

    /// The subscribed and attached topics: those with a checkpoint for partition 0.
    pub(crate) fn sources(&self) -> impl Iterator<Item = Source> {
        self.shared.iter().filter(|((_, index), _)| *index == 0).map(|((topic, _), checkpoint)| {
            Source {
                topic: topic.clone(),
                role: if checkpoint.attached { Role::Attached } else { Role::Subscribed },
            }
        })
    }
}

pub(crate) fn parse_subscription_key(key: &[u8]) -> Option<(String, i32)> {
    split_key(key, SHARED_SEPARATOR)
}

fn split_key(key: &[u8], separator: char) -> Option<(String, i32)> {
    let (topic, index) = str::from_utf8(key).ok()?.split_once(separator)?;
    is_topic_name(topic).then_some((topic.to_owned(), index.parse().ok()?))
}

pub(crate) fn write_checkpoint(
    clients: &Clients,
    endpoint: &Name,
    partition: &Partition,
    offset: i64,
    time: SystemTime,
) -> Result<Confirmation, TransportError> {
    let checkpoint = Checkpoint {
        offset,
        time: to_epoch_millis(time),
        attached: partition.role == Role::Attached,
    };
    let value = serde_json::to_vec(&checkpoint).unwrap_or_default();
    let separator = if partition.role.is_shared() { SHARED_SEPARATOR } else { OWN_SEPARATOR };
    let key = format!("{}{separator}{}", partition.topic, partition.index).into_bytes();
    let record = Record { key: Some(key.into()), value: Some(&value), ..Record::default() };
    enqueue_record(clients, &build_subscriptions_name(endpoint), Partitioning::First, record)
}
