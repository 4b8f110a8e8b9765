//! Guarantees about a whole process. Each test runs this test binary again as a child process.

use std::{env, process::Command, time::Duration};

use surebus::{Reason, prelude::*};
use surebus_integration_tests::{wait_for_value, wait_until};

use super::fixture::{Fixture, Note, build_notes, decode_numbers};
use crate::{examples::Process, servers::Proxy};

const CHILD_ENV_VAR: &str = "SUREBUS_TEST_CHILD";

/// Runs only the current test in a child process, where [`connect_inherited_fixture`] returns the
/// endpoint of `fixture`.
fn spawn_child_test(fixture: &Fixture) -> Process {
    let test = std::thread::current().name().unwrap().to_owned();
    // Disable core files, since the child may abort.
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -c 0 && exec \"$0\" \"$@\""]).arg(env::current_exe().unwrap());
    command.args([&test, "--exact", "--ignored", "--nocapture"]);
    Process::start(command.env(CHILD_ENV_VAR, format!("{} {}", fixture.name, fixture.url)))
}

async fn connect_inherited_fixture() -> Option<Fixture> {
    let value = env::var(CHILD_ENV_VAR).ok()?;
    let (name, url) = value.split_once(' ').unwrap();
    let mut fixture = Fixture::connect(url.into()).await;
    fixture.name = name.into();
    Some(fixture)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_message_that_aborts_the_process_is_parked_and_the_others_are_handled() {
    const POISON: u32 = 10;
    if let Some(fixture) = connect_inherited_fixture().await {
        let handler = Handler::new("note", |Note(number), _: Context<()>| async move {
            // The delays ensure that other handlers are running, with unsettled deliveries, at each
            // abort.
            tokio::time::sleep(Duration::from_millis(if number == POISON { 5 } else { 30 })).await;
            if number == POISON {
                std::process::abort();
            }
            println!("\nhandled {number}");
            Ok(())
        });
        let bus = fixture.start_bus(Endpoint::new(&fixture.name).handler(handler)).await;
        fixture.wait_for_parked(&bus, 1).await;
        wait_for_value("the waiting", 0, async || bus.waiting(&fixture.name).await.unwrap()).await;
        return bus.shutdown().await.unwrap();
    }

    let fixture = Fixture::new().await;
    let bus = fixture.start_producer().await;
    bus.send_batch(&fixture.name, &build_notes(0..50)).await.unwrap();
    let (mut crash_count, mut handled) = (0, Vec::new());
    loop {
        let mut service = spawn_child_test(&fixture);
        let status = service.wait_for_exit().await;
        handled.extend(service.lines());
        assert!(
            status.code().is_none_or(|code| code == 0) && crash_count < 20,
            "{}",
            service.output()
        );
        crash_count += u32::from(!status.success());
        fixture.raw.wait_for_settled_count(&fixture.name).await;
        if status.success() && bus.waiting(&fixture.name).await.unwrap() == 0 {
            break;
        }
    }
    let parked = fixture.wait_for_parked(&bus, 1).await;
    assert_eq!((decode_numbers(&parked), parked[0].reason()), (vec![POISON], Reason::Crashed));
    for number in (0..50).filter(|number| *number != POISON) {
        assert!(handled.contains(&format!("handled {number}")), "{number} was never handled");
    }
    assert!((3..=6).contains(&crash_count), "the process crashed {crash_count} times");
}

/// Returns the number of lapin's connection threads, and the number of tokio tasks.
#[cfg(target_os = "linux")]
fn count_threads_and_tasks() -> (usize, usize) {
    let name = |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm")).ok();
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    (threads.filter(|name| name.starts_with("lapin")).count(), tasks)
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn reconnections_and_finished_buses_leave_no_thread_socket_or_task() {
    let Some(fixture) = connect_inherited_fixture().await else {
        let lines = spawn_child_test(&Fixture::new().await).wait_for_success().await;
        return assert!(lines.iter().any(|line| line.contains("1 passed")));
    };
    let count_open_files = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = count_threads_and_tasks();
    assert_eq!(before.0, 1, "the fixture's connection has a thread");
    // A connection's heartbeat task ends only when it next wakes.
    let settings = "?heartbeat=4&connection_timeout=4s";
    // The first connection that closes starts a reactor of lapin's, which lives as long as the
    // process.
    drop(Bus::builder().connect(&(fixture.url.clone() + settings)).await.unwrap());
    wait_for_value("the thread and task counts", before, async || count_threads_and_tasks()).await;
    let open_files_before = count_open_files();

    let proxy = Proxy::start(&fixture.url);
    let url = proxy.url() + settings;
    let start_bus = async || {
        let bus =
            Bus::builder().endpoint(fixture.succeeding_endpoint()).connect(&url).await.unwrap();
        bus.send(&fixture.name, &Note(1)).await.unwrap();
        bus.errors(&fixture.name).browse(&Filter::all()).await.unwrap();
        bus
    };

    for round in 0..10 {
        let bus = start_bus().await;
        proxy.close_connections();
        wait_for_value("a send", true, async || bus.send(&fixture.name, &Note(2)).await.is_ok())
            .await;
        wait_until("readiness", || bus.health().is_ready()).await;
        if round % 2 == 0 {
            bus.shutdown().await.unwrap();
        }
    }
    wait_for_value("the thread and task counts", before, async || count_threads_and_tasks()).await;

    // An unresponsive broker must not cause a leak either.
    let bus = Bus::builder()
        .drain_timeout(Duration::from_millis(100))
        .endpoint(fixture.succeeding_endpoint());
    let bus = bus.connect(&url).await.unwrap();
    proxy.set_black_hole(true);
    let (_, connect_result) = tokio::join!(bus.shutdown(), Bus::builder().connect(&url));
    connect_result.unwrap_err();
    drop(bus);
    wait_for_value("the thread and task counts", before, async || count_threads_and_tasks()).await;
    drop(proxy);
    wait_for_value("the open files", open_files_before, async || count_open_files()).await;
}
