//! The inbox of a running bus.

mod faults;
mod fixtures;
mod permits;
mod renewal;
mod responses;

pub(super) use responses::is_response_stored;
