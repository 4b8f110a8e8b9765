//! Creates the components of a bus from its configuration. Nothing here connects.

use std::{sync::Arc, sync::atomic::AtomicBool, time::Duration};

use crate::{
    broker::{Broker, ConnectionMonitor, validate_names},
    capability::Capability,
    claim_check::{ClaimCheck, ClaimCheckStage},
    consume::Consumer,
    endpoint::{EndpointConfig, EndpointDefinition, Peer, apply_endpoint_options},
    error::Error,
    execute::EndpointStores,
    inbox::{Inbox, InboxClient, TransactionLimits},
    message::Name,
    observe::{HealthRegistry, Observer, Telemetry},
    options::EndpointOptions,
    outbox::{Outbox, OutboxScheduler},
    policy::MAX_DELAY,
    request::ReplyListener,
    runtime::Supervisor,
    send::{DelayScheduler, MessagePreparer, Producer},
    transport::{EndpointSpec, Provisioning, Topology, Transport},
};

/// What a `BusBuilder` collects.
pub(super) struct BusConfig {
    pub(super) endpoints: Vec<EndpointDefinition>,
    pub(super) endpoint_options: Vec<(String, EndpointOptions)>,
    pub(super) peers: Vec<Peer>,
    pub(super) inbox: Option<Inbox>,
    pub(super) outbox: Option<Outbox>,
    pub(super) claim_check: Option<ClaimCheck>,
    pub(super) observer: Option<Arc<dyn Observer>>,
    pub(super) required_capabilities: Vec<Capability>,
    pub(super) provisioning: Provisioning,
    pub(super) start_offline: bool,
    pub(super) send_timeout: Duration,
    pub(super) drain_timeout: Duration,
}

/// Everything that one bus consists of. Only the module `bus` has all of it.
pub(super) struct Components {
    pub(super) producer: Arc<Producer>,
    pub(super) consumers: Vec<Arc<Consumer>>,
    pub(super) reply_listener: Arc<ReplyListener>,
    pub(super) outbox: Option<Outbox>,
    /// The inboxes that endpoints use, each once.
    pub(super) inboxes: Vec<Arc<InboxClient>>,
    pub(super) connection: ConnectionMonitor,
    pub(super) topology: Topology,
    pub(super) health: HealthRegistry,
    pub(super) supervisor: Supervisor,
    pub(super) has_drained_in_time: AtomicBool,
}

impl Default for BusConfig {
    fn default() -> Self {
        Self {
            endpoints: Vec::new(),
            endpoint_options: Vec::new(),
            peers: Vec::new(),
            inbox: None,
            outbox: None,
            claim_check: None,
            observer: None,
            required_capabilities: Vec::new(),
            provisioning: Provisioning::Create,
            start_offline: false,
            send_timeout: Duration::from_secs(15),
            drain_timeout: Duration::from_secs(25),
        }
    }
}

impl BusConfig {
    pub(super) fn into_topology(mut self) -> Result<Topology, Error> {
        apply_endpoint_options(&mut self.endpoints, self.endpoint_options)?;
        let specs =
            self.endpoints.iter().map(EndpointDefinition::build_spec).collect::<Result<_, _>>()?;
        build_topology(specs, self.peers)
    }

    /// Validates the configuration, and creates the components.
    pub(super) fn into_components(
        mut self,
        transport: Arc<dyn Transport>,
    ) -> Result<Components, Error> {
        apply_endpoint_options(&mut self.endpoints, std::mem::take(&mut self.endpoint_options))?;
        let supervisor = Supervisor::default();
        let producer = Arc::new(self.create_producer(transport, &supervisor)?);
        let capabilities = producer.capabilities();
        for &capability in &self.required_capabilities {
            capabilities.require(capability, "the application")?;
        }
        for peer in self.peers.iter().filter(|peer| peer.ordered) {
            capabilities.require(Capability::OrderingByKey, &format!("peer {:?}", peer.name))?;
        }

        let health =
            HealthRegistry::new(self.endpoints.iter().map(|endpoint| endpoint.name.clone()));
        let create_inbox = |inbox: Option<Inbox>| {
            inbox.map(|inbox| InboxClient::new(inbox, &supervisor)).transpose()
        };
        let bus_inbox = create_inbox(self.inbox)?;
        let (isolation, mut transaction_limits) = (Arc::default(), TransactionLimits::default());
        let (mut consumers, mut inboxes) = (Vec::new(), Vec::new());
        for mut definition in self.endpoints {
            let endpoint_inbox = definition.inbox.take();
            let config = EndpointConfig::new(definition, capabilities)?;
            report_sensitive_types(&config, &producer.telemetry);
            let inbox = create_inbox(endpoint_inbox)?.or_else(|| bus_inbox.clone());
            inboxes.extend(inbox.clone());
            let stores = EndpointStores {
                inbox,
                outbox: self.outbox.as_ref(),
                transaction_limits: &mut transaction_limits,
            };
            consumers.push(Arc::new(Consumer::new(
                config,
                stores,
                &producer,
                &health,
                &isolation,
                &supervisor,
            )?));
        }
        inboxes.sort_by_key(Arc::as_ptr);
        inboxes.dedup_by_key(|inbox| Arc::as_ptr(inbox));

        let specs = consumers.iter().map(|consumer| consumer.config.spec.clone()).collect();
        let topology = build_topology(specs, self.peers)?;
        validate_names(&topology, capabilities)?;
        let (broker, telemetry) = (Arc::clone(&producer.broker), Arc::clone(&producer.telemetry));
        Ok(Components {
            connection: ConnectionMonitor { broker, health: health.clone(), telemetry },
            producer,
            consumers,
            reply_listener: Arc::default(),
            outbox: self.outbox,
            inboxes,
            topology,
            health,
            supervisor,
            has_drained_in_time: AtomicBool::new(false),
        })
    }

    fn create_producer(
        &self,
        transport: Arc<dyn Transport>,
        supervisor: &Supervisor,
    ) -> Result<Producer, Error> {
        let send_timeout = self.send_timeout;
        if send_timeout.is_zero() || send_timeout > MAX_DELAY {
            return Err(Error::Config(format!(
                "the send timeout must be above zero and under a year, got {send_timeout:?}; set `send_timeout`"
            )));
        }
        self.outbox.iter().try_for_each(Outbox::validate)?;
        let telemetry = Arc::new(Telemetry::new(self.observer.clone()));
        let mut capabilities = transport.capabilities();
        let scheduler = self.outbox.clone().map(|outbox| {
            Box::new(OutboxScheduler::new(outbox, &mut capabilities, supervisor.clone()))
                as Box<dyn DelayScheduler>
        });
        let claim_check = ClaimCheckStage::new(
            self.claim_check.clone(),
            &mut capabilities.limits,
            &telemetry,
            supervisor,
        )?;
        let preparer = MessagePreparer::new(capabilities.clone(), Arc::clone(&telemetry));
        let broker = Arc::new(Broker::new(transport, capabilities, self.provisioning));
        Ok(Producer { preparer, claim_check, scheduler, broker, telemetry, send_timeout })
    }
}

fn build_topology(mut endpoints: Vec<EndpointSpec>, peers: Vec<Peer>) -> Result<Topology, Error> {
    for peer in peers {
        let topics = peer.topics.into_iter().collect::<Result<_, _>>()?;
        let spec = EndpointSpec::new(Name::new(&peer.name)?, topics, false);
        endpoints.push(EndpointSpec { ordered: peer.ordered, ..spec });
    }
    Ok(Topology::from_endpoints(endpoints))
}

fn report_sensitive_types(config: &EndpointConfig, telemetry: &Telemetry) {
    let Some(observer) = &telemetry.observer else { return };
    let handlers = config.handlers.iter();
    let types =
        handlers.flat_map(|handler| handler.response_type.iter().chain([&handler.message_type]));
    types.filter(|info| info.redact.is_some()).for_each(|info| observer.on_sensitive_type(info));
}
