//! Every test that crosses crates, in one binary.

mod asb;
mod capabilities;
mod claims;
mod cli;
mod cloud_events;
mod compile_errors;
mod configuration;
mod conformance;
mod decoding;
mod destinations;
mod edge_cases;
mod examples;
mod kafka;
mod limits;
mod memory;
mod rabbitmq;
mod servers;
mod standin;
mod stores;
mod telemetry;
mod test_harness;
