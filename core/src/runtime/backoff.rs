use std::time::Duration;

use crate::policy::{Backoff, BackoffKind};

/// The delays between retries of a call to a broker or a store that is unavailable.
#[derive(Default)]
pub(crate) struct RetryBackoff {
    failure_count: u32,
}

impl RetryBackoff {
    const BACKOFF: Backoff = Backoff {
        kind: BackoffKind::Exponential,
        base: Duration::from_millis(20),
        cap: Duration::from_secs(2),
        jitter: true,
    };

    pub(crate) async fn wait(&mut self) {
        tokio::time::sleep(Self::BACKOFF.compute_delay(self.failure_count)).await;
        self.failure_count = self.failure_count.saturating_add(1);
    }
}
