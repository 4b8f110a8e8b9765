//! Determines the offset from which an endpoint's group continues in each partition. Every call
//! blocks.

use std::time::SystemTime;

use rdkafka::{Offset, consumer::Consumer};
use surebus_core::transport::{Name, TransportError};

use super::{
    checkpoints::Checkpoints,
    commit_metadata::CommitState,
    consumer::KafkaConsumer,
    offsets::{build_partition_list, fetch_bounds, fetch_offsets},
    reader::Reader,
};
use crate::{
    connection::{Clients, REQUEST_TIMEOUT, retry_blocking},
    error::convert_error,
    mapping::to_epoch_millis,
    names::Partition,
};

pub(crate) struct PartitionPosition {
    pub(crate) commit_state: CommitState,
    /// The offset after the partition's last record.
    pub(crate) end: i64,
    /// A description of the pending records that Kafka has deleted, if any.
    pub(crate) gap: Option<String>,
}

/// The group's last commit for each partition, if Kafka still has it.
pub(crate) fn fetch_commits<'a>(
    client: &KafkaConsumer,
    endpoint: &Name,
    partitions: impl Iterator<Item = &'a Partition>,
) -> Result<Vec<Option<CommitState>>, TransportError> {
    let read_error =
        |error| convert_error(format!("read the offsets of group `{endpoint}`"), &error);
    let request = build_partition_list(partitions.map(|partition| (partition, Offset::Invalid)))
        .map_err(read_error)?;
    if request.count() == 0 {
        return Ok(Vec::new());
    }
    let response = client.committed_offsets(request, REQUEST_TIMEOUT).map_err(read_error)?;
    let mut commit_states = Vec::new();
    for element in response.elements() {
        element.error().map_err(read_error)?;
        let offset = element.offset().to_raw().filter(|offset| *offset >= 0);
        commit_states.push(offset.map(|offset| CommitState::parse(offset, element.metadata())));
    }
    Ok(commit_states)
}

/// The position in each partition: its commit, or else its checkpoint, or else its beginning.
pub(crate) fn fetch_positions(
    clients: &Clients,
    client: &KafkaConsumer,
    endpoint: &Name,
    partitions: &[Partition],
    checkpoints: Option<Checkpoints>,
) -> Result<Vec<PartitionPosition>, TransportError> {
    let mut commit_states = retry_blocking(|| fetch_commits(client, endpoint, partitions.iter()))?;
    let starts = fetch_bounds(client, partitions, Offset::Beginning)?;
    let ends = fetch_bounds(client, partitions, Offset::End)?;

    // An empty trimmed topic needs no checkpoint, but an empty shared topic may have lost unread
    // records.
    let needs_checkpoint = |index: &usize| {
        let min_end = if partitions[*index].role.is_shared() { 0 } else { starts[*index] };
        commit_states[*index].is_none() && ends[*index] > min_end
    };
    let indexes: Vec<_> = (0..partitions.len()).filter(needs_checkpoint).collect();
    if !indexes.is_empty() {
        let read_checkpoints =
            || Checkpoints::read(clients, &Reader::open(clients, endpoint)?, endpoint);
        let checkpoints = checkpoints.map_or_else(read_checkpoints, Ok)?;
        let get_checkpoint = |index: usize| Some((index, checkpoints.get(&partitions[index])?));
        let checkpointed: Vec<_> = indexes.into_iter().filter_map(get_checkpoint).collect();
        // The offsets of a recreated topic restart at zero, so only timestamps can identify its new
        // records.
        let times = checkpointed.iter().map(|(index, checkpoint)| {
            (&partitions[*index], Offset::Offset(checkpoint.time.max(0).saturating_add(1)))
        });
        for (&(index, checkpoint), first_newer) in
            checkpointed.iter().zip(fetch_offsets(client, times)?)
        {
            // Trimming may have passed a checkpoint, and deletes only finished records.
            let min_offset = if partitions[index].role.is_shared() { 0 } else { starts[index] };
            let offset = checkpoint.offset.min(first_newer.unwrap_or(i64::MAX)).max(min_offset);
            commit_states[index] = Some(CommitState::from_offset(offset));
        }
    }

    let commit_states = commit_states.into_iter().zip(&starts);
    let mut commit_states: Vec<_> = commit_states
        .map(|(commit_state, start)| commit_state.unwrap_or(CommitState::from_offset(*start)))
        .collect();
    let recreated = check_creation_times(client, partitions, &ends, &mut commit_states)?;
    let build_position = |(index, commit_state): (usize, CommitState)| {
        let (partition, start, end) = (&partitions[index], starts[index], ends[index]);
        let offset = commit_state.offset;
        let gap = if recreated[index] || offset > end {
            format!(
                "{partition} was truncated or recreated after endpoint `{endpoint}` had reached \
                 offset {offset}; it ends at offset {end}, and is read again from its beginning"
            )
        } else if offset < start {
            let last = start - 1;
            format!(
                "offsets {offset} to {last} of {partition} were deleted before endpoint `{endpoint}` \
                 had handled them; give the topic a longer retention"
            )
        } else {
            return PartitionPosition { commit_state, end, gap: None };
        };
        let created_before = commit_state.created_before.filter(|_| !recreated[index]);
        PartitionPosition {
            commit_state: CommitState { created_before, ..CommitState::from_offset(start) },
            end,
            gap: Some(gap),
        }
    };
    Ok(commit_states.into_iter().enumerate().map(build_position).collect())
}

/// Returns for each partition whether it was recreated after its [`CommitState::created_before`], and sets
/// that time where it is unknown.
fn check_creation_times(
    client: &KafkaConsumer,
    partitions: &[Partition],
    ends: &[i64],
    commit_states: &mut [CommitState],
) -> Result<Vec<bool>, TransportError> {
    let now = to_epoch_millis(SystemTime::now()).saturating_add(1);
    // A partition that once had a record, and whose end offset is now 0, was recreated.
    let mut recreated: Vec<_> =
        commit_states.iter().map(|commit_state| commit_state.created_before.is_some()).collect();
    let non_empty = (0..partitions.len()).filter(|index| ends[*index] > 0);
    let times: Vec<_> = non_empty
        .map(|index| (index, commit_states[index].created_before.unwrap_or(now)))
        .collect();
    let queries = times.iter().map(|(index, time)| (&partitions[*index], Offset::Offset(*time)));
    for (&(index, time), first_newer) in times.iter().zip(fetch_offsets(client, queries)?) {
        if first_newer != Some(0) {
            (recreated[index], commit_states[index].created_before) = (false, Some(time));
        }
    }
    Ok(recreated)
}
