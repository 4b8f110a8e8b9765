//! Sends messages on one connection, with a channel for each destination in use.
//!
//! RabbitMQ closes a channel after an invalid publish, and a queue without a majority confirms
//! nothing. With separate channels, neither affects the sends to other destinations.

use std::{collections::HashSet, sync::Arc, time::Duration};

use lapin::Channel;
use parking_lot::Mutex;
use surebus_core::transport::{
    Confirmation, ExchangeRoute, Outgoing, Provisioning, ResourceCache, Route, SendLimiter, Status,
    TransportError, build_delay_queue_name,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    client::{
        publish_channel::{Publish, PublishChannel, PublishTarget},
        to_short_string,
    },
    connection::{Connection, Connector, run_status_loop},
    error::map_error,
    mapping,
    names::build_fence_name,
    provision::exchanges,
};

/// A send takes one more `max_in_flight` permit for each this many body bytes, which bounds the
/// memory of the sends in flight as well as their number.
const BYTES_PER_PERMIT: usize = 32 << 10;

/// The maximum number of channels on the sending connection, regardless of the broker's
/// `channel_max`.
const MAX_CHANNELS: u16 = 1024;

/// How long to wait for an evicted channel to close before evicting another.
const EVICTION_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Publisher {
    connector: Arc<Connector>,
    status: watch::Sender<Status>,
    session: Mutex<Option<Arc<Session>>>,
    /// The external exchanges that were found to exist. They are remembered across reconnects.
    known_exchanges: Arc<Mutex<HashSet<String>>>,
}

/// The cache key of a channel: a route and its delay tier. All replies share the key `None`.
type Destination = Option<(Route, Option<Duration>)>;

/// The state of one sending connection. A reconnect replaces it.
struct Session {
    connection: Connection,
    channels: ResourceCache<Destination, PublishChannel>,
    /// One permit for each channel that may be open.
    channel_permits: Arc<Semaphore>,
    known_exchanges: Arc<Mutex<HashSet<String>>>,
    /// Held while a channel opens. A burst of new destinations would otherwise replace many
    /// channels at once, and could exceed `channel_max` while the broker still counts the closed
    /// ones.
    open_lock: tokio::sync::Mutex<()>,
    send_limiter: SendLimiter,
    _status_task: AbortOnDropHandle<()>,
}

impl Publisher {
    pub(crate) fn new(connector: Arc<Connector>) -> Self {
        let status = watch::Sender::new(Status::Down("not connected to RabbitMQ yet".into()));
        Self { connector, status, session: Mutex::default(), known_exchanges: Arc::default() }
    }

    pub(crate) fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    pub(crate) async fn connect(&self) -> Result<(), TransportError> {
        if !matches!(*self.status.borrow(), Status::Down(_)) {
            return Ok(());
        }
        self.session.lock().take();
        let connection = self.connector.connect("sending").await.inspect_err(|error| {
            self.status.send_replace(Status::Down(error.to_string()));
        })?;
        let (events, connection_status) =
            (connection.inner.events_listener(), connection.inner.status());
        let status_loop = run_status_loop(events, connection_status.clone(), self.status.clone());
        // The broker still counts a channel for a moment after it has closed it, and closes a
        // connection that exceeds `channel_max`.
        let channel_limit =
            (connection.inner.configuration().channel_max() / 4 * 3).clamp(1, MAX_CHANNELS);
        let mut session = self.session.lock();
        self.status.send_replace(Status::Up);
        *session = Some(Arc::new(Session {
            _status_task: AbortOnDropHandle::new(tokio::spawn(status_loop)),
            connection,
            channels: ResourceCache::new(),
            channel_permits: Arc::new(Semaphore::new(channel_limit.into())),
            known_exchanges: Arc::clone(&self.known_exchanges),
            open_lock: Default::default(),
            send_limiter: SendLimiter::new(self.connector.config.max_in_flight)
                .with_bytes_per_permit(BYTES_PER_PERMIT),
        }));
        Ok(())
    }

    pub(crate) async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        let fence = match &message.route {
            Route::Endpoint(endpoint, _) => Some(build_fence_name(endpoint)),
            _ => None,
        };
        let properties = mapping::to_properties(&message.envelope, fence)?;
        let key = to_short_string(match &message.route {
            Route::Reply(address) => address,
            Route::Exchange(routing) => &routing.key,
            Route::Endpoint(..) | Route::Topic(_) => "",
        })?;
        let session = self.active_session()?;
        let permit = session.send_limiter.acquire(message.envelope.body.len()).await;
        let channel = session.get_or_open_channel(message).await?;
        let (confirmer, confirmation) = Confirmation::channel();
        let publish =
            Publish { envelope: Arc::clone(&message.envelope), properties, key, confirmer, permit };
        channel.enqueue(publish).map(|()| confirmation)
    }

    pub(crate) async fn close(&self) {
        let Some(session) = self.session.lock().take() else { return };
        let _all_confirmed = session.send_limiter.drain().await;
        session.connection.close().await;
    }

    fn active_session(&self) -> Result<Arc<Session>, TransportError> {
        if let Status::Blocked(reason) | Status::Down(reason) = &*self.status.borrow() {
            return Err(TransportError::unavailable(reason));
        }
        self.session
            .lock()
            .clone()
            .ok_or_else(|| TransportError::unavailable("not connected to RabbitMQ"))
    }
}

impl Session {
    async fn get_or_open_channel(
        &self,
        message: &Outgoing,
    ) -> Result<PublishChannel, TransportError> {
        let destination = match &message.route {
            Route::Reply(_) => None,
            // There are too many routing keys to open a channel for each.
            Route::Exchange(routing) => {
                let any_key =
                    ExchangeRoute { exchange: routing.exchange.clone(), key: String::new() };
                Some((Route::Exchange(any_key.into()), None))
            }
            route => Some((route.clone(), message.delay)),
        };
        self.channels.get_or_open(&destination, || self.open_publish_channel(message)).await
    }

    async fn acquire_channel_permit(&self) -> OwnedSemaphorePermit {
        loop {
            if self.channel_permits.available_permits() == 0 {
                self.channels.evict_oldest(PublishChannel::is_idle);
            }
            let acquired = Arc::clone(&self.channel_permits).acquire_owned();
            if let Ok(Ok(permit)) = timeout(EVICTION_INTERVAL, acquired).await {
                return permit;
            }
        }
    }

    /// Fails as `Refused` if the exchange was never found, since its name is probably misspelt, and
    /// as `Unavailable` if it has been deleted since.
    async fn verify_exchange(&self, channel: &Channel, name: &str) -> Result<(), TransportError> {
        if !self.known_exchanges.lock().contains(name) {
            exchanges::require_exchange(channel, name).await?;
            self.known_exchanges.lock().insert(name.to_owned());
        } else if !exchanges::exchange_exists(channel, name).await? {
            return Err(TransportError::unavailable(format!(
                "exchange {name:?} was deleted; have its owner declare it again"
            )));
        }
        Ok(())
    }

    async fn open_publish_channel(
        &self,
        message: &Outgoing,
    ) -> Result<PublishChannel, TransportError> {
        let _open_guard = self.open_lock.lock().await;
        let channel_permit = self.acquire_channel_permit().await;
        let channel = self.connection.open_channel().await?;
        let target = match (&message.route, message.delay) {
            (Route::Endpoint(name, kind), None) => {
                PublishTarget::Queue(to_short_string(&kind.name(name))?)
            }
            (Route::Endpoint(name, _), Some(tier)) => {
                PublishTarget::Queue(to_short_string(&build_delay_queue_name(name, tier))?)
            }
            (Route::Reply(_), _) => PublishTarget::ReplyQueues,
            (Route::Exchange(routing), _) => {
                self.verify_exchange(&channel, &routing.exchange).await?;
                PublishTarget::Exchange(to_short_string(&routing.exchange)?)
            }
            (Route::Topic(topic), _) => {
                // Publishing to a missing exchange would close the channel with sends in flight.
                exchanges::declare_topic(&channel, topic.as_str(), Provisioning::Verify).await?;
                PublishTarget::Topic(to_short_string(topic.as_str())?)
            }
        };
        channel
            .confirm_select(Default::default())
            .await
            .map_err(|error| map_error("enable publisher confirms", &error))?;
        Ok(PublishChannel::start(
            channel,
            target,
            self.connection.inner.status().clone(),
            channel_permit,
        ))
    }
}
