//! Connections to the broker, and their status.

mod admin;
mod connector;
mod status;

pub(crate) use admin::AdminConnection;
pub(crate) use connector::{Connection, Connector, start_background_runtime};
pub(crate) use status::run_status_loop;
