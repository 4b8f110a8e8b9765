//! The consumer client, and its rebalance callback.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use rdkafka::{
    TopicPartitionList,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::KafkaResult,
    types::RDKafkaRespErr,
};
use surebus_core::transport::TransportError;

use crate::{
    config::Purpose,
    connection::{ClientCallbacks, Clients, ErrorListener, create_client},
};

pub(crate) type KafkaConsumer = BaseConsumer<ClientCallbacks<RebalanceListener>>;

pub(crate) fn create_consumer(
    clients: &Clients,
    purpose: Purpose<'_>,
) -> Result<KafkaConsumer, TransportError> {
    let client: KafkaConsumer =
        create_client(&clients.config.connection, purpose, RebalanceListener::default())?;
    if clients.config.connection.uses_tokens() {
        // The client requests its first token through an event, and connects only after that is
        // polled.
        client.poll(Duration::from_millis(10));
    }
    Ok(client)
}

/// The indexes of the input topic's partitions that the group assigns or revokes.
#[derive(Clone)]
pub(crate) enum Rebalance {
    Assign(BTreeSet<i32>),
    Revoke(BTreeSet<i32>),
}

/// Stores a rebalance for the member to apply outside the callback. librdkafka waits until the
/// rebalance is acknowledged.
#[derive(Default)]
pub(crate) struct RebalanceListener {
    pub(crate) pending: Mutex<Option<Rebalance>>,
    pub(crate) is_leaving: AtomicBool,
}

impl ErrorListener for RebalanceListener {}

impl ConsumerContext for ClientCallbacks<RebalanceListener> {
    fn rebalance(
        &self,
        client: &KafkaConsumer,
        event: RDKafkaRespErr,
        partition_list: &mut TopicPartitionList,
    ) {
        let indexes = partition_list.elements().iter().map(|element| element.partition()).collect();
        let rebalance = match event {
            RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS => Rebalance::Assign(indexes),
            _ => Rebalance::Revoke(indexes),
        };
        if self.listener.is_leaving.load(Ordering::Relaxed) {
            let _ = acknowledge_without_partitions(client, &rebalance);
        } else {
            *self.listener.pending.lock() = Some(rebalance);
        }
    }
}

/// Acknowledges `rebalance` for a member that is leaving: accepts no partition, or unassigns all of
/// them.
pub(crate) fn acknowledge_without_partitions(
    client: &KafkaConsumer,
    rebalance: &Rebalance,
) -> KafkaResult<()> {
    match rebalance {
        Rebalance::Assign(_) => client.incremental_assign(&TopicPartitionList::new()),
        Rebalance::Revoke(_) => client.incremental_unassign(&client.assignment()?),
    }
}
