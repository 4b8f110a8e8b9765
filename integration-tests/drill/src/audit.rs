//! Reads the messages that remain on the broker after a run.

use std::time::Duration;

use surebus::{Bus, Error, Filter, ParkedMessage};
use tokio::time::{Instant, sleep};

use crate::workload::{ENDPOINTS, FollowUp};

/// Waits up to `timeout` for all endpoints to be empty. Returns the number of remaining messages.
pub(crate) async fn wait_until_drained(bus: &Bus, timeout: Duration) -> Result<u64, Error> {
    let (started_at, mut zero_streak) = (Instant::now(), 0);
    loop {
        let mut remaining = 0;
        for endpoint in ENDPOINTS {
            remaining += bus.waiting(endpoint).await? + bus.delayed(endpoint).await?;
        }
        // A message that moves between queues can be missed by one count, so require two.
        zero_streak = if remaining == 0 { zero_streak + 1 } else { 0 };
        if zero_streak == 2 || started_at.elapsed() >= timeout {
            return Ok(remaining);
        }
        sleep(Duration::from_millis(1200)).await;
    }
}

/// Returns the message number of each parked copy.
pub(crate) async fn list_parked(bus: &Bus) -> Result<Vec<u64>, Error> {
    let mut parked = Vec::new();
    for endpoint in ENDPOINTS {
        for queue in [bus.errors(endpoint), bus.skipped(endpoint)] {
            queue.for_each(&Filter::all(), |message| parked.extend(parse_number(&message))).await?;
        }
    }
    Ok(parked)
}

/// Producers use the message number as the id. A handler's send has it only in the body.
fn parse_number(message: &ParkedMessage) -> Option<u64> {
    let from_body = || Some(message.decode::<FollowUp>().ok()?.0.number);
    message.id().and_then(|id| id.as_str().parse().ok()).or_else(from_body)
}
