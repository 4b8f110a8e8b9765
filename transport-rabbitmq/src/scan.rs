//! Scans a queue of parked messages.
//!
//! AMQP cannot browse a queue. So a scan consumes every message, a page at a time, and leaves them
//! all unacknowledged. At the end it requeues the remaining ones in their order. If the process
//! dies first, the broker requeues them.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt};
use lapin::{options::QueueDeclareOptions, protocol::AMQPSoftError, types::FieldTable};
use surebus_core::transport::{Delivery, Scan, TransportError, async_trait};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    client::{queue_stats::fetch_ready_count, to_short_string},
    connection::{Connection, Connector},
    error::{has_code, map_error},
    names::build_scan_marker_name,
    receive::{cancel_subscription, start_subscription, wait_for_settlements},
    settle::AckBatcher,
};

const INITIAL_PAGE_SIZE: usize = 8;
const MAX_PAGE_SIZE: usize = 1024;
const MAX_PAGE_BYTES: usize = 16 << 20;

/// After this long without a delivery, the remaining messages may have expired or gone to another
/// scan.
const PAGE_IDLE_TIMEOUT: Duration = Duration::from_millis(500);

/// Settling a delivery takes the broker time in proportion to the older unacknowledged ones of its
/// channel. So after this many, the scan continues on a new channel.
const MAX_UNACKED_PER_CHANNEL: usize = 1024;

/// A requeued message that is not ready after this long has expired or gone to another scan.
const REQUEUE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct ParkedScan {
    queue: String,
    connection: Connection,
    batcher: Arc<AckBatcher>,
    /// The batchers of the channels that were used before that of `batcher`.
    previous_batchers: Vec<Arc<AckBatcher>>,
    /// The number of messages that were in the queue at the start and have not been fetched.
    unfetched_count: usize,
    page: VecDeque<Delivery>,
    page_size: usize,
    /// The batcher and the last delivery tag of each fetched page.
    page_ends: Vec<(Arc<AckBatcher>, u64)>,
}

impl ParkedScan {
    /// `verified_count` is awaited only if `queue` reports no messages, as one without a leader
    /// does.
    pub(crate) async fn open(
        connector: &Connector,
        queue: &str,
        verified_count: impl Future<Output = Result<u64, TransportError>>,
    ) -> Result<Self, TransportError> {
        let connection = connector.connect(queue).await?;
        let batcher = AckBatcher::new(connection.open_channel().await?, false);
        let unfetched_count = match fetch_ready_count(&batcher.channel, queue).await? {
            0 => verified_count.await?,
            ready_count => ready_count.into(),
        } as usize;
        declare_scan_marker(&connection, queue).await?;
        Ok(Self {
            queue: queue.to_owned(),
            connection,
            batcher,
            previous_batchers: Vec::new(),
            unfetched_count,
            page: VecDeque::new(),
            page_size: INITIAL_PAGE_SIZE,
            page_ends: Vec::new(),
        })
    }

    /// Each page needs a new consumer, because unacknowledged messages count towards a consumer's
    /// prefetch.
    async fn fetch_page(&mut self) -> Result<(), TransportError> {
        self.flush().await?;
        let max_channels = self.connection.inner.configuration().channel_max().into();
        if self.batcher.deferred_requeue_count() >= MAX_UNACKED_PER_CHANNEL
            && self.previous_batchers.len() + 1 < max_channels
        {
            let new_batcher = AckBatcher::new(self.connection.open_channel().await?, false);
            self.previous_batchers.push(std::mem::replace(&mut self.batcher, new_batcher));
        }
        let requested_count = self.unfetched_count.min(self.page_size);
        let mut subscription =
            start_subscription(&self.batcher.channel, &self.queue, requested_count).await?;
        while self.page.len() < requested_count {
            let next = match timeout(PAGE_IDLE_TIMEOUT, subscription.next()).await {
                Ok(next) => next,
                // A broker that is only slow sends its deliveries before it responds to this count.
                Err(_) if self.count_ready().await? > 0 => continue,
                Err(_) => subscription.next().now_or_never().flatten(),
            };
            let Some(next) = next else { break };
            let delivery =
                next.map_err(|error| map_error(format!("read `{}`", self.queue), &error))?;
            self.page.push_back(self.batcher.register_delivery(delivery));
        }
        cancel_subscription(&self.batcher, subscription, &mut self.page).await?;
        self.page_ends.push((Arc::clone(&self.batcher), self.batcher.last_tag()));
        self.unfetched_count -= self.page.len();
        if self.page.len() < requested_count {
            self.unfetched_count = self.unfetched_count.min(self.count_ready().await?);
        }
        let max_body_bytes =
            self.page.iter().map(|delivery| delivery.envelope().body.len()).max().unwrap_or(0);
        self.page_size = (MAX_PAGE_BYTES / max_body_bytes.max(1))
            .clamp(1, (4 * self.page_size).min(MAX_PAGE_SIZE));
        Ok(())
    }

    /// Pages that are requeued concurrently lose their order, so each waits until the previous one
    /// is ready. After one timeout, the rest are requeued without waiting.
    async fn requeue_pages(&self) -> Result<(), TransportError> {
        let (mut expected_count, mut should_wait) = (self.count_ready().await?, true);
        for (batcher, last_tag) in &self.page_ends {
            let requeued_count = batcher.requeue_through(*last_tag).await?;
            expected_count += requeued_count;
            let deadline = Instant::now() + REQUEUE_TIMEOUT;
            while requeued_count > 0 && should_wait && self.count_ready().await? < expected_count {
                should_wait = Instant::now() < deadline;
                sleep(Duration::from_millis(1)).await;
            }
        }
        Ok(())
    }

    async fn count_ready(&self) -> Result<usize, TransportError> {
        Ok(fetch_ready_count(&self.batcher.channel, &self.queue).await? as usize)
    }
}

#[async_trait]
impl Scan for ParkedScan {
    async fn next(&mut self) -> Result<Option<Delivery>, TransportError> {
        while self.page.is_empty() && self.unfetched_count > 0 {
            self.fetch_page().await?;
        }
        Ok(self.page.pop_front())
    }

    async fn flush(&mut self) -> Result<(), TransportError> {
        for batcher in self.previous_batchers.iter().chain([&self.batcher]) {
            batcher.flush_acks().await?;
        }
        Ok(())
    }

    async fn finish(mut self: Box<Self>) -> Result<(), TransportError> {
        // Requeued messages go behind those that an earlier scan requeued, so the order is
        // preserved only if this scan fetches all of them too.
        while self.next().await?.is_some() {}
        for batcher in self.previous_batchers.iter().chain([&self.batcher]) {
            batcher.flush_acks().await?;
            let previous_last_tag = batcher.last_tag();
            wait_for_settlements(batcher, &self.queue).await?;
            self.page_ends.extend(
                (previous_last_tag..batcher.last_tag()).map(|tag| (Arc::clone(batcher), tag + 1)),
            );
        }
        self.requeue_pages().await?;
        self.connection.close().await;
        Ok(())
    }
}

/// Declares the scan marker of `queue`, which exists until `connection` closes. A scan loses no
/// message without it, so a rejection is not an error.
async fn declare_scan_marker(connection: &Connection, queue: &str) -> Result<(), TransportError> {
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let (channel, name) =
        (connection.open_channel().await?, to_short_string(&build_scan_marker_name(queue))?);
    let declared = channel.queue_declare(name, exclusive, FieldTable::default()).await;
    if declared.is_err_and(|error| has_code(&error, AMQPSoftError::RESOURCELOCKED)) {
        tracing::warn!(
            queue,
            "another browse, replay or purge is running; this scan omits the messages that it holds"
        );
    }
    Ok(())
}
