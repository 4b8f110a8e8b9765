//! Runs a plan on a target.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::{
    sync::mpsc,
    task::unconstrained,
    time::{sleep, timeout},
};

use crate::{BenchTarget, Job, Measurement, Plan, Sample, Stopwatch};

const SAMPLE_TIMEOUT: Duration = Duration::from_secs(180);

/// Takes one sample, and checks that every message arrived.
pub async fn measure<S: BenchTarget>(plan: Plan) -> Result<Sample> {
    let (target, job) = (Arc::new(S::open(&plan).await?), Job::new(plan));
    let sample = timeout(SAMPLE_TIMEOUT, run(&target, &job)).await;
    let sample = sample.unwrap_or_else(|_| {
        job.sample().and(Err(anyhow!("the target did not stop within {SAMPLE_TIMEOUT:?}")))
    });
    if let Some(target) = Arc::into_inner(target) {
        target.close().await?;
    }
    sample
}

async fn run<S: BenchTarget>(target: &Arc<S>, job: &Arc<Job>) -> Result<Sample> {
    let Plan { load, in_flight, timed, .. } = job.plan;
    let send = || load.send(in_flight, |order| target.send(order));
    let serve = || {
        let (target, job) = (Arc::clone(target), Arc::clone(job));
        tokio::spawn(async move { target.serve(job).await }).map(|served| served?)
    };
    match timed {
        Measurement::Send => {
            let stopwatch = Stopwatch::start()?;
            send().await?;
            let sample = stopwatch.rate(load.messages)?;
            serve().await?;
            job.sample().map(|_| sample)
        }
        Measurement::Drain => {
            send().await?;
            serve().await?;
            job.sample()
        }
        Measurement::EndToEnd => {
            let sending = async {
                job.wait_until_ready().await;
                job.start();
                send().await
            };
            tokio::try_join!(serve(), sending)?;
            job.sample()
        }
        Measurement::Latency(per_second) => {
            let ((), started_at) =
                tokio::try_join!(serve(), send_at_rate(&**target, job, per_second))?;
            // The first third warms up.
            let arrivals = job.arrivals.iter().enumerate().skip(load.messages / 3);
            let latencies = arrivals.map(|(number, arrival)| {
                Some(*arrival.get()? - due_time(started_at, per_second, number))
            });
            Ok(job.sample()?.with_latencies(
                latencies.collect::<Option<_>>().context("a message has no arrival time")?,
            ))
        }
    }
}

/// Sends each order at its due time, regardless of unconfirmed sends. Returns the first due time.
async fn send_at_rate(target: &impl BenchTarget, job: &Job, per_second: usize) -> Result<Instant> {
    job.wait_until_ready().await;
    // A Kafka group forms after its members have subscribed.
    sleep(Duration::from_millis(500)).await;
    let (load, started_at) = (job.plan.load, Instant::now());
    let (due_sender, mut due_receiver) = mpsc::unbounded_channel();
    // tokio's timers fire up to a millisecond late, which would dominate a fast target's latency.
    thread::spawn(move || {
        for number in 0..load.messages {
            thread::sleep(
                due_time(started_at, per_second, number).saturating_duration_since(Instant::now()),
            );
            let _ = due_sender.send(number);
        }
    });
    // Once its cooperative budget is exhausted, the task would poll every unconfirmed send again
    // for each few that it starts.
    let send = |number| unconstrained(target.send(load.order(number)));
    let sends = stream::poll_fn(|cx| due_receiver.poll_recv(cx)).map(send);
    sends.buffer_unordered(usize::MAX).try_collect::<()>().await?;
    Ok(started_at)
}

/// Returns the due time of message `number`, rounded down to a millisecond.
fn due_time(started_at: Instant, per_second: usize, number: usize) -> Instant {
    started_at + Duration::from_millis((number * 1000 / per_second) as u64)
}
