//! Decides when an endpoint's deliveries may start.

mod consecutive_failures;
mod control;
mod exemptions;
mod isolation;
mod kill_switch;
mod state;
mod work_queue;

pub(crate) use consecutive_failures::ConsecutiveFailures;
pub(crate) use control::FlowControl;
pub(crate) use exemptions::FailureExemptions;
pub(crate) use isolation::IsolationLock;
pub(crate) use state::{AdmissionMode, HealthSignal, TripSource};
pub(crate) use work_queue::{Job, ReleasedSlot, WorkQueue};
