//! The state that outlives each connection.

use std::sync::Arc;

use rustls::ClientConfig;
use surebus_core::transport::BackgroundRuntime;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::{Config, Credential},
    error::ClientError,
};

/// The configuration, credential and runtime that the AMQP and HTTP clients share.
pub(crate) struct ClientContext {
    pub(crate) config: Config,
    pub(crate) credential: Credential,
    pub(crate) tls: Arc<ClientConfig>,
    /// Runs the AMQP connection and every renewal, so that a blocked handler cannot stall them.
    pub(crate) runtime: BackgroundRuntime,
}

impl ClientContext {
    pub(crate) fn spawn_task<F>(&self, task: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.runtime.handle().spawn(task)
    }

    /// Runs `call` on the background runtime, and cancels it if the caller is cancelled.
    ///
    /// A call that takes a mutex which a renewal also takes must run there: on a blocked application
    /// runtime it would never release that mutex.
    pub(crate) async fn run_in_background<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T, ClientError>> + Send + 'static,
    ) -> Result<T, ClientError> {
        AbortOnDropHandle::new(self.spawn_task(call)).await.map_err(ClientError::other)?
    }
}
