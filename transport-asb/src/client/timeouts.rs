//! The timeouts and retry delays that several parts of the transport share.

use std::time::Duration;

use tokio::time::timeout;

use crate::error::ClientError;

/// An unused link is closed after this time. The service would detach it after ten minutes.
pub(crate) const LINK_IDLE_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// The maximum wait for any response of the service. It is shorter than the bus's own timeout.
pub(crate) const OPERATION_TIMEOUT: Duration = Duration::from_secs(25);

/// The timeout that requests ask the service to apply. It is shorter than [`OPERATION_TIMEOUT`], so
/// that the service's timeout error arrives first.
pub(crate) const SERVER_TIMEOUT: Duration =
    OPERATION_TIMEOUT.saturating_sub(Duration::from_secs(5));

/// A throttled namespace gets new credit every second.
pub(crate) const THROTTLE_RETRY_DELAY: Duration = Duration::from_secs(1);

/// How long a throttled call is retried. It is shorter than the bus's default timeout for a
/// confirmation.
pub(crate) const THROTTLE_RETRY_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn with_timeout<T>(
    call: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, ClientError> {
    timeout(OPERATION_TIMEOUT, call)
        .await
        .map_err(|_| ClientError::no_response(OPERATION_TIMEOUT))?
}
