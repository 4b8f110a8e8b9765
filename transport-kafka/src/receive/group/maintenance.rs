//! A member's periodic maintenance: detects changed topics, writes checkpoints and trims finished
//! records.

use std::{
    sync::Once,
    time::{Duration, SystemTime},
};

use rdkafka::{Offset, consumer::Consumer};
use surebus_core::transport::{ErrorKind, TransportError};

use super::member::{GroupMember, OwnedPartition};
use crate::{
    client::{
        admin_requests::build_admin_options, checkpoints::write_checkpoint,
        offsets::build_partition_list, propagation::confirm_partition_count,
    },
    error::{build_missing_topic_error, convert_error},
    names::Partition,
    settle::Phase,
};

/// The member commits nothing while it waits for this check.
const CREATION_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

impl GroupMember {
    pub(super) fn run_maintenance(&mut self) -> Result<(), TransportError> {
        if let Err(error) = self.check_sources() {
            return if error.is_outage() { Ok(()) } else { Err(error) };
        }
        for OwnedPartition { assigned, .. } in
            self.owned.iter().filter(|owned| owned.assigned.partition.role.is_handler_input())
        {
            let Partition { topic, index, .. } = &assigned.partition;
            assigned.skip_transaction_markers(|| {
                let positions = self.client.position().ok()?;
                positions.find_partition(topic, *index)?.offset().to_raw()
            });
        }
        self.consumer_state.receiver_notify.notify_one();
        if let Err(error) = self.check_offsets(self.owned.iter()) {
            return if error.is_outage() { Ok(()) } else { Err(error) };
        }
        let mut owned = std::mem::take(&mut self.owned);
        self.trim_and_checkpoint(&mut owned);
        self.owned = owned;
        Ok(())
    }

    /// Fails if a topic was deleted or given more partitions, so that the bus opens a new receiver.
    pub(super) fn check_sources(&self) -> Result<(), TransportError> {
        let mut result = Ok(());
        for (source, expected) in &self.sources {
            let (topic, actual) =
                (&source.topic, confirm_partition_count(&self.clients, &source.topic)?);
            if actual.is_none_or(|actual| actual < *expected) {
                let partitions =
                    self.owned.iter().filter(|owned| owned.assigned.partition.topic == *topic);
                partitions.for_each(|owned| owned.assigned.advance_phase(Phase::Invalidated));
                result = Err(build_missing_topic_error(topic));
            } else if actual != Some(*expected) {
                let cause = format!("topic `{topic}` has new partitions, so the consumer restarts");
                result = result.and(Err(TransportError::missing(cause)));
            }
        }
        result
    }

    /// Returns the partitions whose offsets refer to the current topic, and fails the member if a
    /// topic was recreated. A commit that was in flight during the recreation hides it from
    /// [`Self::check_offsets`].
    fn select_verified_partitions<'a>(
        &self,
        partitions: &'a mut [OwnedPartition],
    ) -> Vec<&'a mut OwnedPartition> {
        let partitions =
            partitions.iter_mut().filter(|owned| owned.assigned.phase() != Phase::Invalidated);
        let (with_creation_time, mut verified): (Vec<_>, Vec<_>) =
            partitions.partition(|owned| owned.assigned.created_before().is_some());
        if with_creation_time.is_empty() {
            return verified;
        }
        let times = with_creation_time.iter().map(|owned| {
            (
                &owned.assigned.partition,
                Offset::Offset(owned.assigned.created_before().unwrap_or(0)),
            )
        });
        let query = |times| self.client.offsets_for_times(times, CREATION_CHECK_TIMEOUT);
        let Ok(results) = build_partition_list(times).and_then(query) else { return verified };
        for (owned, result) in with_creation_time.into_iter().zip(results.elements()) {
            match result.error().map(|()| result.offset()) {
                Ok(Offset::Offset(0)) => {
                    owned.assigned.advance_phase(Phase::Invalidated);
                    let cause = format!("{} was deleted and recreated", owned.assigned.partition);
                    self.consumer_state.fail(TransportError::missing(cause));
                }
                Ok(_) => verified.push(owned),
                Err(_) => {}
            }
        }
        verified
    }

    /// Writes the committed offsets as checkpoints, and trims the endpoint's own topics up to them.
    pub(super) fn trim_and_checkpoint(&self, partitions: &mut [OwnedPartition]) {
        let mut trim_offsets = Vec::new();
        for OwnedPartition { assigned, last_commit, checkpointed_offset } in
            self.select_verified_partitions(partitions)
        {
            let Some((offset, committed_at)) =
                last_commit.filter(|(offset, _)| offset > checkpointed_offset)
            else {
                continue;
            };
            *checkpointed_offset = offset;
            // The topic may have been recreated since the commit. With a later time, its first
            // records would be treated as handled.
            let time = SystemTime::now() - committed_at.elapsed();
            // If this write fails, the previous checkpoint still applies.
            drop(write_checkpoint(
                &self.clients,
                &self.endpoint,
                &assigned.partition,
                offset,
                time,
            ));
            if assigned.partition.role.is_shared() {
                continue;
            }
            if self.clients.trimmable_topics.read().contains(&assigned.partition.topic) {
                trim_offsets.push((&assigned.partition, Offset::Offset(offset)));
            } else {
                warn_not_trimmed(&format!(
                    "this account cannot read the override retention.ms=-1 of topic `{}`, which \
                     marks it as the endpoint's",
                    assigned.partition.topic
                ));
            }
        }
        let Some(trim_offsets) =
            build_partition_list(trim_offsets).ok().filter(|list| list.count() > 0)
        else {
            return;
        };
        let Ok(Some(admin)) = self.clients.admin() else {
            return warn_not_trimmed("no admin client is available");
        };
        let request = admin.delete_records(&trim_offsets, &build_admin_options());
        self.runtime.spawn(async move {
            let _admin = admin;
            let result = request
                .await
                .and_then(|list| list.elements().iter().try_for_each(|element| element.error()));
            // After any other error, trimming is retried after the next commit.
            let error = result.err().map(|error| convert_error("delete records", &error));
            if let Some(refusal) = error.filter(|error| error.kind() == ErrorKind::Refused) {
                warn_not_trimmed(&refusal.to_string());
            }
        });
    }
}

fn warn_not_trimmed(cause: &str) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            ?cause,
            "finished records are not trimmed, so the endpoints' topics will grow"
        );
    });
}
