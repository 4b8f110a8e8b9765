//! The outgoing path: a [`Draft`] is prepared by the [`MessagePreparer`], and sent by the
//! [`Producer`].

mod batch;
mod derived_id;
mod draft;
mod error;
mod options;
mod prepare;
mod producer;
mod resend;
mod schedule;
mod validate;

pub(crate) use batch::SendBatch;
pub(crate) use derived_id::{FingerprintCounts, IdScope};
pub(crate) use draft::{Draft, Target, resolve_route};
pub use error::{BatchError, SendError, SendErrorKind};
pub use options::SendOptions;
pub(crate) use prepare::{InitialStorage, MessagePreparer, Origin};
pub(crate) use producer::{DelayScheduler, Producer};
pub(crate) use resend::send_in_key_order;
pub use schedule::Schedule;
pub(crate) use validate::validate_row_keys;
