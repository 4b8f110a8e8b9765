//! Counts messages, and lists, describes, unsubscribes and removes endpoints.

mod count;
mod delete;
mod endpoints;
mod remove;

pub(crate) use self::{
    count::MessageCounter,
    delete::delete_topology,
    endpoints::{describe_endpoint, list_endpoints, unsubscribe},
    remove::remove_if_empty,
};
