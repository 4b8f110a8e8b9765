//! Scans of parked messages.
//!
//! Peeking provides the messages and their order. A scan that may remove messages also locks them.
//! It keeps the remaining messages locked until it ends, or they would be redelivered to it.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use surebus_core::transport::{
    Delivery, Name, Scan, ScanOptions, Settler, TransportError, async_trait,
};
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use crate::{
    client::{Entity, LockState, LockTable, LockedReceiver, PageReader, Settlement},
    connection::ConnectionManager,
    error::{Cause, ClientError},
    mapping::{PeekedMessage, apply_dead_letter_headers, apply_undecodable_headers},
    names::DEAD_LETTER_SUFFIX,
    provision::EntityDiscovery,
};

/// A peeked message that is not delivered within this time is locked by another receiver.
const LOCK_WAIT_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct ParkedScan {
    sources: Vec<EntityScan>,
    is_read_only: bool,
}

struct EntityScan {
    pages: PageReader,
    page: VecDeque<PeekedMessage>,
    is_exhausted: bool,
    receiver: LockedReceiver,
    remover: Arc<Remover>,
    /// The locks on messages that the scan has not reached yet.
    lock_ids_by_sequence: HashMap<i64, u64>,
    /// Whether the last wait for a delivery timed out, so that another wait would be useless.
    has_timed_out: bool,
}

/// Confirms each removal, because a replayed message that stayed parked would be replayed twice.
struct Remover {
    locks: Arc<LockTable>,
    removals: TaskTracker,
    first_error: Arc<Mutex<Option<ClientError>>>,
}

/// The token of a message that is not locked.
const NO_LOCK: u64 = u64::MAX;

impl ParkedScan {
    pub(crate) async fn open(
        connections: &ConnectionManager,
        discovery: &EntityDiscovery,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Self, TransportError> {
        let paths = discovery.find_paths(endpoint, options.queue).await?;
        let connection = connections.get_connection().await?;
        let entities: Vec<_> =
            paths.into_iter().map(|path| Entity::new(&connection, path)).collect();
        let opened = join_all(entities.iter().cloned().map(PageReader::open)).await;
        let mut sources = Vec::new();
        for (entity, pages) in entities.iter().zip(opened) {
            match pages {
                Ok(pages) => sources.push(EntityScan::new(pages)),
                // Only the first entity must exist.
                Err(error) if error.cause == Cause::EntityNotFound && !sources.is_empty() => {}
                Err(error) => return Err(to_scan_error(entity, &error)),
            }
        }
        Ok(Self { sources, is_read_only: options.read_only })
    }
}

fn to_scan_error(entity: &Entity, error: &ClientError) -> TransportError {
    error.to_transport_error(format_args!("scan `{}`", entity.path))
}

#[async_trait]
impl Scan for ParkedScan {
    async fn next(&mut self) -> Result<Option<Delivery>, TransportError> {
        loop {
            for source in &mut self.sources {
                source
                    .load_next_page()
                    .await
                    .map_err(|error| to_scan_error(&source.pages.entity, &error))?;
            }
            let candidates = self.sources.iter_mut().filter(|source| !source.page.is_empty());
            let Some(source) = candidates.min_by_key(|source| {
                source.page.front().map(|message| message.broker_properties.enqueued_at)
            }) else {
                return Ok(None);
            };
            let delivery = source.take_next_delivery(self.is_read_only).await;
            if let Some(delivery) =
                delivery.map_err(|error| to_scan_error(&source.pages.entity, &error))?
            {
                return Ok(Some(delivery));
            }
        }
    }

    async fn finish(self: Box<Self>) -> Result<(), TransportError> {
        let mut result = Ok(());
        for EntityScan { receiver, remover, pages, .. } in self.sources {
            result = result.and(
                remover
                    .wait_for_removals()
                    .await
                    .map_err(|error| to_scan_error(&pages.entity, &error)),
            );
            receiver.close().await;
        }
        result
    }
}

impl EntityScan {
    fn new(pages: PageReader) -> Self {
        let receiver = LockedReceiver::new(pages.entity.clone(), true);
        let (locks, removals) = (Arc::clone(&receiver.locks), TaskTracker::new());
        removals.close();
        let remover = Arc::new(Remover { locks, removals, first_error: Arc::default() });
        let (page, lock_ids_by_sequence) = Default::default();
        Self {
            pages,
            page,
            is_exhausted: false,
            receiver,
            remover,
            lock_ids_by_sequence,
            has_timed_out: false,
        }
    }

    async fn load_next_page(&mut self) -> Result<(), ClientError> {
        if self.page.is_empty() && !self.is_exhausted {
            self.remover.wait_for_removals().await?;
            self.page = self.pages.next().await?;
            self.is_exhausted = self.page.is_empty();
        }
        Ok(())
    }

    /// Takes the first message of the page. Returns `None` if it must be locked and cannot be.
    async fn take_next_delivery(
        &mut self,
        is_read_only: bool,
    ) -> Result<Option<Delivery>, ClientError> {
        let Some(PeekedMessage { mut envelope, broker_properties, is_decodable }) =
            self.page.pop_front()
        else {
            return Ok(None);
        };
        let lock_id = match (is_read_only, is_decodable) {
            (true, _) => Some(NO_LOCK),
            (false, true) => self.acquire_lock(broker_properties.sequence).await?,
            (false, false) => {
                let (queue, sequence) = (&self.pages.entity.path, broker_properties.sequence);
                tracing::warn!(%queue, sequence, "scan skipped a message that the AMQP client cannot decode");
                None
            }
        };
        if !is_decodable {
            apply_undecodable_headers(&mut envelope);
        } else if self.pages.entity.path.ends_with(DEAD_LETTER_SUFFIX) {
            apply_dead_letter_headers(&mut envelope);
        }
        Ok(lock_id.map(|lock_id| {
            Delivery::new(Arc::new(envelope), 0, lock_id, Arc::clone(&self.remover) as _)
        }))
    }

    /// Returns the lock id of message `sequence`. The service may deliver messages in a different
    /// order than a peek returns them.
    async fn acquire_lock(&mut self, sequence: i64) -> Result<Option<u64>, ClientError> {
        loop {
            if let Some(lock_id) = self.lock_ids_by_sequence.remove(&sequence) {
                let is_held = self.receiver.locks.state(lock_id) == LockState::Held;
                return Ok(is_held.then_some(lock_id));
            }
            let message = match self.receiver.try_next() {
                Some(message) => message,
                None if self.has_timed_out => return Ok(None),
                None => {
                    self.receiver.extend_window(self.page.len() + 1).await?;
                    tokio::select! {
                        biased;
                        message = self.receiver.next() => message?,
                        result = wait_for_lock_timeout(&self.pages.entity) => {
                            self.has_timed_out = true;
                            return result.map(|()| None);
                        }
                    }
                }
            };
            self.has_timed_out = false;
            self.lock_ids_by_sequence.insert(message.broker_properties.sequence, message.lock_id);
        }
    }
}

/// Waits for [`LOCK_WAIT_TIMEOUT`] and a round trip, so that a stalled connection or process does
/// not cause a timeout.
async fn wait_for_lock_timeout(entity: &Entity) -> Result<(), ClientError> {
    sleep(LOCK_WAIT_TIMEOUT / 2).await;
    entity.ping().await?;
    sleep(LOCK_WAIT_TIMEOUT / 2).await;
    Ok(())
}

impl Remover {
    async fn wait_for_removals(&self) -> Result<(), ClientError> {
        self.removals.wait().await;
        self.first_error.lock().clone().map_or(Ok(()), Err)
    }
}

impl Settler for Remover {
    fn complete(&self, token: u64) -> bool {
        let Some(lock) = self.locks.token(token) else { return false };
        let (locks, first_error) = (Arc::clone(&self.locks), Arc::clone(&self.first_error));
        self.removals.spawn(async move {
            match locks.entity.complete(&lock).await {
                Ok(()) => drop(locks.settle(token, Settlement::Release)),
                Err(error) => drop(first_error.lock().get_or_insert(error)),
            }
        });
        true
    }

    fn release(&self, _: &Delivery) {}

    fn is_held(&self, token: u64) -> bool {
        self.locks.state(token) == LockState::Held
    }
}
