//! The state of a group member, and the polling of its client.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rdkafka::{Message, error::KafkaError};
use surebus_core::transport::{Name, TransportError};
use tokio::{runtime::Handle, sync::mpsc};

use crate::{
    client::consumer::KafkaConsumer,
    connection::Clients,
    error::{build_missing_topic_error, convert_error, is_transient},
    names::Source,
    settle::{AssignedPartition, ConsumerState},
};

pub(crate) struct GroupMember {
    pub(super) clients: Arc<Clients>,
    pub(super) endpoint: Name,
    pub(super) consumer_state: Arc<ConsumerState>,
    pub(super) assignments: mpsc::UnboundedSender<Assignment>,
    pub(super) runtime: Handle,
    pub(super) client: Arc<KafkaConsumer>,
    /// Each topic that the member reads, with its partition count. The input topic is first.
    pub(super) sources: Vec<(Source, i32)>,
    pub(super) owned: Vec<OwnedPartition>,
    pub(super) committed_at: Instant,
    /// The time of the first of the consecutive failed commits, if the last commit failed.
    pub(super) failing_since: Option<Instant>,
}

pub(super) struct OwnedPartition {
    pub(super) assigned: Arc<AssignedPartition>,
    /// The offset and the time of this member's last commit.
    pub(super) last_commit: Option<(i64, Instant)>,
    /// The offset of the last checkpoint, up to which trimming was also requested.
    pub(super) checkpointed_offset: i64,
}

/// The partitions that one rebalance adds to the receiver.
pub(crate) struct Assignment {
    pub(crate) partitions: Vec<Arc<AssignedPartition>>,
    /// Descriptions of the pending records that Kafka has deleted.
    pub(crate) gaps: Vec<String>,
}

impl GroupMember {
    /// Runs the client's callbacks, and fails on an error that is not transient.
    pub(super) fn poll_events(&self) -> Result<(), TransportError> {
        // `poll` returns `None` both after running a callback and for an empty queue.
        for _ in 0..64 {
            let error = match self.client.poll(Duration::ZERO) {
                None => continue,
                Some(Err(error)) => error,
                // librdkafka has replaced the partition's queue. Continuing would skip the record.
                Some(Ok(record)) => return Err(build_missing_topic_error(record.topic())),
            };
            // The assignment may still be valid after an outage.
            if !is_transient(&error) {
                return Err(self.build_consume_error(&error));
            }
        }
        Ok(())
    }

    pub(super) fn build_consume_error(&self, error: &KafkaError) -> TransportError {
        convert_error(format!("consume as group `{}`", self.endpoint), error)
    }
}
