//! The administration half of the transport contract.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use tokio::sync::watch;

use super::{
    delivery::Delivery,
    topology::{EndpointSpec, Provisioning, QueueKind, Topology},
};
use crate::{error::TransportError, message::Name};

/// Topology, counts and parked messages. Every method is called after
/// [`Transport::connect`](super::Transport::connect).
///
/// No method has a default, so a wrapper cannot omit one.
#[async_trait]
pub trait TransportAdmin: Send + Sync {
    /// Returns what distinguishes this broker from others of its kind, so that an outbox is relayed to
    /// one broker only. With `None`, all brokers of the kind count as one.
    async fn identify_broker(&self) -> Result<Option<BrokerIdentity>, TransportError>;

    /// Creates the missing parts of `topology`, or only verifies it, according to `mode`. Never
    /// deletes or replaces anything.
    async fn provision(
        &self,
        topology: &Topology,
        mode: Provisioning,
    ) -> Result<(), TransportError>;

    /// Verifies `topology` for an operator. Unlike [`Provisioning::Verify`], it must write nothing at
    /// all, and it checks every setting that the account can read.
    async fn verify_topology(&self, topology: &Topology) -> Result<(), TransportError>;

    /// Recreates the deleted topics, subscriptions and bindings of `endpoint`. With
    /// [`Provisioning::Verify`], fails as `Missing` if the broker shows that one was deleted.
    ///
    /// The bus calls this every few seconds for each endpoint that it consumes, so it must be cheap
    /// when nothing is missing. It can do nothing if a receiver fails on such a deletion.
    async fn restore_subscriptions(
        &self,
        endpoint: &EndpointSpec,
        mode: Provisioning,
    ) -> Result<(), TransportError>;

    /// Returns a channel that changes whenever a topic or a subscription is deleted, if the transport
    /// is notified of that. The bus then calls [`restore_subscriptions`](Self::restore_subscriptions)
    /// on each change instead of on a timer.
    fn watch_subscription_deletions(&self) -> Option<watch::Receiver<()>>;

    /// Counts the messages in one queue of `endpoint`. Unsettled deliveries may be omitted.
    ///
    /// If the broker responds but cannot count, this fails as
    /// [`ErrorKind::Unknown`](crate::transport::ErrorKind::Unknown).
    async fn count_messages(
        &self,
        endpoint: &Name,
        queue: QueueKind,
    ) -> Result<u64, TransportError>;

    /// Counts the messages for `endpoint` whose delay has not ended.
    async fn count_delayed(&self, endpoint: &Name) -> Result<u64, TransportError>;

    /// Starts a scan of the messages that are in one parking queue of `endpoint` at this moment.
    async fn open_scan(
        &self,
        endpoint: &Name,
        options: ScanOptions,
    ) -> Result<Box<dyn Scan>, TransportError>;

    /// Lists every endpoint on the broker. Returns `None` if the broker cannot list them.
    async fn list_endpoints(&self) -> Result<Option<BTreeSet<Name>>, TransportError>;

    /// Returns the consumers, subscriptions and problems of `endpoint` that the broker reports.
    async fn describe_endpoint(&self, endpoint: &Name) -> Result<EndpointUsage, TransportError>;

    /// Deletes the subscription of `endpoint` to `topic`, with any messages in it. Succeeds if there
    /// is no such subscription. A running bus never calls this.
    async fn unsubscribe(&self, endpoint: &Name, topic: &str) -> Result<(), TransportError>;

    /// Deletes `endpoint` and its subscriptions, unless it has a waiting, delayed or parked message.
    /// Returns whether it was deleted. Fault reports do not prevent the deletion.
    ///
    /// A message whose send is confirmed during this call must not be lost: block the senders before
    /// the last count, or keep what arrives. After `false` or an error, the endpoint works as before.
    async fn remove_if_empty(&self, endpoint: &EndpointSpec) -> Result<bool, TransportError>;

    /// Deletes the endpoints and topics of `topology`, with all their messages. A running bus never
    /// calls this.
    ///
    /// Delete topics no later than endpoints. A consumer whose endpoint is deleted subscribes again,
    /// and would not notice a topic that is deleted after that.
    async fn remove_topology(&self, topology: &Topology) -> Result<(), TransportError>;
}

/// The result of [`TransportAdmin::identify_broker`]. It is stored and displayed, so it must contain
/// no credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BrokerIdentity {
    /// An id that the broker reports, which is the same at each of its addresses.
    Id(String),
    /// The configured addresses, for a broker that reports no id. The bus creates an empty marker
    /// topic, by which it recognizes the broker at another address.
    Addresses(Vec<String>),
}

/// The result of [`TransportAdmin::describe_endpoint`]. Start from `default()`, which reports nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointUsage {
    /// The number of receivers. Required if the transport's counts omit unsettled deliveries.
    pub consumers: Option<u32>,
    /// Whether a scan holds parked messages that the counts omit.
    pub scan_in_progress: bool,
    /// The subscribed and attached topics, each with the number of messages that deleting the
    /// subscription would lose. Required if the transport's subscriptions store messages.
    pub subscriptions: Option<BTreeMap<String, u64>>,
    /// Conditions that block or can lose the endpoint's messages, each with its cause and its fix.
    pub problems: Vec<String>,
    /// Conditions that weaken a guarantee or could not be checked, each with its cause and its fix.
    pub warnings: Vec<String>,
}

/// The parameters of [`TransportAdmin::open_scan`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScanOptions {
    /// The queue to scan: `Error`, `Skipped` or `Fault`.
    pub queue: QueueKind,
    /// Whether no delivery will be completed, so that the transport need not lock any.
    pub read_only: bool,
}

impl ScanOptions {
    /// A scan of `queue` that may remove messages.
    pub fn new(queue: QueueKind) -> Self {
        Self { queue, read_only: false }
    }
}

/// One iteration over parked messages, oldest first.
///
/// Completing a delivery removes its message. Every other message keeps its position.
#[async_trait]
pub trait Scan: Send {
    /// Returns the next message, or `None` at the end.
    async fn next(&mut self) -> Result<Option<Delivery>, TransportError>;

    /// Sends buffered removals to the broker, because the scan is about to be idle.
    async fn flush(&mut self) -> Result<(), TransportError> {
        Ok(())
    }

    /// Ends the scan, at any position. After it returns, counts and other scans see its removals.
    async fn finish(self: Box<Self>) -> Result<(), TransportError>;
}
