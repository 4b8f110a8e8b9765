//! The queue that receives the replies to this bus's requests.

use std::sync::Arc;

use fe2o3_amqp::{Receiver, link::RecvError};
use surebus_core::transport::{
    Envelope, Provisioning, REPLY_SUFFIX, ReplyReceiver, TransportError, async_trait,
};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    client::{
        AttachedLink, Connection, Entity,
        management::{EntitySpec, ManagementClient, REPLY_TTL},
    },
    error::{Cause, ClientError, to_client_error},
    mapping::from_amqp_message,
};

pub(crate) struct ReplyQueue {
    path: String,
    attached: AttachedLink<Receiver>,
    /// Set if this bus created the queue, and so must delete it.
    management: Option<Arc<ManagementClient>>,
    _keep_alive_task: AbortOnDropHandle<()>,
}

impl ReplyQueue {
    pub(crate) async fn open(
        connection: &Arc<Connection>,
        management: &Arc<ManagementClient>,
        generated_name: &str,
        mode: Provisioning,
    ) -> Result<Self, TransportError> {
        let config = &connection.context.config;
        let (path, management) = match (&config.reply_queue, mode) {
            (Some(configured_name), _) => (configured_name.as_str(), None),
            (None, Provisioning::Verify) => {
                return Err(build_no_queue_error("a bus that only verifies"));
            }
            (None, Provisioning::Create) => {
                let created =
                    management.ensure(generated_name, &EntitySpec::reply_queue(config)).await;
                created.map_err(|error| match error.cause {
                    Cause::Unauthorized => build_no_queue_error("a bus without the Manage right"),
                    _ => error.to_transport_error(format_args!(
                        "create the reply queue `{generated_name}`"
                    )),
                })?;
                (generated_name, Some(Arc::clone(management)))
            }
        };
        let attached = connection
            .open_receive_and_delete_link(path)
            .await
            .map_err(|error| to_receive_error(path, &error))?;
        let keep_alive_task =
            connection.context.spawn_task(run_keep_alive_loop(Entity::new(connection, path)));
        let _keep_alive_task = AbortOnDropHandle::new(keep_alive_task);
        Ok(Self { path: path.to_owned(), attached, management, _keep_alive_task })
    }
}

fn build_no_queue_error(subject: &str) -> TransportError {
    TransportError::refused(format!(
        "{subject} cannot create a queue for replies; create one for this process alone, with a name \
         that ends in `{REPLY_SUFFIX}`, and set `reply_queue` to that name"
    ))
}

fn to_receive_error(path: &str, error: &ClientError) -> TransportError {
    error.to_transport_error(format_args!("receive replies from `{path}`"))
}

/// Prevents `AutoDeleteOnIdle`. A peek is documented to count as activity, and a waiting link is not.
async fn run_keep_alive_loop(queue: Entity) {
    loop {
        sleep(REPLY_TTL / 4).await;
        let _ = queue.peek(0, 1).await;
    }
}

#[async_trait]
impl ReplyReceiver for ReplyQueue {
    fn address(&self) -> &str {
        &self.path
    }

    async fn next(&mut self) -> Result<Arc<Envelope>, TransportError> {
        let Self { path, attached: AttachedLink { link, .. }, .. } = self;
        loop {
            match link.recv().await {
                Ok(reply) => return Ok(Arc::new(from_amqp_message(reply.into_message()).0)),
                Err(RecvError::MessageDecode(error)) => {
                    tracing::warn!(queue = %path, "dropped a reply that the AMQP client cannot decode");
                    // This restores the link credit.
                    link.accept(error.info)
                        .await
                        .map_err(|error| to_receive_error(path, &to_client_error(error)))?;
                }
                Err(error) => return Err(to_receive_error(path, &to_client_error(error))),
            }
        }
    }

    async fn close(self: Box<Self>) {
        self.attached.close(Receiver::close).await;
        if let Some(management) = self.management {
            // If this fails, the service deletes the queue once it is idle.
            let _ = management.delete(&self.path).await;
        }
    }
}
