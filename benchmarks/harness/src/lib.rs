//! The code that all benchmark targets share: messages, handler work, verification and timing.
//!
//! To add a library, implement [`BenchTarget`]. A peer is a separate executable that calls
//! [`main`].

mod job;
mod load;
mod measure;
mod plan;
mod sample;
mod target;

use anyhow::{Context, Result};

pub use crate::{
    job::{Failed, Job},
    load::{KEY_COUNT, Load, Order, Shape},
    measure::measure,
    plan::{Broker, Flow, Measurement, PARTITIONS, Plan, REDELIVERY_DELAY, SUBSCRIBERS},
    sample::{Sample, Stopwatch, measure_round_trips},
    target::BenchTarget,
};

/// Takes one sample of the plan that is the program's argument, and prints it. Both are JSON.
pub fn main<F>(sample: impl FnOnce(Plan) -> F) -> Result<()>
where
    F: Future<Output = Result<Sample>> + Send + 'static,
{
    let plan = std::env::args().nth(1).context("pass a plan as JSON, or use scripts/bench")?;
    print_sample(sample(serde_json::from_str(&plan)?))
}

/// Takes a sample on a default runtime, as one of its tasks, and prints it.
pub fn print_sample(sample: impl Future<Output = Result<Sample>> + Send + 'static) -> Result<()> {
    let sample =
        tokio::runtime::Runtime::new()?.block_on(async { tokio::spawn(sample).await })??;
    println!("{}", serde_json::to_string(&sample)?);
    Ok(())
}
