//! The endpoint arguments of `status` and `doctor`.

use std::path::PathBuf;

use surebus::{
    Error, Operator,
    transport::{EndpointSpec, Name, Topology},
};

use crate::{error::CliResult, topology};

/// The endpoints that `status` or `doctor` inspects.
#[derive(clap::Args)]
pub(crate) struct EndpointScope {
    /// Endpoints [default: all, where the broker can list them]
    endpoints: Vec<String>,
    /// Use the endpoints of this topology file, as printed by the application
    #[arg(long, value_name = "FILE", conflicts_with = "endpoints")]
    topology: Option<PathBuf>,
}

impl EndpointScope {
    /// Returns the topology that the arguments specify, or `None` if they specify no endpoints.
    pub(crate) fn read_topology(&self) -> CliResult<Option<Topology>> {
        match &self.topology {
            Some(file) => topology::read_topology(file).map(Some),
            None if self.endpoints.is_empty() => Ok(None),
            None => topology_from_names(&self.endpoints).map(Some),
        }
    }

    /// Returns every endpoint on the broker, or `None` if the broker cannot list them.
    pub(crate) async fn fetch_topology(operator: Operator<'_>) -> CliResult<Option<Topology>> {
        operator.endpoints().await?.map(|names| topology_from_names(&names)).transpose()
    }
}

pub(crate) const LISTING_UNSUPPORTED: &str =
    "this broker does not list its endpoints to this account; pass endpoint names or --topology";

fn topology_from_names(names: &[String]) -> CliResult<Topology> {
    let spec = |name: &String| Ok(EndpointSpec::new(Name::new(name)?, [].into(), false));
    Ok(Topology::from_endpoints(names.iter().map(spec).collect::<Result<_, Error>>()?))
}
