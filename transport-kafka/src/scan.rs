//! Counts and scans parked messages. Each has a unique key, and a tombstone with that key removes
//! it.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ops::{ControlFlow, Range},
    sync::Arc,
};

use parking_lot::Mutex;
use rdkafka::Message;
use surebus_core::transport::{
    Confirmation, Delivery, Envelope, FAULT_BOUNDS, Name, QueueKind, Scan, Settler, TransportError,
    async_trait,
};
use tokio::sync::mpsc;

use crate::{
    client::{
        metadata::count_readable_partitions,
        producer::{Partitioning, enqueue_record},
        reader::Reader,
    },
    connection::Clients,
    mapping::{KeySource, Record, decode_record},
};

/// The reader thread sends messages in pages, which are limited by count and by size.
const MAX_PAGE_MESSAGES: usize = 256;
const MAX_PAGE_BYTES: usize = 1 << 20;
const MAX_BUFFERED_PAGES: usize = 4;
const MAX_REMOVALS_IN_FLIGHT: usize = 1024;

/// The key of each message that is still parked, by its offset.
type KeysByOffset = BTreeMap<i64, Vec<u8>>;

/// Blocks.
pub(crate) fn count_parked(
    clients: &Clients,
    endpoint: &Name,
    queue: QueueKind,
) -> Result<u64, TransportError> {
    count_readable_partitions(clients, &queue.name(endpoint))?;
    Ok(fetch_parked_keys(clients, &Reader::open(clients, endpoint)?, endpoint, queue)?.len() as u64)
}

/// Compaction can be arbitrarily late, so this reads the whole topic to apply the tombstones.
fn fetch_parked_keys(
    clients: &Clients,
    reader: &Reader,
    endpoint: &Name,
    queue: QueueKind,
) -> Result<KeysByOffset, TransportError> {
    let (topic, mut offsets) = (queue.name(endpoint), HashMap::new());
    reader.read(&topic, reader.fetch_offset_range(clients, &topic)?, |record| {
        let key = record.key().unwrap_or_default();
        match record.payload() {
            Some(_) => offsets.insert(key.to_vec(), record.offset()),
            None => offsets.remove(key),
        };
        ControlFlow::Continue(())
    })?;
    let mut parked_keys: KeysByOffset =
        offsets.into_iter().map(|(key, offset)| (offset, key)).collect();
    // Kafka bounds a topic by bytes and age, and not by records.
    while queue == QueueKind::Fault && parked_keys.len() > FAULT_BOUNDS.messages as usize {
        parked_keys.pop_first();
    }
    Ok(parked_keys)
}

/// Messages with their offsets.
type Page = VecDeque<(i64, Envelope)>;

pub(crate) struct ParkedScan {
    pages: mpsc::Receiver<Result<Page, TransportError>>,
    page: Page,
    parked_topic: Arc<ParkedTopic>,
}

struct ParkedTopic {
    clients: Arc<Clients>,
    topic: String,
    parked_keys: KeysByOffset,
    removals: Mutex<VecDeque<Result<Confirmation, TransportError>>>,
}

impl ParkedScan {
    pub(crate) async fn open(
        clients: &Arc<Clients>,
        endpoint: &Name,
        queue: QueueKind,
    ) -> Result<Self, TransportError> {
        let (endpoint, topic) = (endpoint.clone(), queue.name(endpoint));
        if matches!(queue, QueueKind::Input | QueueKind::Quarantine) {
            return Err(TransportError::refused(format!(
                "topic `{topic}` does not hold parked messages"
            )));
        }
        let request = clients.run_blocking(move |clients| {
            let reader = Reader::open(clients, &endpoint)?;
            Ok((fetch_parked_keys(clients, &reader, &endpoint, queue)?, reader))
        });
        let (parked_keys, reader) = request.await?;
        let removals = Mutex::default();
        let parked_topic =
            Arc::new(ParkedTopic { clients: Arc::clone(clients), topic, parked_keys, removals });
        let (scanned_topic, (page_sender, pages)) =
            (Arc::clone(&parked_topic), mpsc::channel(MAX_BUFFERED_PAGES));
        clients.threads.spawn("scan", move || scanned_topic.read_pages(&reader, &page_sender))?;
        Ok(Self { pages, page: Page::new(), parked_topic })
    }
}

#[async_trait]
impl Scan for ParkedScan {
    async fn next(&mut self) -> Result<Option<Delivery>, TransportError> {
        self.parked_topic.await_removals(MAX_REMOVALS_IN_FLIGHT).await?;
        if self.page.is_empty() {
            self.page = self.pages.recv().await.transpose()?.unwrap_or_default();
        }
        Ok(self.page.pop_front().map(|(offset, envelope)| {
            Delivery::new(
                Arc::new(envelope),
                0,
                offset.cast_unsigned(),
                Arc::clone(&self.parked_topic) as _,
            )
        }))
    }

    async fn finish(self: Box<Self>) -> Result<(), TransportError> {
        self.parked_topic.await_removals(0).await
    }
}

impl ParkedTopic {
    /// Sends the messages that are still parked to `page_sender`, until its receiver is dropped.
    /// Blocks.
    fn read_pages(
        &self,
        reader: &Reader,
        page_sender: &mpsc::Sender<Result<Page, TransportError>>,
    ) {
        let (mut page, mut bytes) = (Page::new(), 0);
        let result = reader.read(&self.topic, self.offset_range(), |record| {
            if self.parked_keys.contains_key(&record.offset()) {
                let envelope = decode_record(record, KeySource::ParkId);
                bytes += envelope.body.len() + envelope.headers_size();
                page.push_back((record.offset(), envelope));
            }
            if page.len() >= MAX_PAGE_MESSAGES || bytes >= MAX_PAGE_BYTES {
                bytes = 0;
                if page_sender.blocking_send(Ok(std::mem::take(&mut page))).is_err() {
                    return ControlFlow::Break(());
                }
            }
            ControlFlow::Continue(())
        });
        let last_page = (!page.is_empty()).then_some(Ok(page));
        let _ = last_page
            .into_iter()
            .chain(result.err().map(Err))
            .try_for_each(|page| page_sender.blocking_send(page));
    }

    fn offset_range(&self) -> Range<i64> {
        let mut offsets = self.parked_keys.keys();
        let Some(first) = offsets.next() else { return 0..0 };
        *first..offsets.next_back().unwrap_or(first) + 1
    }

    async fn await_removals(&self, max_pending: usize) -> Result<(), TransportError> {
        let pop_oldest = || {
            let mut removals = self.removals.lock();
            (removals.len() > max_pending).then(|| removals.pop_front()).flatten()
        };
        while let Some(removal) = pop_oldest() {
            removal?.await?;
        }
        Ok(())
    }
}

impl Settler for ParkedTopic {
    fn complete(&self, token: u64) -> bool {
        let Some(key) = self.parked_keys.get(&token.cast_signed()) else { return false };
        let tombstone = Record { key: Some(key.into()), ..Record::default() };
        let removal = enqueue_record(&self.clients, &self.topic, Partitioning::First, tombstone);
        self.removals.lock().push_back(removal);
        true
    }

    fn release(&self, _: &Delivery) {}

    fn is_held(&self, _: u64) -> bool {
        true
    }
}
