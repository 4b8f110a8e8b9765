//! The timeout that the servers and the workload share.

use std::time::Duration;

/// The session timeout, lock duration and lease duration on the drill's own servers.
pub(crate) const FAILOVER_TIMEOUT: Duration = Duration::from_secs(6);
