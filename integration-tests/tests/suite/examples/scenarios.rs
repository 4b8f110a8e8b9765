//! Transport-independent scenarios that each broker's tests run against the examples.

use std::process::Command;

use super::{artifacts::find_artifact, process::Process};
use crate::servers::{build_python_command, get_python_program_path};

#[derive(serde::Serialize, serde::Deserialize, surebus::Message)]
#[message(name = "billing.charge-card")]
pub struct ChargeCard {
    pub order_id: String,
    pub amount_cents: u64,
    pub card: String,
}

/// Starts the example `name` on the transport that `url` names.
pub async fn start_example(name: &'static str, url: &str) -> Process {
    let binary = tokio::task::spawn_blocking(move || find_artifact(name)).await.unwrap();
    Process::start(Command::new(binary).env("BUS_URL", url))
}

/// Starts the `billing` example, and waits until it is consuming.
pub async fn start_billing(url: &str) -> Process {
    let service = start_example("billing", url).await;
    service.wait_for_line("ready").await;
    service
}

/// Runs `python/<script>`, asserts that it succeeds, and returns its stdout lines.
pub async fn run_python_client(script: &str, args: &[&str]) -> Vec<String> {
    let mut command = tokio::task::spawn_blocking(build_python_command).await.unwrap();
    Process::start(command.arg("-B").arg(get_python_program_path(script)).args(args))
        .wait_for_success()
        .await
}

/// Runs each finite example twice. The second run starts with the broker state of the first.
pub async fn run_examples_twice(url: &str) {
    let cases = [
        ("orders", "All four orders were placed."),
        ("protection", "All 150 receipts were sent, and none was parked."),
        ("ordering", "Every account was posted in order."),
        ("foreign", "Every format was read."),
        ("request", "Each request ended as it should."),
    ];
    let run_twice = async |(name, last_line)| {
        for _ in 0..2 {
            let lines = start_example(name, url).await.wait_for_success().await;
            assert_eq!(lines.last().unwrap(), last_line);
        }
    };
    futures_util::future::join_all(cases.map(run_twice)).await;
}

/// Runs `billing_scenario.py` through `script` against the service, and then sends it SIGTERM.
pub async fn run_billing_scenario(url: &str, script: &str, args: &[&str]) {
    let service = start_billing(url).await;
    let mut expected = run_python_client(script, args).await;
    service.terminate();
    let mut printed = service.wait_for_success().await;
    assert_eq!(printed.remove(0), "ready");
    expected.sort();
    printed.sort();
    assert!(!expected.is_empty());
    assert_eq!(printed, expected);
}
