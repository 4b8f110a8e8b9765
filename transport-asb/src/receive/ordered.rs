//! The receiver of an ordered endpoint, which consumes a bounded number of sessions at once.

use std::sync::Arc;

use surebus_core::transport::{
    Delivery, EndpointSpec, Prefetch, ReceiveEvent, Receiver, TransportError, async_trait,
};
use tokio::{
    sync::{Semaphore, mpsc},
    time::sleep,
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use super::session::LockedSession;
use crate::{
    client::{Connection, Entity, THROTTLE_RETRY_DELAY},
    error::{Cause, ClientError},
};

/// The sessions in addition to the endpoint's concurrency, so that keys that wait for a retry do
/// not block other keys.
const EXTRA_SESSIONS: usize = 32;

/// The maximum number of unsettled messages of one session. More would only delay its release.
const MAX_SESSION_WINDOW: usize = 16;

/// The number of concurrent requests for an available session.
const ACCEPTOR_COUNT: usize = 8;

/// This many transient failures of one acceptor in a row, about 10 s, are reported as an error.
const MAX_CONSECUTIVE_FAILURES: u32 = 40;

pub(crate) struct OrderedReceiver {
    acceptor: SessionAcceptor,
    concurrency: usize,
    deliveries: mpsc::UnboundedReceiver<Result<Delivery, ClientError>>,
    /// Releases every session when it is dropped. It is disarmed after an error: the bus then drops
    /// this receiver while handlers still run, and their keys must stay locked until they end.
    release_guard: Option<DropGuard>,
    accept_guard: DropGuard,
}

#[derive(Clone)]
struct SessionAcceptor {
    queue: Entity,
    /// Bounded by the session permits and the window of each session.
    deliveries: mpsc::UnboundedSender<Result<Delivery, ClientError>>,
    tasks: TaskTracker,
    closing: CancellationToken,
}

impl OrderedReceiver {
    pub(crate) async fn open(
        connection: &Arc<Connection>,
        endpoint: &EndpointSpec,
    ) -> Result<Self, TransportError> {
        let queue = Entity::new(connection, endpoint.name.as_str());
        connection
            .check_sessions(&queue.path)
            .await
            .map_err(|error| to_receive_error(&queue, &error))?;
        let ((sender, deliveries), closing) = (mpsc::unbounded_channel(), CancellationToken::new());
        let tasks = TaskTracker::new();
        let acceptor =
            SessionAcceptor { queue, deliveries: sender, tasks, closing: closing.clone() };
        Ok(Self {
            acceptor,
            concurrency: endpoint.concurrency,
            deliveries,
            accept_guard: closing.child_token().drop_guard(),
            release_guard: Some(closing.drop_guard()),
        })
    }
}

fn to_receive_error(queue: &Entity, error: &ClientError) -> TransportError {
    error.to_transport_error(format_args!("receive from the sessions of `{}`", queue.path))
}

impl SessionAcceptor {
    /// Accepts the next available session for each free permit, until that fails.
    async fn run_accept_loop(self, session_permits: Arc<Semaphore>, window: usize) {
        let mut failure_count = 0;
        while let Ok(permit) = Arc::clone(&session_permits).acquire_owned().await {
            match LockedSession::accept(&self.queue).await {
                Ok(session) => {
                    failure_count = 0;
                    let session_task =
                        session.run(window, self.deliveries.clone(), self.closing.clone());
                    self.tasks.spawn(async move {
                        session_task.await;
                        drop(permit);
                    });
                }
                Err(error) => {
                    failure_count = match error.cause {
                        Cause::ServerTimeout => 0,
                        Cause::Conflict | Cause::Throttled | Cause::ForcedDetach => {
                            failure_count + 1
                        }
                        _ => MAX_CONSECUTIVE_FAILURES,
                    };
                    if failure_count >= MAX_CONSECUTIVE_FAILURES {
                        return drop(self.deliveries.send(Err(error)));
                    }
                    sleep(THROTTLE_RETRY_DELAY / 4).await;
                }
            }
        }
    }
}

#[async_trait]
impl Receiver for OrderedReceiver {
    async fn resume(&mut self, prefetch: Prefetch) -> Result<(), TransportError> {
        let SessionAcceptor { tasks, queue, .. } = &self.acceptor;
        // A closed tracker marks this receiver as started. It still accepts new tasks.
        if !tasks.close() {
            return Err(TransportError::refused("an ordered receiver cannot change its window"));
        }
        let max_sessions =
            self.concurrency.saturating_add(EXTRA_SESSIONS).min(prefetch.messages).max(1);
        let (session_permits, session_window) = (
            Arc::new(Semaphore::new(max_sessions)),
            (prefetch.messages / max_sessions).min(MAX_SESSION_WINDOW),
        );
        for _ in 0..ACCEPTOR_COUNT {
            let accept_loop =
                self.acceptor.clone().run_accept_loop(Arc::clone(&session_permits), session_window);
            let accept_loop =
                self.accept_guard.token().clone().run_until_cancelled_owned(accept_loop);
            tasks.spawn_on(accept_loop, queue.connection.context.runtime.handle());
        }
        Ok(())
    }

    async fn pause(&mut self, _: &mut Vec<Delivery>) -> Result<(), TransportError> {
        Err(TransportError::refused("an ordered receiver cannot pause; close it"))
    }

    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError> {
        let first = self.deliveries.recv().await;
        for result in
            first.into_iter().chain(std::iter::from_fn(|| self.deliveries.try_recv().ok()))
        {
            match result {
                Ok(delivery) => batch.push(delivery),
                Err(error) => {
                    let _ = self.release_guard.take().map(DropGuard::disarm);
                    return Err(to_receive_error(&self.acceptor.queue, &error));
                }
            }
        }
        Ok(ReceiveEvent::Deliveries)
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError> {
        Ok(None)
    }

    async fn close(self: Box<Self>) {
        self.acceptor.closing.cancel();
        self.acceptor.tasks.close();
        self.acceptor.tasks.wait().await;
    }
}
