//! The outbox on `memory://`, where a handler's failure is recorded on the row.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use surebus::{MemoryStore, Reason, prelude::*};
use surebus_integration_tests::assert_contains_all;
use tokio::time::sleep;

use super::fixtures::{MINUTE, commit_jobs, create_outbox};
use crate::stores::fixtures::Job;

type EventLog = Arc<Mutex<Vec<String>>>;

fn count_events(log: &EventLog, event: &str) -> usize {
    log.lock().iter().filter(|logged| *logged == event).count()
}

/// Starts a bus on `memory://` whose handler `invalid` fails permanently, and whose handler `flaky`
/// fails `flaky_failures` times. Each invocation and each fault is logged.
async fn start_failing_bus(outbox: &Outbox, flaky_failures: usize) -> (Bus, EventLog) {
    let invalid = async |_: Job, ctx: Context<EventLog>| {
        ctx.state().lock().push("invalid".into());
        Err(HandlerError::permanent("no such account"))
    };
    let flaky = move |_: Job, ctx: Context<EventLog>| async move {
        ctx.state().lock().push("flaky".into());
        if count_events(ctx.state(), "flaky") <= flaky_failures {
            Err("busy".into())
        } else {
            Ok(())
        }
    };
    let log_fault = async |fault: Fault<Job>, ctx: Context<EventLog>| {
        let describe = |failure: &surebus::Failure| match failure.reason {
            Reason::Permanent => format!("permanent fault of {}", failure.handler),
            _ => format!("fault of {}", failure.handler),
        };
        ctx.state().lock().extend(fault.failures.iter().map(describe));
        Ok(())
    };
    let log = EventLog::default();
    let main = Endpoint::new("main")
        .handler(Handler::new("invalid", invalid))
        .handler(Handler::new("flaky", flaky));
    let alerts = Endpoint::new("alerts").handler(Handler::new("log", log_fault));
    let builder = Bus::builder().state(Arc::clone(&log)).outbox(outbox.clone());
    (builder.endpoint(main).endpoint(alerts).connect("memory://").await.unwrap(), log)
}

#[tokio::test(start_paused = true)]
async fn in_memory_a_permanent_error_makes_the_row_dead_immediately_with_a_fault() {
    let store = MemoryStore::new();
    let outbox = create_outbox(&store, 5);
    let (bus, log) = start_failing_bus(&outbox, 0).await;
    commit_jobs(&bus, &store, "main", &[0], SendOptions::new()).await;
    sleep(Duration::from_secs(1)).await;
    assert_eq!(outbox.status().await.unwrap().dead, 1);
    assert_contains_all(&outbox.dead().await.unwrap()[0].error, &["invalid: no such account"]);
    assert_eq!(*log.lock(), ["invalid", "flaky", "permanent fault of invalid"]);
    assert_eq!(bus.faults("main").count().await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn in_memory_a_permanent_error_leaves_other_handlers_their_attempts() {
    // The second bus has a handler that consumes all three attempts.
    for (flaky_failures, flaky_faults) in [(2, 0), (3, 1)] {
        let store = MemoryStore::new();
        let outbox = create_outbox(&store, 3);
        let (bus, log) = start_failing_bus(&outbox, flaky_failures).await;
        commit_jobs(&bus, &store, "main", &[0], SendOptions::new()).await;
        sleep(MINUTE).await;
        let events = ["invalid", "permanent fault of invalid", "flaky", "fault of flaky"];
        assert_eq!(events.map(|event| count_events(&log, event)), [1, 1, 3, flaky_faults]);
        let dead = outbox.dead().await.unwrap().remove(0);
        assert_contains_all(&dead.error, &["invalid: no such account"]);

        outbox.retry(&[dead.number]).await.unwrap();
        sleep(MINUTE).await;
        let expected = [2, 2, 3 + flaky_faults, flaky_faults];
        assert_eq!(events.map(|event| count_events(&log, event)), expected);
    }
}
