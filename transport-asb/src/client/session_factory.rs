//! AMQP sessions, which are unrelated to the message sessions of an ordered endpoint.

use fe2o3_amqp::session::SessionHandle;
use tokio::sync::{mpsc, oneshot};

use crate::error::ClientError;

pub(super) type SessionRequest = oneshot::Sender<Result<SessionHandle<()>, ClientError>>;

/// Begins AMQP sessions through the task that owns the connection handle.
#[derive(Clone)]
pub(crate) struct SessionFactory(mpsc::UnboundedSender<SessionRequest>);

impl SessionFactory {
    /// Returns the factory, and the requests that the connection's task must serve.
    pub(super) fn channel() -> (Self, mpsc::UnboundedReceiver<SessionRequest>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    pub(crate) async fn begin(&self) -> Result<SessionHandle<()>, ClientError> {
        let (request, session) = oneshot::channel();
        let _ = self.0.send(request);
        session.await.unwrap_or_else(|_| Err(ClientError::other("the connection has ended")))
    }
}
