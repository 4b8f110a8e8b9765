//! A task that pipelines the publishes of one channel, and resolves each with its publisher
//! confirm.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesOrdered};
use lapin::{
    BasicProperties, Channel, Confirmation, ConnectionStatus, message::BasicReturnMessage,
    options::BasicPublishOptions, types::ShortString,
};
use surebus_core::transport::{
    Confirmer, Envelope, ErrorKind, Resource, SendOutcome, SendPermit, TransportError,
};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    time::{Instant, MissedTickBehavior, interval_at},
};

use crate::error::{FailedPublish, map_publish_error};

/// The interval between idle checks. A channel that receives no confirm for a full interval is
/// closed, whether it is idle or stalled.
const CONFIRM_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) enum PublishTarget {
    Queue(ShortString),
    Topic(ShortString),
    /// An external exchange. Each publish supplies its routing key.
    Exchange(ShortString),
    /// The reply queue that each publish names. There are too many to open a channel for each.
    ReplyQueues,
}

pub(crate) struct Publish {
    pub(crate) envelope: Arc<Envelope>,
    pub(crate) properties: BasicProperties,
    /// The reply address, or the routing key for an external exchange.
    pub(crate) key: ShortString,
    pub(crate) confirmer: Confirmer,
    /// Held until the confirm arrives. This bounds the task's otherwise unbounded queue.
    pub(crate) permit: SendPermit,
}

/// A handle to the task. The channel closes when the last clone is dropped and every publish is
/// resolved.
#[derive(Clone)]
pub(crate) struct PublishChannel {
    publishes: mpsc::UnboundedSender<(Publish, Arc<()>)>,
    /// Each clone and each unconfirmed publish holds a reference.
    usage_count: Arc<()>,
}

impl PublishChannel {
    /// `channel_permit` is released when the channel has closed.
    pub(crate) fn start(
        channel: Channel,
        target: PublishTarget,
        connection_status: ConnectionStatus,
        channel_permit: OwnedSemaphorePermit,
    ) -> Self {
        let (publishes, receiver) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            run_publish_loop(&channel, target, connection_status, receiver).await;
            // An error means that the channel is already closed.
            let _ = channel.close(200, "idle".into()).await;
            drop(channel_permit);
        });
        Self { publishes, usage_count: Arc::default() }
    }

    /// Whether this is the only clone and every publish is resolved, so that a later publish on
    /// another channel cannot overtake one.
    pub(crate) fn is_idle(&self) -> bool {
        Arc::strong_count(&self.usage_count) == 1
    }

    /// Queues `publish`. Fails if the channel has closed.
    pub(crate) fn enqueue(self, publish: Publish) -> Result<(), TransportError> {
        self.publishes.send((publish, self.usage_count)).map_err(|_| build_closed_error())
    }
}

impl Resource for PublishChannel {
    fn is_open(&self) -> bool {
        !self.publishes.is_closed()
    }
}

async fn run_publish_loop(
    channel: &Channel,
    target: PublishTarget,
    connection_status: ConnectionStatus,
    mut publishes: mpsc::UnboundedReceiver<(Publish, Arc<()>)>,
) {
    let mut unconfirmed = FuturesOrdered::new();
    let mut returns = PendingReturns::default();
    let mut idle_checks = interval_at(Instant::now() + CONFIRM_IDLE_TIMEOUT, CONFIRM_IDLE_TIMEOUT);
    idle_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut batch, mut is_accepting) = (Vec::new(), true);
    // The number of idle checks since the last confirm or the last change from idle to busy.
    let mut idle_check_count = 0;
    // The result of the first publish that failed because the channel closed.
    let mut close_error: Option<TransportError> = None;
    while is_accepting || !unconfirmed.is_empty() {
        tokio::select! {
            biased;
            Some((published, confirm)) = unconfirmed.next() => {
                let Published { envelope, key, confirmer, .. } = published;
                idle_check_count = 0;
                let is_open = channel.status().connected();
                if !is_open {
                    publishes.close();
                }
                confirmer.resolve(match (confirm, &close_error) {
                    (Some(Ok(confirm)), _) => {
                        to_send_outcome(&target, &envelope, confirm, &mut returns)
                    }
                    // The bus must learn from every publish that its topic was deleted.
                    (_, Some(error)) if error.kind() == ErrorKind::Missing => Err(error.clone()),
                    (Some(Err(error)), _) => {
                        let is_only_in_flight = close_error.is_none() && unconfirmed.is_empty();
                        let failed_publish = FailedPublish {
                            body_size: envelope.body.len(),
                            routing_key: key.as_str(),
                            is_to_topic: matches!(target, PublishTarget::Topic(_)),
                            is_only_candidate: is_open || is_only_in_flight,
                        };
                        let result = map_publish_error(&failed_publish, &error);
                        if !is_open {
                            close_error.get_or_insert_with(|| result.clone());
                        }
                        Err(result)
                    }
                    (None, _) => Err(build_closed_error()),
                });
            }
            count = publishes.recv_many(&mut batch, 256), if is_accepting => {
                is_accepting = count > 0;
                if unconfirmed.is_empty() {
                    idle_check_count = 0;
                }
                let sends = batch.drain(..).map(|queued| send_publish(channel, &target, queued));
                unconfirmed.extend(sends);
            }
            _ = idle_checks.tick() => {
                idle_check_count += u32::from(!connection_status.blocked());
                if idle_check_count > 1 {
                    publishes.close();
                    // Their outcome is unknown, and the bus sends them again on a new channel.
                    unconfirmed = FuturesOrdered::new();
                }
            }
        }
    }
}

struct Published {
    envelope: Arc<Envelope>,
    key: ShortString,
    confirmer: Confirmer,
    _permit: SendPermit,
    _channel_usage: Arc<()>,
}

/// `None` means that the channel had closed before anything was written.
type PublishResult = Option<lapin::Result<Confirmation>>;

/// lapin queues the frames on the first poll, so publishes are written in the order of `enqueue`.
async fn send_publish(
    channel: &Channel,
    target: &PublishTarget,
    (publish, channel_usage): (Publish, Arc<()>),
) -> (Published, PublishResult) {
    let Publish { envelope, properties, key, confirmer, permit } = publish;
    let (exchange, routing_key) = match target {
        PublishTarget::Queue(queue) => (ShortString::default(), queue.clone()),
        PublishTarget::Topic(exchange) | PublishTarget::Exchange(exchange) => {
            (exchange.clone(), key.clone())
        }
        PublishTarget::ReplyQueues => (ShortString::default(), key.clone()),
    };
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let confirm = if channel.status().connected() {
        Some(
            async {
                channel
                    .basic_publish(exchange, routing_key, options, &envelope.body, properties)
                    .await?
                    .await
            }
            .await,
        )
    } else {
        None
    };
    (
        Published { envelope, key, confirmer, _permit: permit, _channel_usage: channel_usage },
        confirm,
    )
}

fn to_send_outcome(
    target: &PublishTarget,
    published: &Envelope,
    confirm: Confirmation,
    returns: &mut PendingReturns,
) -> Result<SendOutcome, TransportError> {
    let (is_acked, returned) = match confirm {
        Confirmation::Ack(returned) => (true, returned),
        Confirmation::Nack(returned) => (false, returned),
        Confirmation::NotRequested => (false, None),
    };
    returns.0.extend(returned);
    match (returns.remove_matching(published), target) {
        (true, PublishTarget::Queue(queue)) => {
            Err(TransportError::missing(format!("queue `{queue}` does not exist")))
        }
        (true, PublishTarget::ReplyQueues) => {
            Err(TransportError::missing("the requester's reply queue no longer exists"))
        }
        (true, PublishTarget::Topic(_) | PublishTarget::Exchange(_)) => {
            Ok(SendOutcome::NoSubscriber)
        }
        (false, _) if is_acked => Ok(SendOutcome::Stored),
        (false, _) => Err(build_nack_error(target)),
    }
}

fn build_closed_error() -> TransportError {
    TransportError::unavailable("the channel to RabbitMQ has closed")
}

/// AMQP 0-9-1 does not say which queue rejected a publish, or why.
fn build_nack_error(target: &PublishTarget) -> TransportError {
    let queue = match target {
        PublishTarget::Queue(queue) => format!("queue `{queue}`"),
        PublishTarget::Topic(exchange) | PublishTarget::Exchange(exchange) => {
            format!("a queue that is bound to exchange `{exchange}`")
        }
        PublishTarget::ReplyQueues => "the reply queue".to_owned(),
    };
    TransportError::backpressure(format!(
        "RabbitMQ rejected the message, most likely because {queue} is full; drain it, or raise its \
         `max-length` or `max-length-bytes`. A queue that has no leader, or is being removed, also \
         rejects messages"
    ))
}

/// Messages from `basic.return` whose own confirms have not been processed yet.
///
/// lapin attaches a return to the next confirm, which may belong to an earlier publish. Confirms
/// are processed in publish order, so a return is always here by the time its own confirm is
/// processed. It is matched by message id and body.
#[derive(Default)]
struct PendingReturns(VecDeque<BasicReturnMessage>);

impl PendingReturns {
    fn remove_matching(&mut self, published: &Envelope) -> bool {
        let is_match = |returned: &BasicReturnMessage| {
            let id = returned.properties.message_id().as_ref().map(ShortString::as_str);
            id == published.id.as_ref().map(|id| id.as_str()) && returned.data == published.body
        };
        self.0.iter().position(is_match).and_then(|index| self.0.remove(index)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use lapin::message::Delivery;

    use super::*;

    /// A single node confirms a returned publish immediately, so the integration tests do not cover
    /// this.
    #[test]
    fn a_return_on_an_earlier_confirm_fails_the_publish_that_it_belongs_to() {
        let mut delivery = Delivery::mock(0, "".into(), "q".into(), false, Vec::new());
        delivery.properties = BasicProperties::default().with_message_id("lost".into());
        let returned = BasicReturnMessage { delivery, reply_code: 312, reply_text: "".into() };
        let (target, mut returns) = (PublishTarget::Queue("q".into()), PendingReturns::default());
        let mut confirm = |id: &str, returned| {
            let published = Envelope { id: Some(id.into()), ..Envelope::default() };
            let ack = Confirmation::Ack(returned);
            to_send_outcome(&target, &published, ack, &mut returns).map_err(|error| error.kind())
        };
        assert_eq!(confirm("stored", Some(returned)), Ok(SendOutcome::Stored));
        assert_eq!(confirm("lost", None), Err(ErrorKind::Missing));
        assert_eq!(confirm("lost", None), Ok(SendOutcome::Stored));
    }
}
