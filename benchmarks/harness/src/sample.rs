//! One measurement.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// Messages per second, or the median latency in microseconds.
    pub value: f64,
    /// The 99th percentile, if it is a latency.
    pub p99: Option<f64>,
    pub cpu_us_per_message: f64,
    pub peak_mib: f64,
}

pub struct Stopwatch {
    started_at: Instant,
    cpu_before: Duration,
    who: UsageWho,
}

impl Stopwatch {
    pub fn start() -> Result<Self> {
        Self::start_for(UsageWho::RUSAGE_SELF)
    }

    /// Measures the CPU time and memory of child processes, instead of this process.
    pub fn start_for_children() -> Result<Self> {
        Self::start_for(UsageWho::RUSAGE_CHILDREN)
    }

    fn start_for(who: UsageWho) -> Result<Self> {
        Ok(Self { cpu_before: get_resource_usage(who)?.0, started_at: Instant::now(), who })
    }

    /// A sample in messages a second.
    pub fn rate(self, messages: usize) -> Result<Sample> {
        let (elapsed, (cpu, peak_mib)) = (self.started_at.elapsed(), get_resource_usage(self.who)?);
        let cpu_us_per_message = (cpu - self.cpu_before).as_secs_f64() * 1e6 / messages as f64;
        let value = messages as f64 / elapsed.as_secs_f64();
        Ok(Sample { value, p99: None, cpu_us_per_message, peak_mib })
    }

    /// A sample in microseconds.
    pub fn latency(self, latencies: Vec<Duration>) -> Result<Sample> {
        Ok(self.rate(latencies.len())?.with_latencies(latencies))
    }
}

impl Sample {
    pub(crate) fn with_latencies(self, mut latencies: Vec<Duration>) -> Self {
        latencies.sort();
        let percentile =
            |percent: usize| latencies[(latencies.len() - 1) * percent / 100].as_secs_f64() * 1e6;
        Self { value: percentile(50), p99: Some(percentile(99)), ..self }
    }
}

/// Measures `count` sequential round trips, after `count / 10` for warm-up.
pub async fn measure_round_trips<F: Future<Output = Result<()>>>(
    count: usize,
    round_trip: impl Fn(usize) -> F,
) -> Result<Sample> {
    for number in 0..count / 10 {
        round_trip(number).await?;
    }
    let (stopwatch, mut latencies) = (Stopwatch::start()?, Vec::with_capacity(count));
    for number in 0..count {
        let started_at = Instant::now();
        round_trip(number).await?;
        latencies.push(started_at.elapsed());
    }
    stopwatch.latency(latencies)
}

/// CPU time, and peak resident memory as Linux reports it.
fn get_resource_usage(who: UsageWho) -> Result<(Duration, f64)> {
    let usage = getrusage(who)?;
    let micros = (usage.user_time() + usage.system_time()).num_microseconds();
    Ok((Duration::from_micros(micros.try_into()?), usage.max_rss() as f64 / 1024.0))
}
