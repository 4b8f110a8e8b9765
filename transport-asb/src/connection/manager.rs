//! The current connection to the namespace, its status, and reconnection.

use std::sync::Arc;

use surebus_core::{
    Error,
    transport::{BackgroundRuntime, Status, TransportError},
};
use tokio::sync::{Mutex, watch};

use super::{connect::establish_connection, tls::build_tls_config};
use crate::{
    client::{ClientContext, Connection},
    config::{Config, Credential},
    error::{Cause, ClientError},
};

pub(crate) struct ConnectionManager {
    pub(crate) context: Arc<ClientContext>,
    status: watch::Sender<Status>,
    current: Mutex<Option<Arc<Connection>>>,
}

impl ConnectionManager {
    pub(crate) fn new(config: Config, credential: Credential) -> Result<Self, Error> {
        let tls = Arc::new(build_tls_config(&config)?);
        let runtime = BackgroundRuntime::start("surebus-asb").map_err(|error| {
            Error::Config(format!("cannot start the I/O thread for Service Bus: {error}"))
        })?;
        Ok(Self {
            context: Arc::new(ClientContext { config, credential, tls, runtime }),
            status: watch::Sender::new(Status::Down("the transport has not connected yet".into())),
            current: Mutex::default(),
        })
    }

    pub(crate) fn config(&self) -> &Config {
        &self.context.config
    }

    pub(crate) fn watch_status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    pub(crate) async fn connect(&self) -> Result<(), TransportError> {
        let mut current = self.current.lock().await;
        match &*current {
            Some(connection) if connection.loss_error().is_none() => {
                drop(self.status.send_replace(Status::Up))
            }
            _ => drop(self.open_connection(&mut current).await?),
        }
        Ok(())
    }

    /// Returns the current connection. The service closes an idle connection, which is not an
    /// outage, so this reopens it on demand. After any other loss, the bus calls
    /// [`connect`](Self::connect).
    ///
    /// Every error is `Unavailable`, because the call that needs the connection did not cause it.
    pub(crate) async fn get_connection(&self) -> Result<Arc<Connection>, TransportError> {
        let mut current = self.current.lock().await;
        if let Status::Down(reason) = &*self.status.borrow() {
            return Err(TransportError::unavailable(reason));
        }
        let connection =
            match current.as_ref().map(|connection| (connection, connection.loss_error())) {
                Some((connection, None)) => Ok(Arc::clone(connection)),
                Some((_, Some(loss))) if loss.cause != Cause::ForcedDetach => {
                    Err(loss.to_transport_error("reach Service Bus"))
                }
                _ => Box::pin(self.open_connection(&mut current)).await,
            };
        connection.map_err(|error| TransportError::unavailable(error.to_string()))
    }

    pub(crate) async fn close(&self) {
        let mut current = self.current.lock().await;
        self.status.send_replace(Status::Down("the transport is closed".into()));
        if let Some(connection) = current.take() {
            connection.close().await;
        }
    }

    async fn open_connection(
        &self,
        current: &mut Option<Arc<Connection>>,
    ) -> Result<Arc<Connection>, TransportError> {
        let Config { host, port, .. } = &self.context.config;
        let (status, address) = (self.status.clone(), format!("Service Bus at {host}:{port}"));
        let opening = establish_connection(Arc::clone(&self.context));
        let connection = match self.context.run_in_background(opening).await {
            Ok(connection) => Arc::clone(current.insert(connection)),
            Err(error) => {
                let error = error.to_transport_error(format_args!("connect to {address}"));
                status.send_replace(Status::Down(error.to_string()));
                return Err(error);
            }
        };
        status.send_replace(Status::Up);
        connection.on_loss(move |error: ClientError| {
            if error.cause != Cause::ForcedDetach {
                let reason = error.to_transport_error(format_args!("stay connected to {address}"));
                status.send_replace(Status::Down(reason.to_string()));
            }
        });
        Ok(connection)
    }
}
