//! Tests that run the examples as child processes.
//!
//! The shared helpers are transport-independent. Each broker's module supplies a Python client, and
//! a URL on which the examples' endpoint names are unused.

mod artifacts;
mod memory;
mod process;
mod rabbitmq;
mod scenarios;
mod shop;

pub use artifacts::{find_artifact, list_artifact_directories};
pub use process::Process;
pub use scenarios::{
    ChargeCard, run_billing_scenario, run_examples_twice, run_python_client, start_billing,
};
pub use shop::check_shop_survives_kills;
