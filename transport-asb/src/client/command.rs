//! The commands that the task of a receiving link accepts.

use fe2o3_amqp::link::delivery::DeliveryInfo;
use tokio::sync::{mpsc, oneshot};

pub(crate) type CommandSender = mpsc::UnboundedSender<Command>;

pub(crate) enum Command {
    Settle(DeliveryInfo, Settlement),
    /// Grant no more credit, and drain the link.
    StopFetching,
    /// Reply when the service has received every earlier settlement.
    Flush(oneshot::Sender<()>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Settlement {
    Complete,
    /// Returns the message to its queue, and increments its delivery count.
    Abandon,
    /// Returns the message to its queue, with its delivery count unchanged.
    Release,
}
