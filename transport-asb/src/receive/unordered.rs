//! The receiver of an unordered endpoint: its input queue and its quarantine queue.

use std::{sync::Arc, time::Duration};

use surebus_core::transport::{
    Delivery, Name, Prefetch, QueueKind, ReceiveEvent, Receiver, TransportError, async_trait,
};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::entity_receiver::EntityReceiver;
use crate::{
    client::{Connection, Entity},
    error::{Cause, ClientError},
};

const MAX_SUSPECT_POLL_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct UnorderedReceiver {
    input: EntityReceiver,
    suspects: EntityReceiver,
    suspect_notifications: mpsc::Receiver<Result<(), ClientError>>,
    _suspect_poll_task: AbortOnDropHandle<()>,
}

impl UnorderedReceiver {
    pub(crate) async fn open(
        connection: &Arc<Connection>,
        endpoint: &Name,
    ) -> Result<Self, TransportError> {
        let entity = |queue_kind: QueueKind| Entity::new(connection, queue_kind.name(endpoint));
        let (mut input, quarantine_queue) =
            (EntityReceiver::new(entity(QueueKind::Input)), entity(QueueKind::Quarantine));
        let suspects = EntityReceiver::new(quarantine_queue.clone());
        let (resumed, has_suspect) = tokio::join!(input.resume(0), quarantine_queue.has_message());
        resumed?;

        let (notifier, suspect_notifications) = mpsc::channel(1);
        if has_suspect.map_err(|error| suspects.to_receive_error(&error))? {
            let _ = notifier.try_send(Ok(()));
        }
        let _suspect_poll_task = AbortOnDropHandle::new(
            connection.context.spawn_task(run_suspect_poll_loop(quarantine_queue, notifier)),
        );
        Ok(Self { input, suspects, suspect_notifications, _suspect_poll_task })
    }
}

/// Peeks without locking, because a crash while a suspect is locked would increase its delivery count.
async fn run_suspect_poll_loop(suspects: Entity, notifier: mpsc::Sender<Result<(), ClientError>>) {
    let interval =
        (suspects.connection.context.config.lock_duration / 2).min(MAX_SUSPECT_POLL_INTERVAL);
    loop {
        sleep(interval).await;
        let notification = match suspects.has_message().await {
            Ok(true) => Ok(()),
            Err(error) if error.cause == Cause::EntityNotFound => Err(error),
            _ => continue,
        };
        let _ = notifier.try_send(notification);
    }
}

#[async_trait]
impl Receiver for UnorderedReceiver {
    async fn resume(&mut self, prefetch: Prefetch) -> Result<(), TransportError> {
        self.input.resume(prefetch.messages).await
    }

    async fn pause(&mut self, fetched: &mut Vec<Delivery>) -> Result<(), TransportError> {
        self.input.pause(fetched);
        Ok(())
    }

    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError> {
        tokio::select! {
            biased;
            Some(notification) = self.suspect_notifications.recv() => {
                notification.map_err(|error| self.suspects.to_receive_error(&error))?;
                Ok(ReceiveEvent::Suspects)
            }
            event = self.input.next(batch) => event,
        }
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError> {
        tokio::join!(self.input.receiver.flush(), self.suspects.receiver.flush());
        let _ = self.suspect_notifications.try_recv();
        self.suspects.take_one().await.map_err(|error| self.suspects.to_receive_error(&error))
    }

    async fn close(self: Box<Self>) {
        tokio::join!(self.input.receiver.close(), self.suspects.receiver.close());
    }
}
