//! Moves each record of a delay topic to the endpoint's input topic once its delay has elapsed.
//!
//! All records of one topic have the same delay, so the first is always due first.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use surebus_core::transport::{Name, Outgoing, QueueKind, Route, TransportError};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    connection::Clients,
    mapping::to_epoch_millis,
    send::send_message,
    settle::{AssignedPartition, FetchedRecord, Phase},
};

const MAX_BATCH_SIZE: usize = 512;
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Runs while `assigned` is active. `tier` is the delay of its topic.
pub(crate) async fn run_delay_mover(
    clients: Arc<Clients>,
    endpoint: Name,
    assigned: Arc<AssignedPartition>,
    tier: Duration,
) -> Result<(), TransportError> {
    let route = Route::Endpoint(endpoint, QueueKind::Input);
    let mut delayed = VecDeque::new();
    while assigned.phase() == Phase::Active {
        if delayed.is_empty() {
            delayed.extend(
                assigned
                    .fetch(MAX_BATCH_SIZE, usize::MAX)
                    .into_iter()
                    .map(|record| (compute_due_time(&record, tier), record)),
            );
        }
        let now = Instant::now();
        match delayed.front() {
            None => assigned.data_notify.notified().await,
            Some((due_at, _)) if *due_at > now => {
                drop(timeout_at(*due_at, assigned.data_notify.notified()).await)
            }
            Some(_) => {
                let due_count = delayed.iter().take_while(|(due_at, _)| *due_at <= now).count();
                let records = delayed.drain(..due_count).map(|(_, record)| record);
                let mut due_records: Vec<_> =
                    records.filter(|record| assigned.mark_in_flight(record.offset)).collect();
                while !due_records.is_empty() && assigned.phase() < Phase::Revoked {
                    due_records = forward_records(&clients, &assigned, &route, due_records).await?;
                }
            }
        }
    }
    Ok(())
}

/// The result is at most `tier` from now, whatever the skew between the broker's clock and this
/// host's.
fn compute_due_time(record: &FetchedRecord, tier: Duration) -> Instant {
    let now = to_epoch_millis(SystemTime::now());
    // Both times are truncated to milliseconds.
    let age_millis =
        record.timestamp.map_or(0, |written_at| now.saturating_sub(written_at).saturating_sub(1));
    Instant::now() + tier.saturating_sub(Duration::from_millis(age_millis.try_into().unwrap_or(0)))
}

/// Finishes each record once its copy is confirmed. Returns the records that failed in an outage.
async fn forward_records(
    clients: &Arc<Clients>,
    assigned: &AssignedPartition,
    route: &Route,
    records: Vec<FetchedRecord>,
) -> Result<Vec<FetchedRecord>, TransportError> {
    let mut sends = Vec::new();
    for record in records {
        let copy = Outgoing::new(route.clone(), Arc::clone(&record.envelope));
        sends.push((send_message(clients, &copy).await, record));
    }
    let mut failed_records = Vec::new();
    for (send_result, record) in sends {
        match async { send_result?.await }.await {
            Ok(_) => drop(assigned.finish(record.offset)),
            Err(error) if error.is_outage() => failed_records.push(record),
            Err(error) => return Err(error),
        }
    }
    if !failed_records.is_empty() {
        sleep(RETRY_DELAY).await;
    }
    Ok(failed_records)
}
