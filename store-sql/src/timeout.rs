//! The timeout of requests to a database server.

use std::{io, time::Duration};

/// The timeout for connecting, and for a request that needs no work from the server.
pub(crate) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Awaits `request`, and reports a timeout as an I/O error.
pub(crate) async fn with_timeout<T>(
    timeout: Duration,
    request: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    tokio::time::timeout(timeout, request).await.map_err(|_| build_timeout_error(timeout))?
}

fn build_timeout_error(timeout: Duration) -> sqlx::Error {
    let text = format!("no response within {} s", timeout.as_secs());
    io::Error::new(io::ErrorKind::TimedOut, text).into()
}
