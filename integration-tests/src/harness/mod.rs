//! Fixtures and helpers for the cases.

mod assert;
mod blobs;
mod calls;
mod concurrency;
mod context;
mod killable;
mod logs;
mod messages;
mod raw_receiver;
mod run;
mod scale;
mod scope;
mod transport;
mod wait;

pub use assert::assert_contains_all;
pub(crate) use blobs::{RecordingBlobStore, THRESHOLD, large_job};
pub(crate) use calls::Calls;
pub(crate) use concurrency::ConcurrencyMeter;

pub(crate) use context::{MAIN, OTHER, TestContext};
pub(crate) use messages::{Job, Note, envelope, job, jobs, note};
pub(crate) use raw_receiver::RawReceiver;
pub use run::{Case, run};
pub(crate) use scale::{SeenIds, select_by_scale};
pub(crate) use transport::{FaultyTransport, SendBehavior};
pub(crate) use wait::{Latch, sleep_for_quiet_period};
pub use wait::{wait_for_value, wait_until, with_timeout};
