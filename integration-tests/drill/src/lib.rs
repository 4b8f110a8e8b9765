//! Crash drills and a simulation, which check the delivery guarantees in `docs/guarantees.md`.
//!
//! A seed determines a [`Plan`] of messages. The workload sends and handles them through the public
//! API, and records each [`Event`] in an event log. The [`Checker`] reads that log, and shares no
//! code with the library.

mod audit;
mod checker;
mod error;
mod event_log;
mod injected_bug;
mod interceptor;
pub mod live;
mod plan;
mod progress;
mod report;
mod servers;
pub mod simulation;
mod timeouts;
mod workload;

pub use checker::Checker;
pub use error::Error;
pub use event_log::{Event, LogEntry};
pub use injected_bug::InjectedBug;
pub use plan::{ExpectedWork, Kind, Plan};
pub use report::Report;
