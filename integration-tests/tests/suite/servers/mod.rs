//! The real servers that tests run against. `docs/testing.md` describes how they are started.
//!
//! Each server's module has `get_shared_url()`, for the instance that all tests share, and
//! `DedicatedServer`, for a test that injects faults or needs its own settings. A server that
//! cannot start causes a panic; the test is never skipped.

#![allow(dead_code, reason = "which items are used depends on the enabled features")]

pub mod asb;
pub mod blobs;
mod certificates;
mod container;
mod emulator;
mod instance;
pub mod kafka;
mod native;
pub mod pgbouncer;
pub mod postgres;
mod python;
pub mod rabbitmq;
mod tests;

pub use certificates::Certificates;
pub use python::{build_python_command, get_python_program_path};
pub use test_kit::proxy::Proxy;
use test_kit::{cleanup, host};
