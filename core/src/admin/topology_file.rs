//! A topology as JSON. Users store these files, so the format is frozen.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    error::Error,
    message::{InvalidName, Name},
    transport::{EndpointSpec, ExchangeRoute, Topology},
};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `version` and `endpoints`")]
struct TopologyFile {
    version: u32,
    endpoints: Vec<EndpointEntry>,
    #[serde(default)]
    topics: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an endpoint, as an object with a `name`")]
struct EndpointEntry {
    name: String,
    #[serde(default)]
    topics: Vec<String>,
    #[serde(default)]
    attached: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    attached_queues: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    bindings: Vec<Binding>,
    #[serde(default)]
    ordered: bool,
    #[serde(default)]
    peer: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Binding {
    exchange: String,
    key: String,
}

impl Topology {
    /// The topology as JSON, for `surebus provision` and `surebus doctor`.
    pub fn to_json(&self) -> String {
        let to_strings = |names: &BTreeSet<Name>| names.iter().map(Name::to_string).collect();
        let to_binding = |ExchangeRoute { exchange, key }| Binding { exchange, key };
        let endpoint = |spec: &EndpointSpec| EndpointEntry {
            name: spec.name.to_string(),
            topics: to_strings(&spec.topics),
            attached: spec.attached.clone(),
            attached_queues: spec.attached_queues.clone(),
            bindings: spec.bindings.iter().cloned().map(to_binding).collect(),
            ordered: spec.ordered,
            peer: !spec.consumed,
        };
        let endpoints = self.endpoints.iter().map(endpoint).collect();
        let file = TopologyFile { version: VERSION, endpoints, topics: to_strings(&self.topics) };
        serde_json::to_string_pretty(&file).unwrap_or_default()
    }

    /// Parses the output of [`to_json`](Self::to_json).
    pub fn from_json(text: &str) -> Result<Self, Error> {
        let file: TopologyFile = serde_json::from_str(text).map_err(|error| {
            Error::Config(format!(
                "this is not a topology: {error}; have the application print one with \
                 `BusBuilder::topology`"
            ))
        })?;
        if file.version != VERSION {
            return Err(Error::Config(format!(
                "the topology has version {}, and this build reads {VERSION}; use a newer one",
                file.version
            )));
        }
        let endpoints = file.endpoints.into_iter().map(EndpointEntry::into_spec);
        let mut topology = Self::from_endpoints(endpoints.collect::<Result<_, _>>()?);
        topology.topics.extend(parse_topics(&file.topics)?);
        Ok(topology)
    }
}

impl EndpointEntry {
    fn into_spec(self) -> Result<EndpointSpec, InvalidName> {
        let spec =
            EndpointSpec::new(Name::new(&self.name)?, parse_topics(&self.topics)?, !self.peer);
        let to_route = |Binding { exchange, key }| ExchangeRoute { exchange, key };
        Ok(EndpointSpec {
            attached: self.attached,
            attached_queues: self.attached_queues,
            bindings: self.bindings.into_iter().map(to_route).collect(),
            ordered: self.ordered,
            ..spec
        })
    }
}

fn parse_topics(names: &[String]) -> Result<BTreeSet<Name>, InvalidName> {
    names.iter().map(|name| Name::parse_topic(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_frozen() {
        let text = serde_json::json!({
            "version": 1,
            "endpoints": [
                {"name": "a", "topics": ["t", "t_fault"], "attached": ["Old"], "ordered": true, "peer": false},
                {"name": "b", "topics": [], "attached": [], "ordered": false, "peer": true,
                 "attached_queues": ["Q"], "bindings": [{"exchange": "X", "key": "k.#"}]},
            ],
            "topics": ["lone", "t", "t_fault"],
        });
        let topology = Topology::from_json(&text.to_string()).unwrap();
        let [consumer, peer] = &topology.endpoints[..] else { panic!() };
        assert!(
            consumer.ordered
                && consumer.consumed
                && consumer.attached.contains("Old")
                && !peer.consumed
        );
        assert_eq!(serde_json::from_str::<serde_json::Value>(&topology.to_json()).unwrap(), text);
    }

    #[test]
    fn invalid_input_is_refused_with_its_cause() {
        let cases = [
            (r#"{"version":2,"endpoints":[]}"#, "version 2"),
            (r#"{"endpoints":[]}"#, "missing field `version`"),
            (r#"{"version":1,"endpoints":[{"name":"a","orderd":true}]}"#, "`orderd`"),
            (r#"{"version":1,"endpoints":[{"name":"a_error"}]}"#, "\"a_error\" cannot name"),
            (r#"{"version":1,"endpoints":[{"name":"a","topics":["B"]}]}"#, "\"B\" cannot name"),
        ];
        for (text, cause) in cases {
            let error = Topology::from_json(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
