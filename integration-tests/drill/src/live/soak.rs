//! A long run with a large backlog, in which no worker's resource usage may grow.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{
    drill_run::DrillRun,
    round::{FaultTarget, format_time_of_day},
    schedule::{Fault, MAX_ROUND_MESSAGES},
    worker::Role,
};
use crate::{Error, event_log::unix_time_ms, servers::ZONE_COUNT};

const BACKLOG_MESSAGES: u64 = 10 * MAX_ROUND_MESSAGES;

/// Clients tend to leak when they reconnect, so connections are closed at this interval.
const DISCONNECT_INTERVAL: Duration = Duration::from_secs(30);

impl DrillRun {
    /// Returns whether the backlog drained afterwards.
    pub(super) fn run_soak(&mut self, duration: Duration, rng: &mut Rng) -> Result<bool, Error> {
        let (started_at, mut last_disconnect_at) = (Instant::now(), Instant::now());
        while started_at.elapsed() < duration {
            let (settled, wait_started_at) = (self.checker.settled_count(), unix_time_ms());
            self.raise_send_limit(settled + BACKLOG_MESSAGES, Duration::ZERO);
            self.wait_until(self.stall_limit() * 2, |run| run.checker.settled_count() > settled)?;
            self.record_stall(unix_time_ms() - wait_started_at);
            self.sleep_and_monitor(Duration::from_millis(500))?;
            if last_disconnect_at.elapsed() >= DISCONNECT_INTERVAL {
                last_disconnect_at = Instant::now();
                self.inject_fault(Fault::Cut, FaultTarget::random(rng, 0))?;
                let latest_usage = |id| self.checker.resource_usage(id).last();
                let resource_usage: Vec<_> =
                    self.workers.iter().filter_map(|worker| latest_usage(worker.id())).collect();
                println!("{} {settled} settled, {resource_usage:?}", format_time_of_day());
            }
        }
        self.counters.growth =
            Some(std::array::from_fn(|resource_index| self.measure_growth(resource_index)));
        for zone in 0..ZONE_COUNT {
            let index = self.find_worker(Role::Consumer, zone);
            self.workers[index].config.throttled = false;
            self.restart_worker(index)?;
        }
        self.wait_until_settled()
    }

    /// Returns the medians of the second and last quarters of the run, for the worker that grew
    /// most.
    fn measure_growth(&self, resource_index: usize) -> (u64, u64) {
        let medians = self.workers.iter().map(|process| {
            let samples = self.checker.resource_usage(process.id());
            let median = |quarter: usize| {
                let samples =
                    &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
                let mut values: Vec<_> =
                    samples.iter().map(|sample| sample[resource_index]).collect();
                values.sort_unstable();
                values.get(values.len() / 2).copied().unwrap_or(0)
            };
            (median(1), median(3))
        });
        medians.max_by_key(|(before, after)| after.saturating_sub(*before)).unwrap_or_default()
    }
}
