//! The inbox, the outbox and their stores.

mod connection_cache;
mod connections;
mod contracts;
mod databases;
mod error_classes;
mod fixtures;
mod inbox;
mod invalid_input;
mod options;
mod outbox;
mod pgbouncer;
mod postgres;
mod search_path;
mod sqlite;

pub use databases::Schema;
