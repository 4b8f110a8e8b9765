//! The harness that applications test their services with. Start one with `surebus::testing::start`.
#![allow(clippy::panic, reason = "a failed assertion panics")]

mod clock;
mod event_log;
mod harness;
mod recorder;
mod seen;

pub use harness::Harness;
pub use seen::Seen;
