//! Reads one partition's records from librdkafka's fetch queue.
//!
//! Each partition has its own queue, and is not fetched while that is full. So not reading a queue
//! pauses its partition, and unlike librdkafka's `pause` discards no fetched record.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use rdkafka::{Message, consumer::base_consumer::PartitionQueue, error::KafkaError};
use surebus_core::transport::{Envelope, header_names::ORIGINAL_PREFIX};
use tokio::sync::Notify;

use crate::{
    client::consumer::RebalanceListener,
    connection::ClientCallbacks,
    mapping::{KeySource, decode_record},
    names::Role,
};

pub(crate) type ConsumerQueue = PartitionQueue<ClientCallbacks<RebalanceListener>>;

pub(crate) struct PartitionReader {
    role: Role,
    queue: Mutex<Option<ConsumerQueue>>,
    /// `false` only if the queue is known to be empty.
    may_have_records: Arc<AtomicBool>,
}

/// Exclusive access to the queue.
pub(crate) struct PartitionReaderGuard<'a> {
    reader: &'a PartitionReader,
    queue: MutexGuard<'a, Option<ConsumerQueue>>,
}

pub(crate) struct FetchedRecord {
    pub(crate) offset: i64,
    pub(crate) envelope: Arc<Envelope>,
    pub(crate) timestamp: Option<i64>,
}

impl PartitionReader {
    /// `data_notify` is notified when the queue becomes non-empty.
    pub(crate) fn new(mut queue: ConsumerQueue, role: Role, data_notify: Arc<Notify>) -> Self {
        let may_have_records = Arc::new(AtomicBool::new(true));
        let flag = Arc::clone(&may_have_records);
        queue.set_nonempty_callback(move || {
            flag.store(true, Ordering::SeqCst);
            data_notify.notify_one();
        });
        Self { role, queue: Mutex::new(Some(queue)), may_have_records }
    }

    pub(crate) fn may_have_records(&self) -> bool {
        self.may_have_records.load(Ordering::SeqCst)
    }

    pub(crate) fn lock(&self) -> PartitionReaderGuard<'_> {
        PartitionReaderGuard { reader: self, queue: self.queue.lock() }
    }

    /// Drops the queue, which holds a reference to the client. The client must not be destroyed on
    /// a thread of the async runtime.
    pub(crate) fn close(&self) {
        *self.queue.lock() = None;
    }

    fn decode(&self, record: &impl Message) -> FetchedRecord {
        let mut envelope = decode_record(record, KeySource::Message);
        let timestamp = record.timestamp().to_millis();
        if let Some(timestamp) = timestamp.filter(|_| self.role == Role::Attached) {
            let name = format!("{ORIGINAL_PREFIX}timestamp");
            envelope.headers.insert(name, timestamp.to_string().into());
        }
        FetchedRecord { offset: record.offset(), envelope: Arc::new(envelope), timestamp }
    }
}

impl PartitionReaderGuard<'_> {
    /// Returns up to `max_count` records without blocking, and the error that followed them, if
    /// any. Stops once their bodies total `max_bytes`.
    pub(crate) fn read(
        &mut self,
        max_count: usize,
        max_bytes: usize,
    ) -> (Vec<FetchedRecord>, Option<KafkaError>) {
        let (mut fetched, mut body_bytes) = (Vec::new(), 0);
        self.reader.may_have_records.store(false, Ordering::SeqCst);
        while fetched.len() < max_count && body_bytes < max_bytes {
            match self.queue.as_ref().and_then(|queue| queue.poll(Duration::ZERO)) {
                Some(Ok(record)) => {
                    let record = self.reader.decode(&record);
                    body_bytes += record.envelope.body.len();
                    fetched.push(record);
                }
                Some(Err(error)) => {
                    // librdkafka would skip a batch that it cannot read.
                    *self.queue = None;
                    return (fetched, Some(error));
                }
                None => return (fetched, None),
            }
        }
        self.reader.may_have_records.store(true, Ordering::SeqCst);
        (fetched, None)
    }
}
