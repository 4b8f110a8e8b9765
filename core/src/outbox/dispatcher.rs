//! Sends the rows that the relay has read, and collects their results.
//!
//! Rows of different keys are sent concurrently. The next row of a key is sent only when the
//! previous one is confirmed, because a broker can refuse one message and accept the next.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::definition::OutboxOptions;
use crate::{
    capability::Capability,
    message::truncate_text,
    observe::OutboxMetrics,
    policy::Redelivery,
    runtime::{Supervisor, TaskGroup},
    send::Producer,
    store::{DueRow, ReadLimit, RowFailure, RowId},
    transport::{Outgoing, Receipt, Unfinished},
};

/// The size at which one read from the store takes no further row.
const MAX_READ_BYTES: usize = 16 << 20;
/// The maximum size that one row counts for, so that a few large, slow rows do not block the
/// others.
const MAX_COUNTED_ROW_BYTES: usize = MAX_READ_BYTES / 4;
/// The maximum number of rows of one key that are sent before their results are recorded.
const MAX_KEY_BATCH_ROWS: usize = 32;
/// The minimum delay before a row is retried after an outage.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_ERROR_BYTES: usize = 4096;

pub(super) struct RowDispatcher {
    sender: Arc<RowSender>,
    cancellation: CancellationToken,
    tasks: TaskGroup<KeyBatch>,
    /// For each key, the rows that wait for its running batch.
    queues_by_key: HashMap<String, VecDeque<DueRow>>,
    /// The counted size of every row that is in a batch or a queue, by its id.
    row_sizes: HashMap<RowId, usize>,
    bytes: usize,
    /// Whether rows were dropped unsent, and must be read again.
    pub(super) has_dropped_rows: bool,
    pub(super) sent: Vec<RowId>,
    pub(super) failures: Vec<RowFailure>,
}

struct RowSender {
    producer: Arc<Producer>,
    options: OutboxOptions,
    metrics: Arc<OutboxMetrics>,
    /// When the relay's lease expires. After that, another relay may be sending the same rows.
    lease_expires_at: Mutex<Instant>,
    /// A batch starts no further send once this has changed.
    generation: AtomicU64,
}

/// Rows that are sent sequentially, until the first failure.
struct KeyBatch {
    rows: Vec<DueRow>,
    sent_count: usize,
    failure: Option<RowFailure>,
}

impl RowDispatcher {
    pub(super) fn new(
        producer: Arc<Producer>,
        options: OutboxOptions,
        metrics: Arc<OutboxMetrics>,
        supervisor: &Supervisor,
    ) -> Self {
        let (lease_expires_at, generation) = (Instant::now().into(), AtomicU64::new(0));
        let sender =
            Arc::new(RowSender { producer, options, metrics, lease_expires_at, generation });
        let tasks = supervisor.create_group();
        let (cancellation, queues_by_key, row_sizes, bytes, has_dropped_rows, sent, failures) =
            Default::default();
        Self {
            sender,
            cancellation,
            tasks,
            queues_by_key,
            row_sizes,
            bytes,
            has_dropped_rows,
            sent,
            failures,
        }
    }

    pub(super) fn set_lease_expiry(&self, expires_at: Instant) {
        *self.sender.lease_expires_at.lock() = expires_at;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.row_sizes.is_empty()
    }

    pub(super) fn row_ids(&self) -> Vec<RowId> {
        self.row_sizes.keys().copied().collect()
    }

    /// The limit of the next read, or `None` while more than one read's worth of rows is in flight.
    pub(super) fn next_read_limit(&self) -> Option<ReadLimit> {
        let limit = ReadLimit { rows: self.sender.options.batch_size, bytes: MAX_READ_BYTES };
        (self.row_sizes.len() <= limit.rows as usize && self.bytes <= limit.bytes).then_some(limit)
    }

    pub(super) fn dispatch_rows(&mut self, rows: Vec<DueRow>) {
        let mut new_keys = Vec::new();
        for row in rows {
            let size = row.record.size().min(MAX_COUNTED_ROW_BYTES);
            self.bytes += size;
            self.row_sizes.insert(row.id, size);
            match ordering_key(&row).cloned().map(|key| self.queues_by_key.entry(key)) {
                None => self.spawn(vec![row]),
                Some(Entry::Occupied(mut queue)) => queue.get_mut().push_back(row),
                Some(Entry::Vacant(queue)) => {
                    new_keys.push(queue.key().clone());
                    queue.insert([row].into());
                }
            }
        }
        new_keys.iter().for_each(|key| self.start_next_batch(key));
    }

    /// Waits for a batch to finish, or forever if none is running. It is cancel safe.
    pub(super) async fn wait_for_batch(&mut self) {
        if let Some(batch) = self.tasks.wait_for_next().await {
            self.record_result(batch);
        }
    }

    /// Records the result of every batch that has finished.
    pub(super) fn collect_finished(&mut self) {
        while let Some(batch) = self.tasks.take_finished() {
            self.record_result(batch);
        }
    }

    /// Cancels the sends in flight. Their rows remain unsent in the store, and may be sent again.
    pub(super) async fn cancel_all(&mut self) {
        self.cancellation.cancel();
        while !self.tasks.is_empty() {
            self.wait_for_batch().await;
        }
        self.cancellation = CancellationToken::new();
    }

    /// Drops the rows whose send has not started, and lets the started sends finish. After a store
    /// error those rows may no longer exist, so they are read again.
    pub(super) fn drop_queued_rows(&mut self) {
        self.sender.generation.fetch_add(1, Ordering::Relaxed);
        for row in self.queues_by_key.values_mut().flat_map(std::mem::take) {
            self.bytes -= self.row_sizes.remove(&row.id).unwrap_or_default();
            self.has_dropped_rows = true;
        }
    }

    fn record_result(&mut self, KeyBatch { rows, sent_count, failure }: KeyBatch) {
        self.sent.extend(rows.iter().take(sent_count).map(|row| row.id));
        self.sender.metrics.relayed.increment(sent_count as u64);
        self.failures.extend(failure);
        self.has_dropped_rows |= sent_count < rows.len();
        let mut blocked_rows = VecDeque::new();
        if let Some(key) = rows.first().and_then(ordering_key) {
            if sent_count == rows.len() {
                self.start_next_batch(key);
            } else {
                blocked_rows = self.queues_by_key.remove(key).unwrap_or_default();
            }
        }
        for row in rows.iter().chain(&blocked_rows) {
            self.bytes -= self.row_sizes.remove(&row.id).unwrap_or_default();
        }
    }

    fn start_next_batch(&mut self, key: &str) {
        match self.queues_by_key.get_mut(key).filter(|queue| !queue.is_empty()) {
            Some(queue) => {
                let rows = queue.drain(..queue.len().min(MAX_KEY_BATCH_ROWS)).collect();
                self.spawn(rows);
            }
            None => drop(self.queues_by_key.remove(key)),
        }
    }

    fn spawn(&mut self, rows: Vec<DueRow>) {
        let (sender, cancellation) = (Arc::clone(&self.sender), self.cancellation.clone());
        let generation = sender.generation.load(Ordering::Relaxed);
        self.tasks.spawn(async move {
            let mut batch = KeyBatch { rows, sent_count: 0, failure: None };
            while let Some(row) = batch.rows.get(batch.sent_count)
                && !cancellation.is_cancelled()
                && generation == sender.generation.load(Ordering::Relaxed)
                && Instant::now() < *sender.lease_expires_at.lock()
            {
                tokio::select! {
                    biased;
                    result = sender.send_row(row) => match result {
                        Ok(()) => batch.sent_count += 1,
                        Err(failure) => return KeyBatch { failure: Some(failure), ..batch },
                    },
                    () = cancellation.cancelled() => break,
                }
            }
            batch
        });
    }
}

impl RowSender {
    async fn send_row(&self, row: &DueRow) -> Result<(), RowFailure> {
        let producer = &*self.producer;
        let message = row.record.read().map_err(|cause| self.count_refusal(row, &cause))?;
        if let Some((remaining, error)) = producer.broker.publish_holds.find_hold(&message.route) {
            // A row that waited in flight for the hold to end would take capacity from other
            // destinations.
            let retry_in = Some(MIN_RETRY_DELAY.max(remaining));
            return Err(RowFailure { retry_in, ..build_postponement(row, &error.to_string()) });
        }
        let (receipt, outcomes) = (!producer.capabilities().has(Capability::Durability))
            .then(|| {
                Receipt::new(
                    row.pending_handlers.as_deref(),
                    row.attempts,
                    self.options.max_attempts,
                )
            })
            .unzip();
        let started_at = Instant::now();
        let result = producer.send(&Outgoing { receipt, ..message }).await;
        match result {
            Ok(()) => {}
            Err(error) if error.is_outage() => {
                // The send has occupied capacity for this long, and a retry may do so again.
                let retry_in = Some(MIN_RETRY_DELAY.max(started_at.elapsed() / 2));
                return Err(RowFailure { retry_in, ..build_postponement(row, &error.to_string()) });
            }
            Err(error) if error.is_access_denied() => {
                let retry_in = Some(MIN_RETRY_DELAY.max(self.options.backoff));
                return Err(RowFailure { retry_in, ..build_postponement(row, &error.to_string()) });
            }
            Err(error) => return Err(self.count_refusal(row, &error.to_string())),
        }
        let Some(outcomes) = outcomes else { return Ok(()) };
        let Some(unfinished) = outcomes.wait_for_outcomes().await else { return Ok(()) };
        let Unfinished { pending_handlers, error, is_permanent, wait } = unfinished;
        let mut failure = match error {
            Some(error) if is_permanent => self.count_attempt(row, &error, None),
            Some(error) => self.count_refusal(row, &error),
            None => build_postponement(row, "the message's handlers were interrupted"),
        };
        failure.retry_in = failure.retry_in.map(|backoff| backoff.max(wait));
        Err(RowFailure { pending_handlers: Some(pending_handlers), ..failure })
    }

    fn count_refusal(&self, row: &DueRow, cause: &str) -> RowFailure {
        let OutboxOptions { max_attempts, backoff, .. } = self.options;
        let retry_in = Redelivery::exponential(max_attempts - 1, backoff).next_delay(row.attempts);
        self.count_attempt(row, cause, retry_in)
    }

    /// Counts a failed attempt. Without `retry_in`, the row is dead.
    fn count_attempt(&self, row: &DueRow, cause: &str, retry_in: Option<Duration>) -> RowFailure {
        let (number, message_id) = (row.id, &row.record.message_id);
        self.metrics.refused.increment(1);
        self.metrics.dead.increment(retry_in.is_none().into());
        match retry_in {
            Some(delay) => {
                tracing::warn!(%number, ?message_id, ?cause, ?delay, "an outbox row failed")
            }
            None => tracing::error!(%number, ?message_id, ?cause, "an outbox row is dead"),
        }
        RowFailure {
            attempts: row.attempts.saturating_add(1),
            retry_in,
            ..build_postponement(row, cause)
        }
    }
}

fn ordering_key(row: &DueRow) -> Option<&String> {
    row.record.key.as_ref().filter(|_| row.is_ordered)
}

fn build_postponement(row: &DueRow, cause: &str) -> RowFailure {
    RowFailure {
        id: row.id,
        attempts: row.attempts,
        error: truncate_text(cause, MAX_ERROR_BYTES).replace('\0', "\u{fffd}"),
        pending_handlers: row.pending_handlers.clone(),
        retry_in: Some(MIN_RETRY_DELAY),
    }
}
