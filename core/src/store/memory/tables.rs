//! The data of a [`MemoryStore`](super::MemoryStore).

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use bytes::Bytes;
use tokio::time::Instant;

use crate::{
    message::generate_owner_id,
    store::{
        inbox::InboxKey,
        outbox::{FailedRows, NewRow, OutboxRecord, RowFailure, RowId},
    },
};

#[derive(Default)]
pub(super) struct Tables {
    pub(super) inbox: HashMap<InboxKey, Entry>,
    pub(super) outboxes: BTreeMap<String, Table>,
    pub(super) last_sequence: i64,
    pub(super) is_down: bool,
}

/// The inbox record of one key.
pub(super) enum Entry {
    Leased { owner: i64, expires: Instant },
    Done { expires: Instant, response: Option<Bytes> },
    InTransaction,
}

/// The rows of one bus.
#[derive(Default)]
pub(super) struct Table {
    pub(super) unsent: BTreeMap<RowId, Row>,
    /// The time at which each sent row was sent.
    pub(super) sent: VecDeque<Instant>,
    /// The failed row that blocks each key.
    pub(super) failed: HashMap<String, RowId>,
    pub(super) lease: Option<(i64, Instant)>,
    pub(super) broker: Option<String>,
}

pub(super) struct Row {
    pub(super) record: OutboxRecord,
    pub(super) ticket: Option<i64>,
    pub(super) is_scheduled: bool,
    pub(super) first_due: Instant,
    /// `None` if it is dead.
    pub(super) due: Option<Instant>,
    pub(super) failure: Option<RowFailure>,
}

impl Row {
    pub(super) fn ordering_key(&self) -> Option<&String> {
        self.record.key.as_ref().filter(|_| !self.is_scheduled)
    }

    /// Whether its last attempt failed, and no operator has retried it since.
    pub(super) fn awaits_retry(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.retry_in.is_some())
    }
}

impl Tables {
    pub(super) fn insert_row(&mut self, bus: String, NewRow { record, delay, ticket }: NewRow) {
        let (first_due, is_scheduled) = (Instant::now() + delay, !delay.is_zero());
        let row =
            Row { record, ticket, is_scheduled, first_due, due: Some(first_due), failure: None };
        self.last_sequence += 1;
        let id = RowId { sequence: self.last_sequence, fingerprint: generate_owner_id() };
        self.outboxes.entry(bus).or_default().unsent.insert(id, row);
    }
}

impl Table {
    pub(super) fn is_blocked(&self, id: RowId, row: &Row) -> bool {
        let failed = row.ordering_key().and_then(|key| self.failed.get(key));
        failed.is_some_and(|&failed| failed != id)
    }

    /// The rows that are ready or will become ready, each with its due time.
    pub(super) fn list_sendable_rows(
        &self,
        except: &[RowId],
    ) -> impl Iterator<Item = (RowId, &Row, Instant)> {
        let except: HashSet<_> = except.iter().copied().collect();
        self.unsent
            .iter()
            .filter(move |&(id, row)| !except.contains(id) && !self.is_blocked(*id, row))
            .filter_map(|(&id, row)| Some((id, row, row.due?)))
    }

    pub(super) fn remove(&mut self, id: RowId) -> bool {
        let Some(row) = self.unsent.remove(&id) else { return false };
        if let Some(key) = row.ordering_key()
            && !self.is_blocked(id, &row)
        {
            self.failed.remove(key);
        }
        true
    }

    pub(super) fn find_dead_row(&mut self, id: RowId) -> Option<&mut Row> {
        self.unsent.get_mut(&id).filter(|row| row.due.is_none())
    }

    pub(super) fn summarize_rows(&self, predicate: impl Fn(&Row) -> bool) -> Option<FailedRows> {
        let mut rows = self.unsent.values().filter(|row| predicate(row));
        let first = rows.next()?;
        Some(FailedRows {
            count: FailedRows::MAX_COUNT.min(1 + rows.count() as u64),
            destination: first.record.destination.clone(),
            blocked_key: first.ordering_key().cloned(),
            error: first.failure.as_ref()?.error.clone(),
        })
    }
}
