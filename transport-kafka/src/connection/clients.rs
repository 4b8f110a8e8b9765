//! The producer and the admin client that a bus shares, and the connection status.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use rdkafka::{
    admin::AdminClient,
    error::KafkaError,
    producer::{BaseProducer, Producer as _},
};
use surebus_core::transport::{SendLimiter, Status, TransportError};
use tokio::sync::{oneshot, watch};

use super::{
    callbacks::{ClientCallbacks, create_client},
    partitioner::BusPartitioner,
    probe::probe_brokers,
    producer_state::ProducerState,
    retry::retry_within,
    threads::{DropOnThread, Threads},
    topic_lookups::TopicLookups,
};
use crate::{
    config::{Config, Purpose},
    error::convert_error,
};

pub(crate) type KafkaProducer = BaseProducer<ClientCallbacks<ProducerState>, BusPartitioner>;
pub(crate) type KafkaAdminClient = AdminClient<ClientCallbacks<()>>;

/// The maximum time until the producer's thread updates the status, or detects the close.
const PRODUCER_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How long `close` waits for the clients to be destroyed, which can hang if no broker responds.
/// The bus allows 2 seconds for the whole call.
const JOIN_TIMEOUT: Duration = Duration::from_millis(1500);

pub(crate) struct Clients {
    pub(crate) config: Config,
    /// Bounds the sends in flight by count.
    pub(crate) send_limiter: SendLimiter,
    pub(crate) topic_lookups: TopicLookups,
    /// The topics that provisioning has verified as belonging to an endpoint of this bus. Only
    /// these are trimmed.
    pub(crate) trimmable_topics: RwLock<HashSet<String>>,
    pub(crate) threads: Threads,
    status: watch::Sender<Status>,
    producer: RwLock<Option<Arc<KafkaProducer>>>,
    admin: Mutex<Option<Arc<DropOnThread<KafkaAdminClient>>>>,
}

impl Clients {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            send_limiter: SendLimiter::new(config.max_in_flight),
            config,
            topic_lookups: TopicLookups::default(),
            trimmable_topics: RwLock::default(),
            threads: Threads::default(),
            status: watch::Sender::new(Status::Down("not yet connected to Kafka".into())),
            producer: RwLock::default(),
            admin: Mutex::default(),
        }
    }

    pub(crate) fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// Reuses the producer unless it had a fatal error: librdkafka reconnects automatically, and
    /// keeps its queued records in order.
    pub(crate) async fn connect(self: &Arc<Self>) -> Result<(), TransportError> {
        let mut status = self.status();
        let existing = self
            .producer
            .read()
            .clone()
            .filter(|producer| producer.client().fatal_error().is_none());
        let producer = existing.map_or_else(|| self.start_producer(), Ok)?;
        let producer_state = &producer.context().listener;
        let (probe_producer, timeout) = (Arc::clone(&producer), self.config.connection_timeout);
        let (_cancel_on_drop, cancellation) = oneshot::channel::<()>();
        let probe = self.run_blocking(move |_| {
            Ok(probe_brokers(probe_producer.client(), timeout, cancellation))
        });
        let is_reachable = tokio::select! {
            is_reachable = probe => is_reachable?,
            _ = status.changed() => !matches!(*status.borrow(), Status::Down(_)),
        };
        if !is_reachable {
            return Err(producer_state.connection_error());
        }
        producer_state.clear_connection_error();
        self.status.send_replace(Status::Up);
        Ok(())
    }

    pub(crate) async fn close(&self) {
        let _drained = self.send_limiter.drain().await;
        self.status.send_replace(Status::Down("the connection to Kafka is closed".into()));
        *self.producer.write() = None;
        *self.admin.lock() = None;
        // The process may exit next. If other code has registered OpenSSL's exit handler, that
        // handler must not run while these threads exit: see `init_openssl` in `config`.
        self.threads.join_all(JOIN_TIMEOUT).await;
    }

    pub(crate) fn producer(&self) -> Result<Arc<KafkaProducer>, TransportError> {
        if let Status::Down(reason) = &*self.status.borrow() {
            return Err(TransportError::unavailable(reason));
        }
        self.producer.read().clone().ok_or_else(|| TransportError::unavailable("not connected"))
    }

    /// Creates the admin client on first use. Returns `None` if the only credentials are
    /// OAUTHBEARER tokens, which it does not support.
    pub(crate) fn admin(
        &self,
    ) -> Result<Option<Arc<DropOnThread<KafkaAdminClient>>>, TransportError> {
        let connection = self.config.admin_connection.as_ref().unwrap_or(&self.config.connection);
        let mut admin = self.admin.lock();
        if admin.is_none() && !connection.uses_tokens() {
            let client = create_client(connection, Purpose::Administer, ())?;
            *admin = Some(Arc::new(DropOnThread::new(client, &self.threads)?));
        }
        Ok(admin.clone())
    }

    /// Converts the error of an admin request that got no response, and discards the admin client.
    /// A client whose controller has died waits for that node, and does not look up the new
    /// controller.
    pub(crate) fn handle_admin_error(&self, operation: &str, error: &KafkaError) -> TransportError {
        *self.admin.lock() = None;
        convert_error(operation, error)
    }

    /// Like [`retry_within`], but fails immediately if the status is `Down`. `request` receives the
    /// time since its first attempt.
    pub(crate) fn retry_while_connected<T>(
        &self,
        timeout: Duration,
        mut request: impl FnMut(Duration) -> Result<T, TransportError>,
    ) -> Result<T, TransportError> {
        let started_at = Instant::now();
        retry_within(timeout, || match request(started_at.elapsed()) {
            Err(error) if self.producer().is_ok() => Err(error),
            result => Ok(result),
        })?
    }

    /// Runs `work` on a dedicated thread. A runtime would wait for its blocking pool at exit.
    pub(crate) async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, TransportError> + Send + 'static,
    ) -> Result<T, TransportError> {
        let (clients, (response_sender, response)) = (Arc::clone(self), oneshot::channel());
        self.threads.spawn("request", move || drop(response_sender.send(work(&clients))))?;
        response.await.map_err(|_| {
            TransportError::unknown("the thread of a Kafka request exited without a result")
        })?
    }

    fn start_producer(&self) -> Result<Arc<KafkaProducer>, TransportError> {
        let producer_state = ProducerState::new(self.status.clone());
        let producer: Arc<KafkaProducer> =
            Arc::new(create_client(&self.config.connection, Purpose::Produce, producer_state)?);
        let polled_producer = Arc::clone(&producer);
        // This thread drops the last reference, so it is the one that blocks while the client is
        // destroyed.
        self.threads.spawn("producer", move || {
            let producer_state = &polled_producer.context().listener;
            while Arc::strong_count(&polled_producer) > 1 {
                polled_producer.poll(PRODUCER_POLL_INTERVAL);
                producer_state.batch_limits.resolve_refusals();
                producer_state.report_fatal_error(polled_producer.client().fatal_error());
            }
        })?;
        if let Some(previous) = self.producer.write().replace(Arc::clone(&producer)) {
            previous.context().listener.mark_replaced();
        }
        Ok(producer)
    }
}
