//! Code that the short examples share.

use std::{error::Error, process::ExitCode, time::Duration};

pub type ExampleResult<T = ()> = Result<T, Box<dyn Error>>;

/// Runs `example` on the transport in `BUS_URL`, and fails unless it succeeds within 60 seconds.
pub async fn run(example: impl AsyncFnOnce(&str) -> ExampleResult) -> ExitCode {
    let url = std::env::var("BUS_URL").unwrap_or_else(|_| "memory://".into());
    let result = tokio::time::timeout(Duration::from_secs(60), example(&url)).await;
    match result.unwrap_or_else(|_| Err("the example timed out after 60s".into())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
