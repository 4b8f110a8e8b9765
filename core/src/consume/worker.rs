//! A task that takes one job at a time from the work queue, and processes it.

use std::{sync::Arc, time::Duration};

use tokio::{
    task::{coop::consume_budget, yield_now},
    time::Instant,
};

use super::process::Processor;
use crate::{flow::IsolationLock, transport::QueueKind};

/// After a job that is shorter than this, handing the next one to another thread costs more than it saves.
const YIELD_THRESHOLD: Duration = Duration::from_micros(100);

/// Runs until the work queue is closed.
pub(super) async fn run_worker(processor: Arc<Processor>, isolation: Arc<IsolationLock>) {
    let mut was_last_job_short = false;
    while processor.flow.work_queue.wait_for_work().await {
        while !process_ready_jobs(&processor, &isolation, &mut was_last_job_short).await {
            yield_now().await;
        }
    }
}

/// Processes jobs until none can start. Returns `false` if it stopped earlier, for a suspect.
async fn process_ready_jobs(
    processor: &Processor,
    isolation: &IsolationLock,
    was_last_job_short: &mut bool,
) -> bool {
    let Processor { config, flow, settler, .. } = processor;
    let _shared_lock = isolation.acquire_shared().await;
    let mut now = Instant::now();
    while !isolation.is_exclusive_requested() {
        let Some((job, permit)) = flow.work_queue.pop() else { return true };
        // tokio keeps the worker that `pop` woke on this thread until this task yields, so handlers that
        // compute instead of waiting would otherwise share one core.
        if *was_last_job_short {
            consume_budget().await;
        } else {
            yield_now().await;
            now = Instant::now();
        }
        let can_finish_in_time =
            config.latest_start_time(job.received_at).is_none_or(|latest| now <= latest);
        if can_finish_in_time && job.delivery.is_held() && !flow.blocks_attempt(permit.is_probe) {
            processor.process(job, QueueKind::Input, permit.is_probe, now).await;
        } else {
            Box::pin(settler.release(job.delivery, QueueKind::Input)).await;
        }
        flow.work_queue.finish(permit);
        let started_at = std::mem::replace(&mut now, Instant::now());
        *was_last_job_short = now - started_at < YIELD_THRESHOLD;
    }
    false
}
