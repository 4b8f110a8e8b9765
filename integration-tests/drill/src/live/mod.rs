//! A drill with real processes and real servers.

mod drill_run;
mod failover;
mod options;
mod process;
mod round;
mod runner;
mod schedule;
mod soak;
mod worker;

pub use options::Options;
pub use runner::run;
pub use worker::{WORKER_ENV_VAR, run_worker};
