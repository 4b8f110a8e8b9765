//! Endpoints: how an application declares them, and their validated configuration.

mod config;
mod definition;
mod options;
mod validate;

pub(crate) use config::EndpointConfig;
pub(crate) use definition::EndpointDefinition;
pub use definition::{Endpoint, Peer};
pub(crate) use options::apply_endpoint_options;
