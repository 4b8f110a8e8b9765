//! Commits the offsets of the owned partitions.

use std::time::{Duration, Instant};

use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{CommitMode, Consumer},
    error::{KafkaResult, RDKafkaErrorCode as Code},
};
use surebus_core::transport::TransportError;

use super::member::{GroupMember, OwnedPartition};
use crate::{
    client::{commit_metadata::MIN_METADATA_BYTES, positions::fetch_commits},
    error::{convert_error, extract_error_code},
    settle::{CommitReason, Phase},
};

/// How often offsets are committed, which bounds the work that is repeated after a crash.
pub(super) const COMMIT_INTERVAL: Duration = Duration::from_millis(100);

/// Kafka expires an offset of a topic that the group does not subscribe to, unless it is committed
/// again.
const OFFSET_RENEWAL_INTERVAL: Duration = Duration::from_secs(30);

/// How long commits may fail, as they do during a rebalance or an outage, before the member stops.
const COMMIT_RETRY_TIMEOUT: Duration = Duration::from_secs(30);

impl GroupMember {
    /// Commits the partitions that have changed, if the commit interval has elapsed or a delivery
    /// is waiting for a commit.
    pub(super) fn commit_progress(&mut self) -> Result<(), TransportError> {
        let is_urgent = self.failing_since.is_none()
            && self.owned.iter().any(|owned| owned.assigned.awaits_commit());
        let interval = if is_urgent { Duration::ZERO } else { COMMIT_INTERVAL };
        if self.committed_at.elapsed() < interval.max(self.clients.config.min_commit_interval) {
            return Ok(());
        }
        self.committed_at = Instant::now();
        let mut owned = std::mem::take(&mut self.owned);
        let is_stale = |owned: &OwnedPartition| {
            owned
                .last_commit
                .is_none_or(|(_, committed_at)| committed_at.elapsed() >= OFFSET_RENEWAL_INTERVAL)
        };
        let is_renewing = owned.iter().any(is_stale);
        let due = owned.iter_mut().filter(|owned| is_renewing || owned.assigned.has_changed());
        let result = self.commit(due.collect(), CommitReason::Periodic);
        self.owned = owned;
        match result {
            Ok(()) => self.failing_since = None,
            Err(error) => {
                let failing_since = self.failing_since.get_or_insert(self.committed_at);
                if !error.is_outage() || failing_since.elapsed() >= COMMIT_RETRY_TIMEOUT {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Invalidates each of `partitions` whose committed offset no longer exists. Kafka deletes the
    /// offsets with their topic, and librdkafka continues from the old position in a new topic of
    /// the same name. Committing that position would skip the records before it.
    pub(super) fn check_offsets<'a>(
        &self,
        partitions: impl Iterator<Item = &'a OwnedPartition>,
    ) -> Result<(), TransportError> {
        let partitions: Vec<_> = partitions
            .filter(|owned| owned.last_commit.is_some())
            .map(|owned| &owned.assigned)
            .collect();
        let queries = partitions.iter().map(|assigned| &assigned.partition);
        let commits = fetch_commits(&self.client, &self.endpoint, queries)?;
        let mut result = Ok(());
        for (assigned, _) in partitions.iter().zip(commits).filter(|(_, commit)| commit.is_none()) {
            assigned.advance_phase(Phase::Invalidated);
            result = Err(TransportError::missing(format!(
                "the committed offset of {} no longer exists; its topic may have been deleted",
                assigned.partition
            )));
        }
        result
    }

    pub(super) fn commit(
        &self,
        mut partitions: Vec<&mut OwnedPartition>,
        reason: CommitReason,
    ) -> Result<(), TransportError> {
        partitions.retain(|owned| owned.assigned.phase() != Phase::Invalidated);
        // Lost partitions have another owner by now, whose commits must not be overwritten.
        if partitions.is_empty() || self.client.assignment_lost() {
            return Ok(());
        }
        self.check_offsets(partitions.iter().map(|owned| &**owned))?;
        let commit_states: Vec<_> =
            partitions.iter().map(|owned| owned.assigned.build_commit_state(reason)).collect();
        let write = || -> KafkaResult<()> {
            let mut list = TopicPartitionList::new();
            for (OwnedPartition { assigned, .. }, (commit_state, _)) in
                partitions.iter().map(|owned| &**owned).zip(&commit_states)
            {
                let mut element =
                    list.add_partition(&assigned.partition.topic, assigned.partition.index);
                element.set_offset(Offset::Offset(commit_state.offset))?;
                element.set_metadata(commit_state.format_metadata(assigned.max_metadata_bytes()));
            }
            self.client.commit(&list, CommitMode::Sync)
        };
        while let Err(error) = write() {
            // A client cannot query the broker's `offset.metadata.max.bytes`.
            let limits = partitions.iter().map(|owned| owned.assigned.max_metadata_bytes());
            let max_bytes = limits.max().unwrap_or(0) / 4;
            if extract_error_code(&error) != Code::OffsetMetadataTooLarge
                || max_bytes < MIN_METADATA_BYTES
            {
                return Err(convert_error(format!("commit for group `{}`", self.endpoint), &error));
            }
            partitions.iter().for_each(|owned| owned.assigned.set_max_metadata_bytes(max_bytes));
        }
        for (owned, (commit_state, version)) in partitions.into_iter().zip(commit_states) {
            owned.assigned.confirm_commit(version, commit_state.offset);
            owned.last_commit = Some((commit_state.offset, Instant::now()));
        }
        self.consumer_state.receiver_notify.notify_one();
        Ok(())
    }
}
