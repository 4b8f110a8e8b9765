//! Checks whether a broker is reachable.

use std::time::{Duration, Instant};

use rdkafka::{ClientContext, client::Client};
use tokio::sync::oneshot;

/// Every cluster responds to a metadata request for this topic, and the response is small.
pub(crate) const PROBE_TOPIC: &str = "__consumer_offsets";

const FIRST_PROBE_TIMEOUT: Duration = Duration::from_millis(250);

/// Returns whether a broker responds within `timeout`. A request cannot be cancelled, so this
/// starts with short request timeouts, and stops once the sender of `cancellation` is dropped.
pub(super) fn probe_brokers(
    client: &Client<impl ClientContext>,
    timeout: Duration,
    mut cancellation: oneshot::Receiver<()>,
) -> bool {
    let started_at = Instant::now();
    while let Some(remaining) = timeout.checked_sub(started_at.elapsed())
        && cancellation.try_recv() == Err(oneshot::error::TryRecvError::Empty)
    {
        let request_timeout = started_at.elapsed().max(FIRST_PROBE_TIMEOUT).min(remaining);
        match client.fetch_metadata(Some(PROBE_TOPIC), request_timeout) {
            Ok(_) => return true,
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    false
}
