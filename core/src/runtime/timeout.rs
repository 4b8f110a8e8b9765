//! Timeouts of calls to a broker or a store.

use std::{
    any::Any,
    future::{pending, poll_fn},
    panic::AssertUnwindSafe,
    pin::Pin,
    task::Poll,
    time::Duration,
};

use futures_util::FutureExt;
use humantime::format_duration;
use tokio::time::{Instant, sleep_until, timeout};

use crate::error::{StoreError, TransportError};

/// The timeout of every call to the broker except a send.
pub(crate) const BROKER_CALL_TIMEOUT: Duration = Duration::from_secs(30);
const STORE_CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) async fn call_broker<T>(
    call: impl Future<Output = Result<T, TransportError>>,
) -> Result<T, TransportError> {
    call_broker_with_timeout(BROKER_CALL_TIMEOUT, call).await
}

pub(crate) async fn call_broker_with_timeout<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, TransportError>>,
) -> Result<T, TransportError> {
    timeout(limit, call).await.map_err(|_| {
        let limit = format_duration(limit);
        TransportError::unknown(format!("the broker did not answer within {limit}"))
    })?
}

pub(crate) async fn call_store<T>(
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    call_store_with_timeout(STORE_CALL_TIMEOUT, call).await
}

/// A panic in `call` is returned as an outage, so that it ends neither the calling task nor the bus.
pub(crate) async fn call_store_with_timeout<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let cause = match timeout(limit, AssertUnwindSafe(call).catch_unwind()).await {
        Ok(Ok(result)) => return result,
        Ok(Err(panic)) => format!("the store panicked: {}", extract_panic_message(&*panic)),
        Err(_) => format!("the store did not answer within {}", format_duration(limit)),
    };
    Err(StoreError::unavailable(cause))
}

/// Runs `future`, and returns `None` if it is still pending `limit` after its first poll.
///
/// Unlike `tokio::time::timeout`, it reads no clock and creates no timer for a future that is ready.
pub(crate) async fn with_lazy_timeout<F: Future + Unpin>(
    limit: Duration,
    mut future: F,
) -> Option<F::Output> {
    match poll_fn(|cx| Poll::Ready(Pin::new(&mut future).poll(cx))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => timeout(limit, future).await.ok(),
    }
}

/// Waits until `deadline`. With `None`, it never returns.
pub(crate) async fn sleep_until_optional(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

pub(crate) fn extract_panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
