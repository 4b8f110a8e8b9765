//! Opens AMQP connections, with failover between the configured hosts.

use std::sync::atomic::{AtomicUsize, Ordering};

use lapin::{Channel, ConnectionProperties, uri::AMQPUri};
use parking_lot::Mutex;
use surebus_core::transport::{BackgroundRuntime, BrokerIdentity, TransportError};
use tokio::{runtime::Handle, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    client::socket,
    config::{Config, format_address},
    error::{map_connect_error, map_error},
};

/// Returns the process-wide runtime for sockets, heartbeats and acknowledgements, which a blocking
/// handler cannot stall. It is never stopped, because lapin's threads still use it after a
/// connection is dropped.
pub(crate) fn start_background_runtime() -> Result<Handle, TransportError> {
    static RUNTIME: Mutex<Option<BackgroundRuntime>> = Mutex::new(None);
    let handle = match &mut *RUNTIME.lock() {
        Some(runtime) => runtime.handle().clone(),
        empty => {
            let started = BackgroundRuntime::start("surebus-rabbitmq").map_err(|error| {
                TransportError::unavailable(format!("cannot start RabbitMQ's I/O thread: {error}"))
            })?;
            empty.insert(started).handle().clone()
        }
    };
    Ok(handle)
}

/// An AMQP connection. Dropping it without calling `close` aborts its socket.
pub(crate) struct Connection {
    pub(crate) inner: lapin::Connection,
    abort_guard: Mutex<Option<DropGuard>>,
}

impl Connection {
    pub(crate) async fn open_channel(&self) -> Result<Channel, TransportError> {
        self.inner.create_channel().await.map_err(|error| map_error("open a channel", &error))
    }

    /// Performs the close handshake. An error is ignored, since the connection is then already
    /// lost.
    pub(crate) async fn close(&self) {
        if self.inner.close(200, "closed by the application".into()).await.is_ok() {
            // lapin now closes the socket itself, and would log an abort as an error.
            self.abort_guard.lock().take().map(DropGuard::disarm);
        }
    }
}

pub(crate) struct Connector {
    pub(crate) config: Config,
    /// The host to try first, which is the last one that accepted a connection.
    preferred_host_index: AtomicUsize,
}

impl Connector {
    pub(crate) fn new(config: Config) -> Self {
        Self { config, preferred_host_index: AtomicUsize::new(0) }
    }

    /// Identifies the broker by the address and vhost of each host.
    pub(crate) fn identify_broker(&self) -> BrokerIdentity {
        let format_host = |host: &AMQPUri| {
            format!("{}/{}", format_address(host).to_ascii_lowercase(), host.vhost)
        };
        BrokerIdentity::Addresses(self.config.hosts.iter().map(format_host).collect())
    }

    /// Tries each host once. `purpose` is part of the connection name in the management UI.
    pub(crate) async fn connect(&self, purpose: &str) -> Result<Connection, TransportError> {
        let hosts = &self.config.hosts;
        let mut errors = Vec::new();
        for (index, host) in hosts
            .iter()
            .enumerate()
            .cycle()
            .skip(self.preferred_host_index.load(Ordering::Relaxed))
            .take(hosts.len())
        {
            // Advance before the attempt, so that the call after a cancelled one starts at the next
            // host.
            self.preferred_host_index.store((index + 1) % hosts.len(), Ordering::Relaxed);
            match self.connect_to_host(host, purpose).await {
                Ok(connection) => {
                    self.preferred_host_index.store(index, Ordering::Relaxed);
                    return Ok(connection);
                }
                Err(error) => errors.push(error),
            }
        }
        let text = errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
        let is_outage = errors.iter().any(TransportError::is_outage);
        Err(if is_outage {
            TransportError::unavailable(text)
        } else {
            TransportError::refused(text)
        })
    }

    async fn connect_to_host(
        &self,
        host: &AMQPUri,
        purpose: &str,
    ) -> Result<Connection, TransportError> {
        let config = &self.config;
        let operation = format!("connect to RabbitMQ at {}", format_address(host));
        let name = format!("{} ({purpose})", config.connection_name);
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let tls = config.tls.read().map_err(TransportError::refused)?;
        let abort_token = CancellationToken::new();
        let runtime = start_background_runtime()?;
        let connecting =
            socket::connect(host.clone(), properties, tls, abort_token.clone(), runtime);
        let abort_guard = Mutex::new(Some(abort_token.drop_guard()));
        let Ok(connected) = timeout(config.connection_timeout, connecting).await else {
            let formatted_timeout = humantime::format_duration(config.connection_timeout);
            return Err(TransportError::unavailable(format!(
                "cannot {operation}: no response within {formatted_timeout}"
            )));
        };
        let inner = connected.map_err(|error| map_connect_error(&operation, &error))?;
        match inner.configuration().frame_max() {
            broker_frame_max if broker_frame_max < config.frame_max => {
                Err(TransportError::refused(format!(
                    "cannot {operation}: the broker allows frames of only {broker_frame_max} \
                     bytes; add `frame_max={broker_frame_max}` to the URL"
                )))
            }
            _ => Ok(Connection { inner, abort_guard }),
        }
    }
}
