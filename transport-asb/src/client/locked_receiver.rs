//! Receives locked messages from one entity, over a sequence of links of which at most one is fetching.

use std::{future::pending, sync::Arc};

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{
    command::{Command, CommandSender, Settlement},
    entity::Entity,
    locks::LockTable,
    receive_loop::{LockedMessage, ReceiveLoop},
};
use crate::error::ClientError;

/// Dropping it returns every unsettled message, which the service would otherwise keep locked.
pub(crate) struct LockedReceiver {
    pub(crate) locks: Arc<LockTable>,
    is_scan: bool,
    /// The link that is fetching, and the channel on which it reports its error.
    active_link: Option<(CommandSender, oneshot::Receiver<ClientError>)>,
    command_senders: Vec<mpsc::WeakUnboundedSender<Command>>,
    link_tasks: TaskTracker,
    message_sender: mpsc::UnboundedSender<LockedMessage>,
    message_receiver: mpsc::UnboundedReceiver<LockedMessage>,
    _renewal_task: AbortOnDropHandle<()>,
}

impl LockedReceiver {
    pub(crate) fn new(entity: Entity, is_scan: bool) -> Self {
        let locks = Arc::new(LockTable::new(entity));
        let renewal_task =
            locks.entity.connection.context.spawn_task(Arc::clone(&locks).run_renewal_loop());
        let _renewal_task = AbortOnDropHandle::new(renewal_task);
        let ((message_sender, message_receiver), link_tasks) =
            (mpsc::unbounded_channel(), TaskTracker::new());
        link_tasks.close();
        Self {
            locks,
            is_scan,
            active_link: None,
            command_senders: Vec::new(),
            link_tasks,
            message_sender,
            message_receiver,
            _renewal_task,
        }
    }

    /// Fetches whenever fewer than `window` messages are held. To reduce the window, call
    /// [`stop_fetching`](Self::stop_fetching) first.
    pub(crate) async fn start_fetching(&mut self, window: usize) -> Result<(), ClientError> {
        if self.active_link.is_none() {
            let (command_sender, commands) = mpsc::unbounded_channel();
            let Entity { connection, path, .. } = &self.locks.entity;
            let attached = connection.open_receiver(path).await?;
            let receive_loop = ReceiveLoop::new(
                attached,
                &self.locks,
                &command_sender,
                self.message_sender.clone(),
                self.is_scan,
            );
            let (error_sender, error_receiver) = oneshot::channel();
            self.link_tasks.spawn_on(
                receive_loop.run(commands, error_sender),
                connection.context.runtime.handle(),
            );
            self.command_senders.retain(|command_sender| command_sender.strong_count() > 0);
            self.command_senders.push(command_sender.downgrade());
            self.active_link = Some((command_sender, error_receiver));
        }
        self.locks.set_window(window);
        Ok(())
    }

    /// Ensures that the window has capacity for `count` messages in addition to those that are held.
    pub(crate) async fn extend_window(&mut self, count: usize) -> Result<(), ClientError> {
        let required = self.locks.len() + count;
        self.start_fetching(required.max(self.locks.window())).await
    }

    pub(crate) fn stop_fetching(&mut self) {
        if let Some((command_sender, _)) = self.active_link.take() {
            let _ = command_sender.send(Command::StopFetching);
        }
        self.locks.set_window(0);
    }

    /// Waits for the next message. Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<LockedMessage, ClientError> {
        let wait_for_error = async {
            let Some((_, error_receiver)) = &mut self.active_link else { return pending().await };
            error_receiver
                .await
                .unwrap_or_else(|_| ClientError::other("the receiving link has ended"))
        };
        let error = tokio::select! {
            biased;
            Some(message) = self.message_receiver.recv() => return Ok(message),
            error = wait_for_error => error,
        };
        self.active_link = None;
        Err(error)
    }

    pub(crate) fn try_next(&mut self) -> Option<LockedMessage> {
        self.message_receiver.try_recv().ok()
    }

    /// Waits until the service has received every earlier settlement.
    pub(crate) async fn flush(&self) {
        let request_flush = |command_sender: CommandSender| {
            let (flush_sender, flush_receiver) = oneshot::channel();
            command_sender.send(Command::Flush(flush_sender)).ok().map(|()| flush_receiver)
        };
        join_all(
            self.command_senders
                .iter()
                .filter_map(|weak_sender| weak_sender.upgrade())
                .filter_map(request_flush),
        )
        .await;
        // A stopped link with no locks accepts no commands, and flushes as it closes.
        if self.active_link.is_none() && self.locks.len() == 0 {
            self.link_tasks.wait().await;
        }
    }

    pub(crate) async fn close(self) {
        let link_tasks = self.link_tasks.clone();
        drop(self);
        link_tasks.wait().await;
    }
}

impl Drop for LockedReceiver {
    fn drop(&mut self) {
        self.stop_fetching();
        // These never reached the bus, so their delivery count must not increase.
        while let Some(message) = self.try_next() {
            self.locks.settle(message.lock_id, Settlement::Release);
        }
        self.locks.settle_all(if self.is_scan { Settlement::Release } else { Settlement::Abandon });
    }
}
