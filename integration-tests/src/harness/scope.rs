//! Isolates one test's names on a shared broker.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use surebus::{
    MessageId,
    transport::{EndpointSpec, Name, Route, Topology},
};

/// Puts names under a random prefix, and records those that may have been created.
pub(super) struct Scope {
    prefix: Name,
    provisioned: Mutex<Provisioned>,
}

#[derive(Default)]
struct Provisioned {
    endpoints: BTreeMap<Name, BTreeSet<Name>>,
    topics: BTreeSet<Name>,
}

impl Scope {
    pub(super) fn new() -> Self {
        let id = MessageId::fresh();
        let random = &id.as_str()[id.as_str().len() - 8..];
        Self { prefix: Name::new(&format!("t{random}")).unwrap(), provisioned: Mutex::default() }
    }

    /// The number of bytes that the prefix adds to a name.
    pub(super) fn prefix_bytes(&self) -> usize {
        self.name(&self.prefix).as_str().len() - self.prefix.as_str().len()
    }

    pub(super) fn name(&self, name: &Name) -> Name {
        name.under(&self.prefix)
    }

    /// Returns `name` without the prefix, or `None` if it belongs to another scope.
    pub(super) fn strip_prefix<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(self.prefix.as_str())?.strip_prefix('.')
    }

    pub(super) fn route(&self, route: &Route) -> Route {
        match route {
            Route::Endpoint(name, queue) => Route::Endpoint(self.name(name), *queue),
            Route::Topic(name) => Route::Topic(self.name(name)),
            Route::Reply(_) | Route::Exchange(_) => route.clone(),
        }
    }

    pub(super) fn endpoint(&self, spec: &EndpointSpec) -> EndpointSpec {
        let mut spec = spec.clone();
        spec.name = self.name(&spec.name);
        spec.topics = self.names(&spec.topics);
        spec
    }

    pub(super) fn topology(&self, topology: &Topology) -> Topology {
        let endpoints = topology.endpoints.iter().map(|spec| self.endpoint(spec)).collect();
        Topology::new(endpoints, self.names(&topology.topics))
    }

    pub(super) fn record(&self, topology: &Topology) {
        let mut provisioned = self.provisioned.lock();
        provisioned.topics.extend(topology.topics.iter().cloned());
        for spec in &topology.endpoints {
            provisioned.endpoints.entry(spec.name.clone()).or_default().extend(spec.topics.clone());
        }
    }

    /// The recorded topology, without the prefix.
    pub(super) fn provisioned(&self) -> Topology {
        let provisioned = self.provisioned.lock();
        let spec = |(name, topics)| EndpointSpec::new(name, topics, true);
        let endpoints = provisioned.endpoints.clone().into_iter().map(spec).collect();
        Topology::new(endpoints, provisioned.topics.clone())
    }

    fn names(&self, names: &BTreeSet<Name>) -> BTreeSet<Name> {
        names.iter().map(|name| self.name(name)).collect()
    }
}
