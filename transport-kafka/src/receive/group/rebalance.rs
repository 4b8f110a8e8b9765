//! Assigns and revokes partitions.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use rdkafka::{Offset, consumer::Consumer};
use surebus_core::transport::{ErrorKind, TransportError};

use super::member::{Assignment, GroupMember, OwnedPartition};
use crate::{
    client::{
        consumer::{Rebalance, acknowledge_without_partitions},
        offsets::build_partition_list,
        positions::{PartitionPosition, fetch_positions},
    },
    connection::{REQUEST_TIMEOUT, retry_blocking},
    error::build_missing_topic_error,
    names::{Partition, Role},
    receive::delay_mover::run_delay_mover,
    settle::{AssignedPartition, CommitReason, Phase, StopReason},
};

/// How long a running suspect may delay a rebalance. After that, the next owner may run it too.
const SUSPECT_DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// When the receiver is closed, only records that are being moved out of a delay topic can be in
/// flight.
const CLOSE_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

impl GroupMember {
    pub(super) fn apply_pending_rebalance(&mut self) -> Result<(), TransportError> {
        let client = Arc::clone(&self.client);
        let pending = &client.context().listener.pending;
        let Some(rebalance) = pending.lock().take() else { return Ok(()) };
        let result = match &rebalance {
            Rebalance::Assign(indexes) => self.assign(indexes),
            Rebalance::Revoke(indexes) => self.revoke(indexes),
        };
        if result.is_err() {
            pending.lock().get_or_insert(rebalance);
        }
        result
    }

    /// Commits the finished records, and leaves the group immediately.
    pub(super) fn leave_group(&mut self) {
        let (reason, drain_timeout) = match self.consumer_state.stop_reason() {
            Some(StopReason::Dropped) => (CommitReason::Dropped, Duration::ZERO),
            Some(StopReason::Closed) => (CommitReason::Revoked, CLOSE_DRAIN_TIMEOUT),
            Some(StopReason::Failed) | None => (CommitReason::Revoked, self.drain_timeout()),
        };
        self.release_partitions(|_| true, reason, drain_timeout);
        let listener = &self.client.context().listener;
        listener.is_leaving.store(true, Ordering::Relaxed);
        if let Some(rebalance) = listener.pending.lock().take() {
            let _ = acknowledge_without_partitions(&self.client, &rebalance);
        }
        let started_at = Instant::now();
        if self.client.close_queue().is_ok() {
            while !self.client.closed() && started_at.elapsed() < REQUEST_TIMEOUT {
                self.client.poll(Duration::from_millis(2));
            }
        }
    }

    fn drain_timeout(&self) -> Duration {
        self.clients.config.rebalance_drain(self.consumer_state.is_ordered)
    }

    fn input_partition_count(&self) -> i32 {
        self.sources.first().map_or(1, |(_, count)| *count).max(1)
    }

    fn assign(&mut self, indexes: &BTreeSet<i32>) -> Result<(), TransportError> {
        // Members that disagree on the number of partitions would leave some unread.
        self.check_sources()?;
        let all_partitions =
            self.sources.iter().flat_map(|(source, count)| source.partitions(*count));
        let partitions: Vec<_> = all_partitions
            .filter(|partition| indexes.contains(&(partition.index % self.input_partition_count())))
            .collect();
        let positions =
            fetch_positions(&self.clients, &self.client, &self.endpoint, &partitions, None)?;
        let starts = positions.iter().map(|position| Offset::Offset(position.commit_state.offset));
        let starts = build_partition_list(partitions.iter().zip(starts))
            .map_err(|error| self.build_consume_error(&error))?;

        let (mut assigned_partitions, mut gaps) = (Vec::new(), Vec::new());
        for (partition, PartitionPosition { commit_state, end, gap }) in
            partitions.into_iter().zip(positions)
        {
            // This must precede the assignment, or the first records would go to the client's main
            // queue.
            let queue = self.client.split_partition_queue(&partition.topic, partition.index);
            let queue = queue.ok_or_else(|| build_missing_topic_error(&partition.topic))?;
            assigned_partitions.push(AssignedPartition::new(
                partition,
                commit_state,
                end,
                queue,
                Arc::clone(&self.consumer_state),
            ));
            gaps.extend(gap);
        }
        self.client
            .incremental_assign(&starts)
            .map_err(|error| self.build_consume_error(&error))?;
        let owned =
            |assigned| OwnedPartition { assigned, last_commit: None, checkpointed_offset: 0 };
        self.owned.extend(assigned_partitions.iter().cloned().map(owned));
        assigned_partitions.retain(|assigned| !self.start_delay_mover(assigned));
        // The receiver may have been dropped.
        let _ = self.assignments.send(Assignment { partitions: assigned_partitions, gaps });
        self.consumer_state.receiver_notify.notify_one();
        Ok(())
    }

    /// Starts the mover if `assigned` belongs to a delay topic, and returns whether it does.
    fn start_delay_mover(&self, assigned: &Arc<AssignedPartition>) -> bool {
        let Role::Delay(tier) = assigned.partition.role else { return false };
        let mover = run_delay_mover(
            Arc::clone(&self.clients),
            self.endpoint.clone(),
            Arc::clone(assigned),
            tier,
        );
        let consumer_state = Arc::clone(&self.consumer_state);
        self.runtime.spawn(async move { mover.await.map_err(|error| consumer_state.fail(error)) });
        true
    }

    fn revoke(&mut self, indexes: &BTreeSet<i32>) -> Result<(), TransportError> {
        let count = self.input_partition_count();
        let is_revoked = |partition: &Partition| indexes.contains(&(partition.index % count));
        let revoked =
            self.release_partitions(is_revoked, CommitReason::Revoked, self.drain_timeout());
        let revoked = build_partition_list(
            revoked.iter().map(|owned| (&owned.assigned.partition, Offset::Invalid)),
        );
        revoked
            .and_then(|list| self.client.incremental_unassign(&list))
            .map_err(|error| self.build_consume_error(&error))
    }

    /// Waits up to `drain_timeout` for the in-flight records of the selected partitions. Then
    /// revokes those partitions, commits them and returns them.
    fn release_partitions(
        &mut self,
        is_selected: impl Fn(&Partition) -> bool,
        reason: CommitReason,
        drain_timeout: Duration,
    ) -> Vec<OwnedPartition> {
        let selected = self.owned.iter().map(|owned| Arc::clone(&owned.assigned));
        let selected: Vec<_> =
            selected.filter(|assigned| is_selected(&assigned.partition)).collect();
        selected.iter().for_each(|assigned| assigned.advance_phase(Phase::Draining));
        let started_at = Instant::now();
        loop {
            let is_running = self.consumer_state.stop_reason().is_none();
            let is_busy = |assigned: &Arc<AssignedPartition>| {
                let awaits_suspect = is_running && assigned.partition.role == Role::Quarantine;
                let timeout = if awaits_suspect {
                    drain_timeout.max(SUSPECT_DRAIN_TIMEOUT)
                } else {
                    drain_timeout
                };
                assigned.phase() == Phase::Draining
                    && assigned.in_flight_count() > 0
                    && started_at.elapsed() < timeout
            };
            if !selected.iter().any(is_busy) || self.client.assignment_lost() {
                break;
            }
            if let Err(error) = self.poll_events().and_then(|()| self.commit_progress()) {
                self.consumer_state.fail(error);
                break;
            }
            thread::park_timeout(Duration::from_millis(5));
        }
        selected.iter().for_each(|assigned| assigned.advance_phase(Phase::Revoked));
        let mut revoked: Vec<_> =
            self.owned.extract_if(.., |owned| is_selected(&owned.assigned.partition)).collect();
        self.commit_revoked(&mut revoked, reason);
        revoked
    }

    /// Makes the final commit of `partitions`, which are revoked.
    fn commit_revoked(&self, partitions: &mut [OwnedPartition], reason: CommitReason) {
        let mut commit = || retry_blocking(|| self.commit(partitions.iter_mut().collect(), reason));
        let result = match commit() {
            // The first attempt has invalidated some partitions. The others must still be
            // committed.
            Err(error) if error.kind() == ErrorKind::Missing => {
                self.consumer_state.fail(error);
                commit()
            }
            result => result,
        };
        if let Err(error) = result {
            let error = error.to_string();
            tracing::warn!(endpoint = %self.endpoint, ?error, "final commit failed; some messages will be redelivered");
        }
        self.trim_and_checkpoint(partitions);
    }
}
