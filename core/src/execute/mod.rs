//! Runs a handler for a set of messages, and sets one [`HandlerResult`] for each. The [`steps`] do the
//! work. Nothing here receives or settles a delivery.

mod errors;
mod executor;
mod interrupt;
mod lazy_payload;
mod member;
mod permits;
mod rate_limiter;
mod result;
mod run;
mod steps;
#[cfg(test)]
mod tests;

pub(crate) use executor::{EndpointStores, Executor};
pub(crate) use lazy_payload::{LazyPayload, PayloadError};
pub(crate) use member::{Input, Source};
pub(crate) use result::HandlerResult;
pub(crate) use run::execute_siblings;
