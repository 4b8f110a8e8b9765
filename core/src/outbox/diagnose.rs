//! Finds out why rows are not being sent. Health, `status` and `doctor` all report this.

use std::time::Duration;

use humantime::format_duration;

use super::definition::Outbox;
use crate::{
    error::Error,
    observe::{Finding, Severity},
    runtime::call_store,
    store::{FailedRows, OutboxBacklog},
};

/// How long a ready row may wait before that is reported.
const STALL_THRESHOLD: Duration = Duration::from_secs(30);

impl Outbox {
    /// Reports each problem that keeps rows from being sent, with its cause. The list is empty if
    /// there is none. It reads the store, and needs no bus.
    pub async fn diagnose(&self) -> Result<Vec<Finding>, Error> {
        let OutboxBacklog { dead, failed, max_wait, is_leased } =
            call_store(self.store.inspect_backlog(&self.name)).await?;
        let dead = dead.map(|rows| {
            let advice = "see `surebus outbox list`, fix the cause, and retry or purge";
            (Severity::Problem, format!("{}; {advice}", describe_rows(&rows, "dead")))
        });
        let failed = failed.map(|rows| {
            (Severity::Problem, format!("{}; the relay will retry", describe_rows(&rows, "failed")))
        });
        let stalled = max_wait.filter(|(wait, _)| *wait > STALL_THRESHOLD);
        let stalled = stalled.map(|(_, destination)| describe_stall(&destination, is_leased));
        let subject = format!("outbox {}", self.name);
        let findings = [dead, failed, stalled].into_iter().flatten();
        Ok(findings.map(|(severity, text)| Finding::new(severity, &subject, text)).collect())
    }
}

fn describe_rows(rows: &FailedRows, state: &str) -> String {
    let FailedRows { count, destination, blocked_key, error } = rows;
    let subject = match *count {
        1 => format!("1 {state} row, for {destination:?}"),
        FailedRows::MAX_COUNT.. => format!("{count} or more {state} rows, one for {destination:?}"),
        _ => format!("{count} {state} rows, one for {destination:?}"),
    };
    match blocked_key {
        Some(key) => format!("{subject}, which blocks the key {key:?}: {error}"),
        None => format!("{subject}: {error}"),
    }
}

fn describe_stall(destination: &str, is_leased: bool) -> (Severity, String) {
    let stall = format!(
        "a row for {destination:?} has been due for over {}",
        format_duration(STALL_THRESHOLD)
    );
    if is_leased {
        let causes = "there is a backlog, the broker is slow to confirm, or on memory:// an endpoint \
                      is paused or slow";
        (Severity::Warning, format!("{stall}, although the relay is running: {causes}"))
    } else {
        let advice = "start an instance with `relay` on, or check that it reaches the broker and \
                      the database";
        (Severity::Problem, format!("{stall}, and no relay is sending; {advice}"))
    }
}
