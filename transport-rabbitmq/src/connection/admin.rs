use std::{sync::Arc, time::Duration};

use lapin::Channel;
use surebus_core::transport::TransportError;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use super::connector::{Connection, Connector};
use crate::{config::Config, error::map_error};

/// The interval between attempts to open a channel while the connection is at `channel_max`.
const CHANNEL_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// A connection for administration, which connects on first use and after a disconnect. Each
/// operation opens its own channel, because any rejection closes the channel.
pub(crate) struct AdminConnection {
    connector: Arc<Connector>,
    /// Part of the connection name in the management UI.
    purpose: &'static str,
    connection: Mutex<Option<Connection>>,
}

impl AdminConnection {
    pub(crate) fn new(connector: Arc<Connector>, purpose: &'static str) -> Self {
        Self { connector, purpose, connection: Mutex::default() }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.connector.config
    }

    /// Opens a channel. At `channel_max`, it waits for another call to close one.
    pub(crate) async fn open_channel(&self) -> Result<Channel, TransportError> {
        let mut cached = self.connection.lock().await;
        let connection =
            match cached.take().filter(|connection| connection.inner.status().connected()) {
                Some(connection) => connection,
                None => self.connector.connect(self.purpose).await?,
            };
        let (connection, open_timeout) =
            (cached.insert(connection), self.config().connection_timeout);
        let started_at = Instant::now();
        while let Ok(opened) = timeout(open_timeout, connection.inner.create_channel()).await {
            match opened {
                Err(error)
                    if matches!(error.kind(), lapin::ErrorKind::ChannelsLimitReached)
                        && started_at.elapsed() < open_timeout =>
                {
                    sleep(CHANNEL_RETRY_INTERVAL).await;
                }
                opened => return opened.map_err(|error| map_error("open a channel", &error)),
            }
        }
        *cached = None;
        Err(TransportError::unavailable("cannot open a channel: RabbitMQ has stopped responding"))
    }

    pub(crate) async fn close(&self) {
        if let Some(connection) = self.connection.lock().await.take() {
            connection.close().await;
        }
    }
}
