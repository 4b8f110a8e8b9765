//! The messaging half of the transport contract.

use async_trait::async_trait;
use tokio::sync::watch;

use super::{
    admin::TransportAdmin,
    receive::{Receiver, ReplyReceiver},
    send::{Confirmation, Outgoing, Route},
    topology::{EndpointSpec, Provisioning},
};
use crate::{capability::Capabilities, error::TransportError};

/// One bus's connection to a broker: sending and receiving.
///
/// No method has a default, so a wrapper cannot omit one. The bus never calls a method whose
/// capability is unsupported; implement it with [`TransportError::unsupported`].
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// The features and limits of this transport. Called once, before [`connect`](Self::connect).
    fn capabilities(&self) -> Capabilities;

    /// Whether the transport can send. On [`Status::Down`], the bus calls `connect` again.
    fn status(&self) -> watch::Receiver<Status>;

    /// Makes one attempt to connect. On success the status is no longer `Down`.
    async fn connect(&self) -> Result<(), TransportError>;

    /// The administration half of this transport, which is usually `self`.
    fn admin(&self) -> &dyn TransportAdmin;

    /// Starts one send, and waits first if too many are in flight.
    ///
    /// An error, or cancelling the call, means that nothing was sent. After `Ok`, a later call for the
    /// same route never overtakes this message.
    async fn send(&self, message: &Outgoing) -> Result<Confirmation, TransportError>;

    /// Cancels the message on `route` that was confirmed as
    /// [`SendOutcome::Scheduled(cancellation_token)`](super::SendOutcome::Scheduled). Succeeds if its delay has
    /// already ended. Needs [`Capability::CancelSchedule`](super::Capability::CancelSchedule).
    async fn cancel_scheduled(
        &self,
        route: &Route,
        cancellation_token: u64,
    ) -> Result<(), TransportError>;

    /// Opens a paused receiver on the input queue of `endpoint`.
    async fn open_receiver(
        &self,
        endpoint: &EndpointSpec,
    ) -> Result<Box<dyn Receiver>, TransportError>;

    /// Opens a paused receiver on an external queue, which is never created or changed. The bus
    /// forwards its messages to an endpoint, and takes no suspects from it. Needs
    /// [`Capability::AttachingQueues`](super::Capability::AttachingQueues).
    async fn open_attached_receiver(
        &self,
        queue: &str,
    ) -> Result<Box<dyn Receiver>, TransportError>;

    /// Opens a receiver for the replies to this bus's requests. Every message that is sent to its
    /// address after this call arrives. Its broker resources expire some time after the process exits.
    /// Needs [`Capability::Replies`](super::Capability::Replies).
    async fn open_reply_receiver(
        &self,
        mode: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError>;

    /// Whether a reply may be sent to `address`, which is untrusted input from a request. Addresses
    /// that the library creates end in [`REPLY_SUFFIX`](super::REPLY_SUFFIX).
    fn is_reply_address(&self, address: &str) -> bool;

    /// Waits for the sends in flight, and disconnects.
    async fn close(&self);
}

/// Whether a transport can send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    /// Connected, and accepting sends.
    Up,
    /// Connected, but the broker temporarily accepts no sends, for the given reason.
    Blocked(String),
    /// Not connected, for the given reason.
    Down(String),
}
