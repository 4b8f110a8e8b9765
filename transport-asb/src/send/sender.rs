//! Starts each send on the link of its destination.

use std::sync::Arc;

use fe2o3_amqp::Sendable;
use surebus_core::{
    HeaderValue,
    transport::{
        Confirmation, ErrorKind, Outgoing, Route, SendLimiter, SendOutcome, TransportError,
    },
};
use tokio::{sync::mpsc, time::Instant};

use super::{
    destination::DestinationValidator,
    send_loop::{resolve_rejection, run_send_task},
};
use crate::{
    client::{Entity, SendJob, SendQueue, management::ManagementClient},
    connection::ConnectionManager,
    error::ClientError,
    mapping::to_amqp_message,
    names,
    provision::SubscriberCache,
};

/// The service's size limit for one property.
const MAX_PROPERTY_BYTES: usize = 32 << 10;

pub(crate) struct MessageSender {
    connections: Arc<ConnectionManager>,
    management: Arc<ManagementClient>,
    subscribers: Arc<SubscriberCache>,
    destinations: DestinationValidator,
    limiter: SendLimiter,
}

impl MessageSender {
    pub(crate) fn new(
        connections: &Arc<ConnectionManager>,
        management: &Arc<ManagementClient>,
        subscribers: &Arc<SubscriberCache>,
    ) -> Self {
        Self {
            connections: Arc::clone(connections),
            management: Arc::clone(management),
            subscribers: Arc::clone(subscribers),
            destinations: DestinationValidator::new(Arc::clone(management)),
            limiter: SendLimiter::new(connections.config().max_in_flight),
        }
    }

    pub(crate) async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError> {
        let entity = self.resolve_entity(&message.route).await?;
        let path = Arc::clone(&entity.path);
        match (self.start_send(entity, message).await, &message.route) {
            // A delayed publish goes to the subscriptions that exist when it is due.
            (Ok(confirmation), Route::Topic(_)) if message.delay.is_none() => {
                Ok(self.subscribers.check_confirmation(&self.management, &path, confirmation))
            }
            (Err(error), Route::Topic(_)) if error.kind() == ErrorKind::Missing => {
                self.destinations.take_creation_time(&path);
                Err(error)
            }
            (result, _) => result,
        }
    }

    pub(crate) async fn cancel_scheduled(
        &self,
        route: &Route,
        ticket: u64,
    ) -> Result<(), TransportError> {
        let cancelled =
            self.resolve_entity(route).await?.cancel_scheduled(ticket.cast_signed()).await;
        cancelled
            .map_err(|error| error.to_transport_error(format_args!("cancel a message for {route}")))
    }

    /// Waits until no send is in flight.
    pub(crate) async fn drain(&self) {
        self.limiter.drain().await;
    }

    async fn resolve_entity(&self, route: &Route) -> Result<Entity, TransportError> {
        Ok(Entity::new(&self.connections.get_connection().await?, names::build_route_path(route)?))
    }

    async fn start_send(
        &self,
        entity: Entity,
        message: &Outgoing,
    ) -> Result<Confirmation, TransportError> {
        let operation = || format!("send to `{}`", entity.path);
        // The service rejects a longer header with "please retry", as if the error were transient.
        let is_too_long = |(_, value): &(_, &HeaderValue)| {
            value.as_str().is_some_and(|text| text.len() > MAX_PROPERTY_BYTES)
        };
        if let Some((name, _)) = message.envelope.headers.iter().find(is_too_long) {
            return Err(TransportError::too_large(format!(
                "cannot {}: the header {name:?} is over the size limit of {MAX_PROPERTY_BYTES} bytes; make it smaller",
                operation()
            )));
        }
        let open = || self.open_link(&entity, &message.route);
        let permit = self.limiter.acquire(message.envelope.body.len()).await;
        let send_queues = match message.route {
            Route::Reply(_) => &entity.connection.reply_send_queues,
            _ => &entity.connection.send_queues,
        };
        let send_queue = send_queues
            .get_or_open(&*entity.path, open)
            .await
            .map_err(|error| error.to_unsent_error(operation()))?;
        let (confirmer, confirmation) = Confirmation::channel();
        if message.cancellable {
            entity
                .get_management_node()
                .await
                .map_err(|error| error.to_unsent_error(operation()))?;
            let (message, operation) = (to_amqp_message(message), operation());
            Arc::clone(&entity.connection.context).spawn_task(async move {
                confirmer.resolve(match entity.schedule(&message).await {
                    Ok(sequence) => Ok(SendOutcome::Scheduled(sequence.cast_unsigned())),
                    Err(error) => resolve_rejection(&error, &operation),
                });
                drop(permit);
            });
            return Ok(confirmation);
        }
        let message = Sendable::builder().message(to_amqp_message(message)).build();
        let job = SendJob { message, queued_at: Instant::now(), confirmer, _permit: permit };
        match send_queue.send(job) {
            Ok(()) => Ok(confirmation),
            Err(_) => Err(ClientError::other("the sending link has just ended")
                .to_transport_error(operation())),
        }
    }

    /// Attaches a sending link to `entity`, and spawns the task that owns it.
    async fn open_link(&self, entity: &Entity, route: &Route) -> Result<SendQueue, ClientError> {
        let Entity { connection, path, .. } = entity;
        self.destinations.validate(route, path).await?;
        let (send_queue, jobs) = mpsc::unbounded_channel();
        let attach = || connection.open_sender(path);
        let sender = connection.token_manager.retry_with_new_token(path, attach).await?;
        connection.context.spawn_task(run_send_task(sender, jobs, Arc::clone(path)));
        Ok(send_queue)
    }
}
