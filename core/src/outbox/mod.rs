//! Sending in the same transaction as the application's own writes.
//!
//! [`staging`] writes a [`row`]. After the commit, the [`relay`] reads it, and the [`dispatcher`]
//! sends it in the order of its key. The [`monitor`] reports rows that are not being sent.

mod admin;
mod broker_state;
mod definition;
mod diagnose;
mod dispatcher;
mod monitor;
mod registration;
mod relay;
mod row;
mod scheduler;
mod staging;

pub use definition::{Outbox, OutboxOptions};
pub(crate) use relay::run_relay;
pub(crate) use row::build_row;
pub(crate) use scheduler::OutboxScheduler;
pub use staging::Staging;
