//! Tracks each assigned partition's records from fetch to commit.

mod commit;
mod consumer_state;
mod deliver;
mod fetch;
mod offset_tracker;
mod partition;
mod partition_queue;
mod settler;

pub(crate) use consumer_state::{ConsumerState, MemberEvent, StopReason};
pub(crate) use offset_tracker::CommitReason;
#[cfg(test)]
pub(crate) use offset_tracker::OffsetTracker;
pub(crate) use partition::{AssignedPartition, Phase};
pub(crate) use partition_queue::FetchedRecord;
