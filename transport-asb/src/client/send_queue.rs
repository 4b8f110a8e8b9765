//! The handle of a sending link, which a connection caches for each entity.

use fe2o3_amqp::{Sendable, types::messaging::Body};
use serde_amqp::lazy::LazyValue;
use surebus_core::transport::{Confirmer, SendPermit};
use tokio::{sync::mpsc, time::Instant};

/// The input of the task that owns the sending link of one entity.
pub(crate) type SendQueue = mpsc::UnboundedSender<SendJob>;

pub(crate) struct SendJob {
    pub(crate) message: Sendable<Body<LazyValue>>,
    pub(crate) queued_at: Instant,
    pub(crate) confirmer: Confirmer,
    pub(crate) _permit: SendPermit,
}
