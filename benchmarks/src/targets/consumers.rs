//! Runs the consumer tasks of a raw client.

use anyhow::{Result, bail};
use harness::Job;
use tokio::task::JoinSet;

/// Runs `consumers` until `job` is done. Fails if one exits earlier.
pub(super) async fn run_until_done(job: &Job, mut consumers: JoinSet<Result<()>>) -> Result<()> {
    job.mark_ready();
    tokio::select! {
        () = job.wait_until_done() => consumers.shutdown().await,
        Some(result) = consumers.join_next() => bail!("a consumer ended: {:?}", result?),
    }
    Ok(())
}
