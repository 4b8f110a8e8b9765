//! Binds an outbox's name to one broker, since any relay of that name may send any of its rows.
//!
//! The first bus registers its broker in the store. A later bus must have the same transport, and
//! either share an identifier with the registration or find the marker topic of a registered address.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::{broker_state::Registration, definition::Outbox};
use crate::{
    broker::Broker,
    error::{Error, StoreError, TransportError},
    message::Name,
    runtime::{call_broker, call_store},
    transport::{BrokerIdentity, Provisioning, Topology},
};

/// The maximum number of attempts to update a registration that other buses change concurrently.
const MAX_REGISTRATION_ATTEMPTS: u32 = 20;
/// The maximum length of the part of the outbox's name that prefixes the name of a marker topic.
const MAX_MARKER_PREFIX_BYTES: usize = 64;

/// Whether a broker has the marker topic of a registered address.
enum MarkerLookup {
    Found,
    NotFound {
        /// How to make the marker visible, if both addresses do belong to one broker.
        advice: Option<String>,
    },
}

impl Outbox {
    /// Deletes the record of which broker this outbox is relayed to. The next bus that starts with it
    /// registers its own broker, which then receives every unsent row.
    pub async fn reset_broker(&self) -> Result<(), Error> {
        Ok(call_store(self.store.delete_broker(&self.name)).await?)
    }

    /// Describes the broker that this outbox is relayed to, if a bus has registered one.
    pub async fn describe_broker(&self) -> Result<Option<String>, Error> {
        Ok(self.fetch_registration().await?.map(|registered| registered.to_string()))
    }

    /// Why this bus may not use the outbox, if its broker was refused.
    pub(crate) fn broker_refusal(&self) -> Option<&str> {
        self.broker.refusal.get().map(String::as_str)
    }

    pub(super) fn is_broker_registered(&self) -> bool {
        self.broker.accepted.get().is_some()
    }

    /// Registers the connected broker of `broker`. Fails with [`Error::Config`] if the outbox belongs
    /// to another.
    pub(crate) async fn register_broker(&self, broker: &Broker) -> Result<(), Error> {
        let identity = call_broker(broker.admin().identify_broker()).await?;
        let uses_markers = matches!(identity, Some(BrokerIdentity::Addresses(_)));
        let identifiers = match identity {
            Some(BrokerIdentity::Id(id)) => [id].into(),
            Some(BrokerIdentity::Addresses(addresses)) => addresses.into_iter().collect(),
            None => BTreeSet::new(),
        };
        let local =
            Registration { transport: broker.capabilities.transport.to_string(), identifiers };
        if uses_markers {
            // The marker precedes the registration, so a bus that starts concurrently finds it.
            self.create_marker(broker, &local).await;
        }
        for _ in 0..MAX_REGISTRATION_ATTEMPTS {
            let stored = call_store(self.store.fetch_broker(&self.name)).await?;
            let mut registered =
                stored.as_deref().map_or_else(|| local.clone(), Registration::parse);
            if !registered.matches(&local) {
                let may_be_alias = uses_markers && registered.transport == local.transport;
                if !may_be_alias {
                    return Err(self.record_refusal(&registered, &local, None));
                }
                if let MarkerLookup::NotFound { advice } =
                    self.find_marker(broker, &registered).await?
                {
                    return Err(self.record_refusal(&registered, &local, advice));
                }
            }
            let is_current =
                stored.is_some() && registered.identifiers.is_superset(&local.identifiers);
            registered.identifiers.extend(local.identifiers.iter().cloned());
            let updated = serde_json::to_string(&registered).unwrap_or_default();
            if is_current
                || call_store(self.store.swap_broker(&self.name, stored.as_deref(), &updated))
                    .await?
            {
                self.broker.accepted.get_or_init(|| local);
                return Ok(());
            }
        }
        let cause = format!("other buses keep changing the broker of the outbox {:?}", self.name);
        Err(StoreError::unavailable(cause).into())
    }

    /// Why this bus may no longer relay, if another broker was registered after a reset.
    pub(super) async fn detect_broker_change(&self) -> Result<Option<String>, StoreError> {
        let registrations = self.fetch_registration().await?.zip(self.broker.accepted.get());
        let changed = registrations.filter(|(registered, local)| !registered.matches(local));
        Ok(changed.map(|(registered, local)| {
            format!(
                "the outbox has moved to {registered}, so this bus on {local} no longer relays; \
                 restart it with the URL of that broker"
            )
        }))
    }

    async fn fetch_registration(&self) -> Result<Option<Registration>, StoreError> {
        let stored = call_store(self.store.fetch_broker(&self.name)).await?;
        Ok(stored.as_deref().map(Registration::parse))
    }

    /// The topic whose existence shows that a broker was reached at `address`.
    fn marker_name(&self, address: &str) -> Option<Name> {
        let prefix = self.name.get(..MAX_MARKER_PREFIX_BYTES).unwrap_or(&self.name);
        let hash = u64::from_be_bytes(*Sha256::digest(address).first_chunk()?);
        Name::new(&format!("{prefix}.broker-{hash:016x}")).ok()
    }

    /// An account that may not create the marker still works at the registered addresses.
    async fn create_marker(&self, broker: &Broker, local: &Registration) {
        let marker = local.identifiers.first().and_then(|address| self.marker_name(address));
        if let Some(marker) = marker.filter(|_| broker.provisioning == Provisioning::Create)
            && let Err(error) = broker.provision(&Topology::from_topics([marker])).await
        {
            tracing::debug!(error = ?error.to_string(), "cannot create the outbox's marker topic");
        }
    }

    /// Searches `broker` for the marker topic of any registered address.
    async fn find_marker(
        &self,
        broker: &Broker,
        registered: &Registration,
    ) -> Result<MarkerLookup, TransportError> {
        let mut advice = None;
        for marker in registered.identifiers.iter().filter_map(|address| self.marker_name(address))
        {
            let topology = Topology::from_topics([marker.clone()]);
            match call_broker(broker.admin().verify_topology(&topology)).await {
                Ok(()) => return Ok(MarkerLookup::Found),
                Err(error) if error.is_outage() => return Err(error),
                Err(error) if error.is_access_denied() => {
                    advice = Some(format!("let this account find the topic `{marker}`: {error}"));
                }
                Err(_) => {
                    advice.get_or_insert_with(|| format!("create the topic `{marker}` on it"));
                }
            }
        }
        Ok(MarkerLookup::NotFound { advice })
    }

    /// Records that this bus may not use the outbox, and returns the error. The first refusal is kept.
    fn record_refusal(
        &self,
        registered: &Registration,
        local: &Registration,
        advice: Option<String>,
    ) -> Error {
        let name = &self.name;
        let mut refusal = format!(
            "the outbox {name:?} is relayed to {registered}, but this bus uses {local}, so rows would \
             reach the wrong broker; give this bus another outbox name or database, or to change the \
             broker run `surebus outbox reset-broker --bus {name}` or call `Outbox::reset_broker`"
        );
        if let Some(advice) = advice {
            refusal = format!("{refusal}; if both are one broker, {advice}");
        }
        Error::Config(self.broker.refusal.get_or_init(|| refusal).clone())
    }
}
