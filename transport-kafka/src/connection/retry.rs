//! Retries blocking requests during an outage.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use surebus_core::transport::TransportError;

/// The timeout of one request to a broker.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Retries a blocking request for [`REQUEST_TIMEOUT`], for example during the election of a leader
/// or a coordinator.
pub(crate) fn retry_blocking<T>(
    request: impl FnMut() -> Result<T, TransportError>,
) -> Result<T, TransportError> {
    retry_within(REQUEST_TIMEOUT, request)
}

/// Retries a blocking request that fails as an outage, until `timeout` has elapsed.
pub(crate) fn retry_within<T>(
    timeout: Duration,
    mut request: impl FnMut() -> Result<T, TransportError>,
) -> Result<T, TransportError> {
    let started_at = Instant::now();
    loop {
        match request() {
            Err(error) if error.is_outage() && started_at.elapsed() < timeout => {
                sleep((Duration::from_millis(10) + started_at.elapsed() / 4).min(MAX_RETRY_DELAY));
            }
            result => return result,
        }
    }
}
