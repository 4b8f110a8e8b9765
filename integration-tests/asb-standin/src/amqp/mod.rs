//! Service Bus's implementation of AMQP 1.0.
//!
//! The types and their encoding are `fe2o3-amqp`'s. Its acceptor is not used: it chooses delivery
//! tags itself, which here must be lock tokens, and answers a drain before sending what is waiting.

mod arguments;
mod attach;
mod cbs;
mod connection;
mod context;
mod deliver;
mod frames;
mod inbound;
mod incoming_delivery;
mod link;
mod operations;
mod reply;
mod request;
mod socket;
mod state;

pub use socket::serve;
pub use state::{SharedState, State};
