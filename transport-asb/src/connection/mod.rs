//! Connects to the namespace, and reports the status of the connection.

mod connect;
mod manager;
mod tls;

pub(crate) use self::manager::ConnectionManager;
