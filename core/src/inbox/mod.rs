//! Records what each handler has finished, so that a duplicate is not handled again.

mod batcher;
mod client;
mod definition;
mod renewal;
mod response;
mod transaction_limits;

pub(crate) use client::InboxClient;
pub use definition::{Inbox, InboxOptions};
pub(crate) use renewal::LeaseGuard;
pub(crate) use transaction_limits::TransactionLimits;
