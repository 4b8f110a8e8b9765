//! One open AMQP connection, and the links that are cached on it.

use std::sync::Arc;

use fe2o3_amqp::{Session, connection::ConnectionHandle};
use surebus_core::transport::ResourceCache;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    cbs::TokenManager,
    context::ClientContext,
    outcomes::Outcomes,
    rpc::RpcClient,
    send_queue::SendQueue,
    session_factory::{SessionFactory, SessionRequest},
    timeouts::OPERATION_TIMEOUT,
};
use crate::error::{ClientError, to_client_error};

/// Requesters are short-lived, so only the most recently used reply links stay open.
const MAX_REPLY_LINKS: usize = 128;

pub(crate) struct Connection {
    pub(crate) context: Arc<ClientContext>,
    pub(crate) session_factory: SessionFactory,
    pub(crate) token_manager: Arc<TokenManager>,
    /// By entity path, the queue of the task that owns its sending link.
    pub(crate) send_queues: ResourceCache<String, SendQueue>,
    pub(crate) reply_send_queues: ResourceCache<String, SendQueue>,
    /// By entity path, the client of its management node.
    pub(crate) management_nodes: ResourceCache<String, RpcClient>,
    pub(crate) outcomes: Arc<Outcomes>,
    closing: CancellationToken,
    /// The error that ended the connection. The sender is dropped when the connection ends for any
    /// reason.
    loss: watch::Receiver<Option<ClientError>>,
}

impl Connection {
    /// Spawns the task that owns `handle` on the current runtime.
    pub(crate) fn start(
        context: Arc<ClientContext>,
        handle: ConnectionHandle<()>,
        outcomes: Arc<Outcomes>,
    ) -> Self {
        let (session_factory, session_requests) = SessionFactory::channel();
        let closing = CancellationToken::new();
        let (loss_sender, loss) = watch::channel(None);
        tokio::spawn(run_connection_loop(
            Arc::clone(&context),
            handle,
            session_requests,
            closing.clone(),
            loss_sender,
        ));
        Self {
            token_manager: Arc::new(TokenManager::new(
                Arc::clone(&context),
                session_factory.clone(),
            )),
            context,
            session_factory,
            send_queues: ResourceCache::new(),
            reply_send_queues: ResourceCache::with_capacity(MAX_REPLY_LINKS),
            management_nodes: ResourceCache::new(),
            outcomes,
            closing,
            loss,
        }
    }

    /// The error that ended the connection, if any.
    pub(crate) fn loss_error(&self) -> Option<ClientError> {
        self.loss.borrow().clone()
    }

    /// Calls `callback` if the connection ends other than by [`close`](Self::close) or a drop.
    pub(crate) fn on_loss(&self, callback: impl FnOnce(ClientError) + Send + 'static) {
        let mut loss = self.loss.clone();
        self.context.spawn_task(async move {
            if let Some(error) =
                loss.wait_for(Option::is_some).await.ok().and_then(|error| error.clone())
            {
                callback(error);
            }
        });
    }

    pub(crate) async fn close(&self) {
        self.closing.cancel();
        let _ = self.loss.clone().wait_for(Option::is_some).await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

/// Owns `handle`, which is needed both to begin sessions and to detect the end of the connection.
/// `_context` keeps the background runtime alive until the connection has closed.
async fn run_connection_loop(
    _context: Arc<ClientContext>,
    mut handle: ConnectionHandle<()>,
    mut session_requests: mpsc::UnboundedReceiver<SessionRequest>,
    closing: CancellationToken,
    loss_sender: watch::Sender<Option<ClientError>>,
) {
    let serve_requests = async {
        loop {
            let request = tokio::select! {
                result = handle.on_close() => {
                    return result.map_or_else(to_client_error, |()| ClientError::other("the service closed the connection"));
                }
                Some(request) = session_requests.recv() => request,
            };
            match timeout(OPERATION_TIMEOUT, Session::begin(&mut handle)).await {
                Ok(session) => drop(request.send(session.map_err(to_client_error))),
                Err(_) => return ClientError::no_response(OPERATION_TIMEOUT),
            }
        }
    };
    match closing.run_until_cancelled(serve_requests).await {
        Some(error) => drop(loss_sender.send_replace(Some(error))),
        None => drop(timeout(OPERATION_TIMEOUT, handle.close()).await),
    }
}
