//! Kafka-specific tests. The conformance suite covers the common contract.

mod cluster;
mod commits;
mod controller;
mod examples;
mod faults;
pub mod fixture;
mod groups;
mod lifecycle;
mod ordering;
mod ownership;
mod prefetch;
mod raw;
mod records;
mod removal;
mod replies;
mod security;

mod subscriptions;
mod topics;
