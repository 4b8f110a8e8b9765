//! What the group member commits for an assigned partition, and when.

use surebus_core::transport::SendOutcome;

use super::{offset_tracker::CommitReason, partition::AssignedPartition};
use crate::client::commit_metadata::CommitState;

impl AssignedPartition {
    pub(crate) fn awaits_commit(&self) -> bool {
        let state = self.state.lock();
        state.committed_version < state.required_commit_version
    }

    pub(crate) fn has_changed(&self) -> bool {
        let state = self.state.lock();
        state.committed_version < state.version
    }

    /// Returns the state to commit, and the version to pass to
    /// [`confirm_commit`](Self::confirm_commit).
    pub(crate) fn build_commit_state(&self, reason: CommitReason) -> (CommitState, u64) {
        let state = self.state.lock();
        let created_before = state.created_before;
        (CommitState { created_before, ..state.tracker.build_commit_state(reason) }, state.version)
    }

    pub(crate) fn created_before(&self) -> Option<i64> {
        self.state.lock().created_before
    }

    pub(crate) fn max_metadata_bytes(&self) -> usize {
        self.state.lock().max_metadata_bytes
    }

    pub(crate) fn set_max_metadata_bytes(&self, max_bytes: usize) {
        self.state.lock().max_metadata_bytes = max_bytes;
    }

    /// Records a successful commit. Its metadata may be truncated, so only the records before
    /// `offset` are certain to be committed.
    pub(crate) fn confirm_commit(&self, version: u64, offset: i64) {
        let mut state = self.state.lock();
        state.committed_version = version;
        for (_, watcher) in
            state.watchers.extract_if(.., |(watched_offset, _)| *watched_offset < offset)
        {
            watcher.resolve(Ok(SendOutcome::Stored));
        }
    }
}
