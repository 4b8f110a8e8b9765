//! The lifetime of librdkafka's clients and threads, up to the exit of the process.
//!
//! Every librdkafka thread holds OpenSSL state, even without TLS. If `OPENSSL_cleanup` runs at exit
//! while such a thread ends, both free that state.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use surebus::prelude::*;
use surebus_integration_tests::wait_until;
use tokio::sync::mpsc;

use super::fixture::{Job, get_shared_broker, start_bus};
use crate::{
    examples::{Process, find_artifact},
    servers::kafka::USER,
};

/// If these environment variables are set, a test below runs as its own child process.
const CHILD_MODE: &str = "SUREBUS_TEST_CHILD_MODE";
const CHILD_URL: &str = "SUREBUS_TEST_CHILD_URL";
const CHILD_ENDPOINT: &str = "SUREBUS_TEST_CHILD_ENDPOINT";

/// How long the transport waits for its threads as it closes.
const JOIN_TIMEOUT: Duration = Duration::from_millis(1500);

const ROUND_COUNT: &str = "SUREBUS_TEST_KAFKA_ROUNDS";
const DEFAULT_ROUND_COUNT: usize = 12;

/// Starts a bus, and waits until it has handled a message that it sent.
async fn send_and_consume(url: &str, endpoint_name: &str) -> Bus {
    let (job_sender, mut job_receiver) = mpsc::unbounded_channel();
    let handler = Handler::new("work", move |job: Job, _: Context| {
        let outcome = job_sender.send(job.number);
        async move { Ok(outcome?) }
    });
    let builder = Bus::builder().endpoint(Endpoint::new(endpoint_name).handler(handler));
    // On an overloaded host, the first attempt to provision can time out.
    let (bus, number) = (start_bus(builder.start_offline(), url).await.unwrap(), fastrand::u32(..));
    assert!(bus.ready().await);
    bus.send(endpoint_name, &Job { number }).await.unwrap();
    while job_receiver.recv().await.unwrap() != number {}
    bus
}

/// The names of this process's threads that belong to librdkafka, rdkafka or the transport.
fn list_client_threads() -> Vec<String> {
    const PF_EXITING: u32 = 4;
    let prefixes = ["rdk:", "admin client", "kafka-"];
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| {
        let stat = fs::read_to_string(task.path().join("stat")).ok()?;
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        // Linux lists a thread for a moment after it has been joined.
        let flags: u32 = fields.split(' ').nth(6)?.parse().ok()?;
        (flags & PF_EXITING == 0).then(|| name.to_owned())
    });
    names.filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix))).collect()
}

/// Runs the child's part and returns `true`, if this process is a child.
async fn run_if_child() -> bool {
    let Ok(mode) = env::var(CHILD_MODE) else { return false };
    let (url, endpoint_name) = (env::var(CHILD_URL).unwrap(), env::var(CHILD_ENDPOINT).unwrap());
    if mode == "failed-connect" {
        start_bus(Bus::builder(), &url).await.unwrap_err();
    } else {
        let bus = send_and_consume(&url, &endpoint_name).await;
        match mode.as_str() {
            "shutdown" => bus.shutdown().await.unwrap(),
            "drop" => drop(bus),
            "exit" => {
                println!("\nchild finished");
                std::process::exit(0);
            }
            "list-threads" => {
                assert_eq!(bus.errors(&endpoint_name).count().await.unwrap(), 0);
                assert!(!list_client_threads().is_empty());
                let started_at = Instant::now();
                bus.shutdown().await.unwrap();
                let (timed_out, names) =
                    (started_at.elapsed() >= JOIN_TIMEOUT, list_client_threads());
                assert!(names.is_empty() || timed_out, "still running: {names:?}");
                // Even on a host so loaded that the wait timed out, every client thread must exit.
                wait_until("the last thread", || list_client_threads().is_empty()).await;
            }
            other => panic!("{CHILD_MODE}={other} is not a mode"),
        }
    }
    println!("\nchild finished");
    true
}

fn build_child_command(mode: &str, url: &str, endpoint_name: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "kafka::lifecycle::repeated_rounds"]);
    command.env(CHILD_MODE, mode).env(CHILD_URL, url).env(CHILD_ENDPOINT, endpoint_name);
    command
}

/// Runs `command`, and returns its output as the error unless it succeeds and writes `expected`.
async fn run_process(command: &mut Command, expected: &[&str]) -> Result<(), String> {
    let mut process = Process::start(command);
    let (status, output) = (process.wait_for_exit().await, process.output());
    let succeeded = status.success() && expected.iter().all(|text| output.contains(text));
    succeeded.then_some(()).ok_or_else(|| format!("{status}\n{output}"))
}

fn generate_endpoint_name() -> String {
    format!("e{:08x}", fastrand::u32(..))
}

fn compile_library(c_source: &str, output_directory: &Path) -> PathBuf {
    let [source, library] = ["preload.c", "preload.so"].map(|name| output_directory.join(name));
    fs::write(&source, c_source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).arg("-lcrypto");
    assert!(compiler.status().unwrap().success());
    library
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn no_exit_handler_frees_openssl_state_however_a_program_ends() {
    let (broker, directory) = (get_shared_broker().await, tempfile::tempdir().unwrap());
    let probe = compile_library(include_str!("exit_probe.c"), directory.path());
    let url = format!("{}?partitions=1", broker.url());
    let wrong_password_url = format!("kafka://{USER}:wrong@127.0.0.1:{}", broker.sasl_port());
    let endpoint_name = generate_endpoint_name();
    let mut cli = Command::new(find_artifact("bin/surebus"));
    cli.env("BUS_URL", &url).args(["errors", "list", &endpoint_name]);

    let mut failures = Vec::new();
    let intact = "OpenSSL is intact at exit";
    for (mode, url, endpoint_name) in [
        ("shutdown", &url, endpoint_name.clone()),
        ("drop", &url, generate_endpoint_name()),
        ("exit", &url, generate_endpoint_name()),
        ("failed-connect", &wrong_password_url, endpoint_name.clone()),
    ] {
        let mut child = build_child_command(mode, url, &endpoint_name);
        child.env("LD_PRELOAD", &probe);
        let outcome = run_process(&mut child, &["child finished", intact]).await;
        failures.extend(outcome.err().map(|output| format!("{mode}: {output}")));
    }
    let outcome = run_process(cli.env("LD_PRELOAD", &probe), &[intact]).await;
    failures.extend(outcome.err().map(|output| format!("CLI: {output}")));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// This protects a program in which other code has already registered OpenSSL's exit handler.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn shutdown_returns_after_every_client_thread_has_ended() {
    let url = format!("{}?partitions=1", get_shared_broker().await.url());
    let mut child = build_child_command("list-threads", &url, &generate_endpoint_name());
    run_process(&mut child, &["child finished"]).await.unwrap_or_else(|output| panic!("{output}"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka: run scripts/test"]
async fn repeated_rounds_of_connect_send_consume_shutdown_and_exit_keep_the_heap_intact() {
    if run_if_child().await {
        return;
    }
    let round_count =
        env::var(ROUND_COUNT).map_or(DEFAULT_ROUND_COUNT, |count| count.parse().unwrap());
    let (url, next_round) =
        (format!("{}?partitions=1", get_shared_broker().await.url()), AtomicUsize::new(0));
    let directory = tempfile::tempdir().unwrap();
    let slow_exit = compile_library(include_str!("slow_exit.c"), directory.path());
    let run_rounds = async |_| {
        let mut child = build_child_command("shutdown", &url, &generate_endpoint_name());
        // glibc checks each block as it is freed, and overwrites it.
        child.env("LD_PRELOAD", format!("libc_malloc_debug.so.0 {}", slow_exit.display()));
        child.env("MALLOC_CHECK_", "3").env("MALLOC_PERTURB_", "165");
        let mut failures = Vec::new();
        while next_round.fetch_add(1, Ordering::Relaxed) < round_count {
            failures.extend(run_process(&mut child, &["child finished"]).await.err());
        }
        failures
    };
    let concurrency = (round_count / 100).clamp(4, 12);
    let failures = join_all((0..concurrency).map(run_rounds)).await.concat();
    let failure_count = failures.len();
    assert_eq!(failure_count, 0, "of {round_count} rounds:\n{}", failures.join("\n"));
}
