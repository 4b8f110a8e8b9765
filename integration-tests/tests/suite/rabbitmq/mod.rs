//! Tests that are specific to RabbitMQ. The conformance suite covers the rest.

mod access;
mod blocking;
pub mod brokers;
mod consuming;
mod copies;
mod counting;
mod external;
mod fixture;
mod outages;
mod parked;
mod policies;
mod processes;
mod publishing;
mod raw;
mod removal;
mod requests;
mod sending;
mod subscriptions;
mod topology;
mod unparsable;
