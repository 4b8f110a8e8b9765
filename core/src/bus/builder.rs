use std::{fmt, sync::Arc, time::Duration};

use super::{
    components::BusConfig, handle::Bus, lifecycle::start_tasks, startup::connect_components,
};
use crate::{
    capability::Capability,
    claim_check::ClaimCheck,
    endpoint::{Endpoint, Peer},
    error::Error,
    inbox::Inbox,
    observe::Observer,
    options::BusOptions,
    outbox::Outbox,
    transport::{Provisioning, Topology, Transport},
};

/// The configuration of a [`Bus`]. It is validated once, when the bus starts.
#[must_use]
pub struct BusBuilder<S = ()> {
    state: Arc<S>,
    config: BusConfig,
}

impl Bus {
    /// Starts a configuration.
    pub fn builder() -> BusBuilder {
        BusBuilder { state: Arc::new(()), config: BusConfig::default() }
    }
}

impl<S: Send + Sync + 'static> BusBuilder<S> {
    /// Sets the state of the endpoints that are added after this call. Their handlers read it with
    /// [`Context::state`](crate::Context::state).
    pub fn state<T: Send + Sync + 'static>(self, state: T) -> BusBuilder<T> {
        BusBuilder { state: Arc::new(state), config: self.config }
    }

    /// Adds an endpoint to consume. A bus with none only sends.
    pub fn endpoint(mut self, endpoint: Endpoint<S>) -> Self {
        self.config.endpoints.push(endpoint.with_state(&self.state));
        self
    }

    /// Declares an endpoint of another service, which this one sends or publishes to.
    pub fn peer(mut self, peer: Peer) -> Self {
        self.config.peers.push(peer);
        self
    }

    /// Deduplicates the messages of every handler, except on endpoints that have their own inbox.
    pub fn inbox(mut self, inbox: Inbox) -> Self {
        self.config.inbox = Some(inbox);
        self
    }

    /// Lets the bus send [within](Bus::within) transactions, and relays those messages. It also
    /// adds scheduled publishes and cancellation to a transport that lacks them.
    pub fn outbox(mut self, outbox: Outbox) -> Self {
        self.config.outbox = Some(outbox.with_new_state());
        self
    }

    /// Uploads large bodies to a store and sends references instead, and downloads the bodies of
    /// incoming references. The body limit in [`Bus::capabilities`] is then the claim check's.
    pub fn claim_check(mut self, claim_check: ClaimCheck) -> Self {
        self.config.claim_check = Some(claim_check);
        self
    }

    /// Refuses to start on a transport that lacks `capability`.
    pub fn require(mut self, capability: Capability) -> Self {
        self.config.required_capabilities.push(capability);
        self
    }

    /// Creates nothing on the broker, and fails if something is missing. This is for accounts
    /// without the permission to create.
    pub fn verify_only(mut self) -> Self {
        self.config.provisioning = Provisioning::Verify;
        self
    }

    /// Starts even if the broker or a store is unreachable. The bus reports that it is not ready,
    /// and keeps retrying.
    pub fn start_offline(mut self) -> Self {
        self.config.start_offline = true;
        self
    }

    /// How long a send waits for the broker to be reachable, and then again for its confirmation.
    /// The default is 15 seconds.
    pub fn send_timeout(mut self, timeout: Duration) -> Self {
        self.config.send_timeout = timeout;
        self
    }

    /// How long a shutdown waits for running handlers. The default is 25 seconds, which leaves
    /// time to settle within the 30 that Kubernetes allows.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.config.drain_timeout = timeout;
        self
    }

    /// Applies every field of `options` that is set, to the bus and to its endpoints.
    pub fn options(mut self, options: BusOptions) -> Self {
        let BusOptions { send_timeout, drain_timeout, verify_only, start_offline, endpoints } =
            options;
        let config = &mut self.config;
        config.send_timeout = send_timeout.unwrap_or(config.send_timeout);
        config.drain_timeout = drain_timeout.unwrap_or(config.drain_timeout);
        config.start_offline = start_offline.unwrap_or(config.start_offline);
        config.provisioning = match verify_only {
            Some(true) => Provisioning::Verify,
            Some(false) => Provisioning::Create,
            None => config.provisioning,
        };
        config.endpoint_options.extend(endpoints);
        self
    }

    /// Returns the topology that this configuration needs on the broker. It does not connect.
    ///
    /// Print its [JSON](Topology::to_json) for `surebus provision`, where the application's own account
    /// may not create anything.
    pub fn topology(self) -> Result<Topology, Error> {
        self.config.into_topology()
    }

    /// Checks the configuration, connects, provisions, and starts consuming.
    ///
    /// To pick the transport by URL, use `connect` from the `surebus` crate's prelude.
    pub async fn start(self, transport: impl Transport) -> Result<Bus, Error> {
        self.start_dyn(Arc::new(transport)).await
    }

    /// Like [`start`](Self::start), for a transport that is chosen at run time.
    pub async fn start_dyn(self, transport: Arc<dyn Transport>) -> Result<Bus, Error> {
        let BusConfig { start_offline, drain_timeout, .. } = self.config;
        let components = Arc::new(self.config.into_components(transport)?);
        let receivers = connect_components(&components, start_offline).await?;
        start_tasks(&components, receivers, drain_timeout);
        Ok(Bus::new(components))
    }

    #[cfg(feature = "testing")]
    pub(crate) fn observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.config.observer = Some(observer);
        self
    }
}

impl<S> fmt::Debug for BusBuilder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoints: Vec<_> =
            self.config.endpoints.iter().map(|endpoint| &endpoint.name).collect();
        f.debug_struct("BusBuilder").field("endpoints", &endpoints).finish_non_exhaustive()
    }
}
