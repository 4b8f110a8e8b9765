//! The state of a record between its send and its delivery report.

use surebus_core::transport::{Confirmer, SendPermit};
use tokio::sync::OwnedSemaphorePermit;

pub(crate) struct PendingSend {
    pub(crate) confirmer: Confirmer,
    /// An upper bound of the record's size on the wire.
    pub(crate) bytes: usize,
    /// Whether the record is for an input topic, and so small that only a removal's fence can
    /// refuse its size.
    pub(crate) fits_any_endpoint: bool,
    pub(crate) _permit: Option<SendPermit>,
    pub(crate) _batch_permit: Option<OwnedSemaphorePermit>,
}
