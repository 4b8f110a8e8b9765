//! Reads an assigned partition's records into its offset tracker.

use std::time::SystemTime;

use rdkafka::error::RDKafkaErrorCode as Code;
use surebus_core::transport::{ErrorKind, TransportError};

use super::{
    partition::{AssignedPartition, Phase},
    partition_queue::FetchedRecord,
};
use crate::{
    error::{convert_error, extract_error_code},
    mapping::to_epoch_millis,
};

impl AssignedPartition {
    /// Reads up to `max_count` unfinished records in order, and does not mark them as in flight.
    /// Stops once their bodies total `max_bytes`.
    pub(crate) fn fetch(&self, max_count: usize, max_bytes: usize) -> Vec<FetchedRecord> {
        if max_count == 0 || !self.reader.may_have_records() {
            return Vec::new();
        }
        let mut reader = self.reader.lock();
        let capacity = {
            let tracker = &self.state.lock().tracker;
            self.consumer_state.max_ahead - (tracker.next_offset() - tracker.finished_offset())
        };
        let (mut fetched, read_error) =
            reader.read(max_count.min(capacity.try_into().unwrap_or(0)), max_bytes);
        let (mut state, read_count) = (self.state.lock(), fetched.len());
        state.version += u64::from(read_count > 0);
        if let Some(first) = fetched.first().filter(|record| record.offset == 0) {
            let time = to_epoch_millis(SystemTime::now()).max(first.timestamp.unwrap_or(0));
            state.created_before.get_or_insert(time.saturating_add(1));
        }
        fetched.retain(|record| state.tracker.track(record.offset));
        if fetched.len() < read_count {
            // A previous owner had finished some of these records, and the queue may hold more.
            self.data_notify.notify_one();
        }
        drop((state, reader));
        if let Some(error) = read_error {
            self.fail(
                convert_error(format!("read {}", self.partition), &error),
                extract_error_code(&error),
            );
        }
        fetched
    }

    /// Whether a record is buffered or staged, or one before `end_offset` is still unread.
    pub(crate) fn has_more_before(&self, end_offset: i64) -> bool {
        let fetch_count = usize::from(self.state.lock().buffered.is_empty());
        let fetched = self.fetch(fetch_count, usize::MAX);
        let mut state = self.state.lock();
        state.buffered.extend(fetched.into_iter().map(|record| (record.offset, record.envelope)));
        let has_buffered = !state.buffered.is_empty() || !state.staged.is_empty();
        state.phase == Phase::Active && (has_buffered || state.tracker.next_offset() < end_offset)
    }

    /// Advances to the client's `position`. Transaction markers occupy offsets, and are never
    /// delivered.
    pub(crate) fn skip_transaction_markers(&self, position: impl FnOnce() -> Option<i64>) {
        let _reader_guard = self.reader.lock();
        if let Some(offset) =
            position().filter(|offset| *offset > self.state.lock().tracker.next_offset())
        {
            self.update_state(|state| state.tracker.skip_to(offset));
        }
    }

    fn fail(&self, error: TransportError, code: Code) {
        if code == Code::AutoOffsetReset || error.kind() == ErrorKind::Missing {
            self.advance_phase(Phase::Invalidated);
        }
        self.consumer_state.fail(error);
    }
}
