//! The cases. Each is named for the guarantee that it checks, and is in the [list](crate::list).
//!
//! A case names no transport, and assumes only what the transport contract guarantees: messages may
//! arrive in any order, counts may lag, consumers may be slow to join, and `_error` may refuse sends.

pub(crate) mod cancelling;
pub(crate) mod claim_deletion;
pub(crate) mod claim_failures;
pub(crate) mod claim_paths;
pub(crate) mod crashes;
pub(crate) mod delays;
pub(crate) mod deploying;
pub(crate) mod faults;
pub(crate) mod flow_control;
pub(crate) mod golden;
pub(crate) mod handler_sends;
pub(crate) mod handlers;
pub(crate) mod inbox;
pub(crate) mod operating;
pub(crate) mod ordering;
pub(crate) mod other_producers;
pub(crate) mod outages;
pub(crate) mod outbox;
pub(crate) mod parked;
mod prelude;
pub(crate) mod publishing;
pub(crate) mod receiving;
pub(crate) mod redaction;
pub(crate) mod requests;
pub(crate) mod retry;
pub(crate) mod sending;
pub(crate) mod shutdown;
pub(crate) mod siblings;
pub(crate) mod size_limits;
pub(crate) mod start_up;
pub(crate) mod translating;
