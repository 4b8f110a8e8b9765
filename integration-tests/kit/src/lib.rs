//! Utilities that the tests and the drills share. This crate does not depend on surebus.

pub mod cleanup;
mod fuzz;
pub mod host;
pub mod proxy;

pub use fuzz::{fuzz, generate_mutations};
