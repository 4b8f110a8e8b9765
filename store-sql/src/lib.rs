//! The outbox and inbox of surebus on PostgreSQL and SQLite.
//!
//! Both databases run the same statements. A [`Dialect`] supplies the parts that differ.
#![cfg(any(feature = "postgres", feature = "sqlite"))]
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod connection_cache;
mod dialect;
mod driver;
mod error;
mod error_class;
mod heartbeat;
mod inbox;
mod migrate;
mod outbox;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod row_reader;
mod search_path;
mod session;
#[cfg(feature = "sqlite")]
mod sqlite;
mod state;
mod store;
mod timeout;
mod transaction;
mod transaction_tag;

pub use dialect::Dialect;
pub use sqlx;
#[cfg(feature = "postgres")]
pub use store::PostgresStore;
pub use store::SqlStore;
#[cfg(feature = "sqlite")]
pub use store::SqliteStore;
pub use transaction::Transaction;
