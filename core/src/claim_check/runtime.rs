use std::sync::Arc;

use super::{config::ClaimCheck, upload_cache::UploadCache};
use crate::{observe::Telemetry, runtime::Supervisor};

/// The state of a configured claim check in a running bus.
pub(super) struct ClaimCheckRuntime {
    pub(super) options: ClaimCheck,
    pub(super) upload_cache: UploadCache,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) supervisor: Supervisor,
}
