//! The configuration of a claim check.

use std::{fmt, sync::Arc, time::Duration};

use humantime::format_duration;

use crate::{
    error::{Error, StoreError},
    policy::MAX_DELAY,
    store::BlobStore,
};

const MIN_RETENTION: Duration = Duration::from_secs(1);

/// Where a bus keeps the bodies that are too large for its broker, and for how long.
///
/// Every service that sends or receives such messages needs one on the same store. By default
/// nothing is ever deleted.
#[derive(Clone)]
#[must_use]
pub struct ClaimCheck {
    pub(super) store: Arc<dyn BlobStore>,
    pub(super) threshold: usize,
    pub(super) max_payload: usize,
    pub(super) delete_after_consume: bool,
    pub(super) retention: Option<Duration>,
    pub(super) timeout: Duration,
}

impl ClaimCheck {
    /// A claim check on `store`, with the defaults.
    pub fn new(store: impl BlobStore) -> Self {
        Self {
            store: Arc::new(store),
            threshold: 256 << 10,
            max_payload: 128 << 20,
            delete_after_consume: false,
            retention: None,
            timeout: Duration::from_secs(60),
        }
    }

    /// Stores a body that is larger than `bytes`, or than the transport allows. The default is 256
    /// KiB.
    pub fn threshold(mut self, bytes: usize) -> Self {
        self.threshold = bytes;
        self
    }

    /// Refuses to store a body that is larger than `bytes`, and parks a reference that declares
    /// one. The default is 128 MiB.
    ///
    /// A body is held in memory while it is handled, so allow for this times the concurrency.
    pub fn max_payload(mut self, bytes: usize) -> Self {
        self.max_payload = bytes;
        self
    }

    /// Makes this bus delete the body of a message that was sent to one endpoint, once every
    /// handler has succeeded and the broker has confirmed the completion. A published body is never
    /// deleted this way.
    pub fn delete_after_consume(mut self) -> Self {
        self.delete_after_consume = true;
        self
    }

    /// Makes this bus delete every body in the store that is older than `age`, unless its message
    /// is parked or delayed.
    ///
    /// A message that waits in a queue does not pin its body, so allow for the longest backlog.
    pub fn retention(mut self, age: Duration) -> Self {
        self.retention = Some(age);
        self
    }

    /// The timeout of each call to the store, such as one upload. The default is 60 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let config_error = |cause: &str| Err(Error::Config(format!("the claim check's {cause}")));
        if self.threshold > self.max_payload {
            return config_error(&format!(
                "threshold is over its `max_payload` ({} > {} bytes); lower one, or raise the other",
                self.threshold, self.max_payload
            ));
        }
        if self.timeout.is_zero() || self.timeout > MAX_DELAY {
            return config_error(&format!(
                "timeout must be above zero and under a year, got {}",
                format_duration(self.timeout)
            ));
        }
        if let Some(retention) = self.retention.filter(|age| *age < MIN_RETENTION) {
            return config_error(&format!(
                "retention must be a second or more, got {}",
                format_duration(retention)
            ));
        }
        Ok(())
    }

    /// Applies `timeout` to a call to the store.
    pub(super) async fn call_store<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let to_timeout_error = |_| {
            StoreError::unavailable(format!(
                "the store did not answer within {}",
                format_duration(self.timeout)
            ))
        };
        tokio::time::timeout(self.timeout, call).await.map_err(to_timeout_error)?
    }
}

impl fmt::Debug for ClaimCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClaimCheck")
            .field("threshold", &self.threshold)
            .field("max_payload", &self.max_payload)
            .field("delete_after_consume", &self.delete_after_consume)
            .field("retention", &self.retention)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
