//! The content of a commit: the offset, and in the metadata the status of the records after it.
//!
//! The format of the metadata is `surebus:1 <offset> <open|closed> [-<time>d] <run>…`. `open` means
//! that the owner was active, and `closed` that it had released the partition. The run `120d` is
//! 120 finished offsets, and `3x1` is 3 unfinished offsets with 1 prior delivery each. The time is
//! [`CommitState::created_before`], written as a run of negative length, which covers no offset.

const FORMAT_PREFIX: &str = "surebus:1";

/// The default of a broker's `offset.metadata.max.bytes`.
pub(crate) const MAX_METADATA_BYTES: usize = 4096;

/// Enough for everything except the runs.
pub(crate) const MIN_METADATA_BYTES: usize = 64;

/// How many offsets past its last commit an owner is assumed to have read before it crashed.
const MAX_UNRECORDED_OFFSETS: i64 = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OffsetStatus {
    Finished,
    /// The value is the number of deliveries that ended in a crash or a release.
    Unfinished(u32),
}

/// Consecutive offsets with the same status, from the end of the previous run up to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) end: i64,
    pub(crate) status: OffsetStatus,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CommitState {
    /// Every record before this offset is finished.
    pub(crate) offset: i64,
    /// Whether the owner was still consuming. If the next owner reads `true`, the previous one
    /// crashed.
    pub(crate) is_owner_active: bool,
    pub(crate) runs: Vec<Run>,
    /// A time, in milliseconds since the Unix epoch, that is later than the record at offset 0.
    ///
    /// A commit identifies its topic by name and not by id, so it can be applied to a recreated
    /// topic. The first record of such a topic is not older than this time.
    pub(crate) created_before: Option<i64>,
}

impl CommitState {
    pub(crate) fn from_offset(offset: i64) -> Self {
        Self { offset, is_owner_active: false, runs: Vec::new(), created_before: None }
    }

    /// Ignores `metadata` that has another format, or that was written for another offset.
    pub(crate) fn parse(offset: i64, metadata: &str) -> Self {
        let try_parse = || {
            let mut words =
                metadata.strip_prefix(&format!("{FORMAT_PREFIX} {offset} "))?.split(' ');
            let mut commit_state =
                Self { is_owner_active: words.next()? == "open", ..Self::from_offset(offset) };
            for word in words {
                let (length, status) = match word.split_once('x') {
                    Some((length, prior_deliveries)) => {
                        (length, OffsetStatus::Unfinished(prior_deliveries.parse().ok()?))
                    }
                    None => (word.strip_suffix('d')?, OffsetStatus::Finished),
                };
                match length.parse::<i64>().ok()? {
                    length @ 0.. => commit_state
                        .push_run(commit_state.end_offset().checked_add(length)?, status),
                    negated_time => commit_state.created_before = negated_time.checked_neg(),
                }
            }
            Some(commit_state)
        };
        try_parse().unwrap_or(Self::from_offset(offset))
    }

    #[cfg(test)]
    pub(crate) fn default_metadata(&self) -> String {
        self.format_metadata(MAX_METADATA_BYTES)
    }

    /// Runs that do not fit in `max_bytes` are left out, and their records are then delivered again.
    pub(crate) fn format_metadata(&self, max_bytes: usize) -> String {
        let state = if self.is_owner_active { "open" } else { "closed" };
        let mut text = format!("{FORMAT_PREFIX} {} {state}", self.offset);
        let time = self.created_before.map(|time| format!(" -{time}d"));
        let runs = self.run_lengths().map(|(length, status)| match status {
            OffsetStatus::Finished => format!(" {length}d"),
            OffsetStatus::Unfinished(prior_deliveries) => format!(" {length}x{prior_deliveries}"),
        });
        for word in time.into_iter().chain(runs) {
            if text.len() + word.len() > max_bytes {
                break;
            }
            text.push_str(&word);
        }
        text
    }

    /// Sets `status` for the offsets from the end of the last run up to `end`.
    pub(crate) fn push_run(&mut self, end: i64, status: OffsetStatus) {
        if end <= self.end_offset() {
            return;
        }
        match self.runs.last_mut() {
            Some(last) if last.status == status => last.end = end,
            _ => self.runs.push(Run { end, status }),
        }
    }

    /// Counts a first delivery for every record that a crashed owner may have had in flight without
    /// committing it.
    ///
    /// It never counts a second: a record with a prior delivery is committed before it is delivered
    /// again.
    pub(crate) fn apply_unclean_shutdown(self, partition_end: i64) -> Self {
        let mut updated = Self::from_offset(self.offset);
        for Run { end, status } in self.runs {
            updated.push_run(
                end,
                if status == OffsetStatus::Unfinished(0) {
                    OffsetStatus::Unfinished(1)
                } else {
                    status
                },
            );
        }
        updated.push_run(
            partition_end.min(updated.end_offset().saturating_add(MAX_UNRECORDED_OFFSETS)),
            OffsetStatus::Unfinished(1),
        );
        updated
    }

    pub(crate) fn count_unfinished_before(&self, end: i64) -> u64 {
        let finished = self.run_lengths().filter(|(_, status)| *status == OffsetStatus::Finished);
        let finished: i64 = finished.map(|(length, _)| length).sum();
        (end - self.offset - finished).try_into().unwrap_or(0)
    }

    fn end_offset(&self) -> i64 {
        self.runs.last().map_or(self.offset, |run| run.end)
    }

    fn run_lengths(&self) -> impl Iterator<Item = (i64, OffsetStatus)> {
        let starts = [self.offset].into_iter().chain(self.runs.iter().map(|run| run.end));
        starts.zip(&self.runs).map(|(start, run)| (run.end - start, run.status))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_of_the_metadata_is_frozen() {
        let text = "surebus:1 40 open 3x1 120d 2x0";
        let commit_state = CommitState::parse(40, text);
        let runs = [
            (43, OffsetStatus::Unfinished(1)),
            (163, OffsetStatus::Finished),
            (165, OffsetStatus::Unfinished(0)),
        ];
        assert_eq!(commit_state.runs, runs.map(|(end, status)| Run { end, status }));
        assert_eq!(
            (commit_state.default_metadata().as_str(), commit_state.count_unfinished_before(170)),
            (text, 10)
        );
        assert_eq!(
            commit_state.apply_unclean_shutdown(170).default_metadata(),
            "surebus:1 40 closed 3x1 120d 7x1"
        );
    }

    #[test]
    fn the_creation_time_is_a_run_that_marks_no_offset() {
        let text = "surebus:1 40 open -1799000000000d 3x1 120d";
        let commit_state = CommitState::parse(40, text);
        assert_eq!(commit_state.created_before, Some(1_799_000_000_000));
        assert_eq!(commit_state.runs, CommitState::parse(40, "surebus:1 40 open 3x1 120d").runs);
        assert_eq!(commit_state.default_metadata(), text);
    }

    #[test]
    fn metadata_of_another_client_or_offset_skips_nothing() {
        let too_long = format!("surebus:1 40 open {}d", i64::MAX);
        for text in ["", "{}", "surebus:1 4 open 9d", "surebus:1 40 open 9d ?", &too_long] {
            assert_eq!(CommitState::parse(40, text), CommitState::from_offset(40), "{text}");
        }
    }

    #[test]
    fn metadata_with_many_runs_is_truncated_to_the_size_limit() {
        let mut commit_state = CommitState::from_offset(0);
        (1..10_000).for_each(|offset| {
            commit_state.push_run(
                offset,
                [OffsetStatus::Finished, OffsetStatus::Unfinished(0)][offset as usize % 2],
            )
        });
        let text = commit_state.default_metadata();
        let parsed_runs = CommitState::parse(0, &text).runs;
        assert!(
            text.len() <= 4096
                && parsed_runs.len() > 1000
                && commit_state.runs.starts_with(&parsed_runs)
        );
    }
}
