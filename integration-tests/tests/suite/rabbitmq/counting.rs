//! Quorum queues that are busy or have no leader, which the broker reports as empty.

use std::time::Duration;

use surebus::{
    prelude::*,
    transport::{ErrorKind, QueueKind},
};
use surebus_integration_tests::assert_contains_all;
use tokio::time::timeout;

use super::{
    brokers::get_dedicated_broker,
    fixture::{Fixture, build_notes},
};

/// Evaluates the Erlang `code` in the broker, with `Server` bound to the process of `queue`.
async fn eval_on_queue(queue: &str, code: &str) {
    let code = format!("Server = {{list_to_atom(\"%2F_{queue}\"), node()}}, {code}.");
    get_dedicated_broker().await.run_ctl(&["eval", &code]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_busy_queue_is_not_counted_as_empty() {
    let mut fixture = Fixture::new().await;
    fixture.start_producer().await.send_batch(&fixture.name, &build_notes(0..3)).await.unwrap();
    // A count waits four times this, which outlasts a slow start of `rabbitmqctl`.
    fixture.url = format!("{}?connection_timeout=60s", fixture.url);
    let (transport, spec) = fixture.open_transport(&[]).await;
    let count_input = || transport.admin().count_messages(&spec.name, QueueKind::Input);
    // This also opens the connection for counts, so the next count reaches the queue immediately.
    assert_eq!(count_input().await.unwrap(), 3);

    eval_on_queue(&fixture.name, "sys:suspend(Server)").await;
    // The queue resumes only after the broker has reported it as empty during the count.
    let observe_then_resume = async {
        let mut reported_counts = Vec::new();
        for _ in 0..4 {
            let queue = fixture.raw.find_queue(&fixture.name).await;
            reported_counts.push(queue.map(|queue| queue.message_count()));
        }
        eval_on_queue(&fixture.name, "sys:resume(Server)").await;
        reported_counts
    };
    let (count, reported_counts) = tokio::join!(count_input(), observe_then_resume);
    assert_eq!(reported_counts, [Some(0); 4]);
    assert_eq!(count.unwrap(), 3);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_count_of_a_queue_that_stays_busy_is_unknown() {
    let fixture = Fixture::new().await;
    let (transport, spec) = fixture.open_transport(&[]).await;
    eval_on_queue(&fixture.name, "sys:suspend(Server)").await;
    let result = timeout(
        Duration::from_secs(30),
        transport.admin().count_messages(&spec.name, QueueKind::Input),
    )
    .await;
    eval_on_queue(&fixture.name, "sys:resume(Server)").await;
    let error = result.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unknown);
    assert_contains_all(error, &[&fixture.name, "busy"]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_queue_with_no_leader_is_neither_removed_nor_listed_as_empty() {
    let fixture = Fixture::new().await;
    let (failing_bus, bus) =
        (fixture.start_bus(fixture.failing_endpoint()).await, fixture.start_producer().await);
    bus.send_batch(&fixture.name, &build_notes(0..3)).await.unwrap();
    fixture.wait_for_parked(&bus, 3).await;
    failing_bus.shutdown().await.unwrap();

    let (transport, spec) = fixture.open_transport(&[]).await;
    eval_on_queue(&fixture.queue_name("error"), "ra:stop_server(quorum_queues, Server)").await;
    let count = |kind| transport.admin().count_messages(&spec.name, kind);
    let (errors, skipped) = tokio::join!(count(QueueKind::Error), count(QueueKind::Skipped));
    let error = errors.unwrap_err();
    assert_eq!((error.kind(), skipped.unwrap()), (ErrorKind::Unknown, 0));
    assert_contains_all(error, &[&fixture.queue_name("error"), "no leader"]);
    assert!(bus.operator().check_remove(&fixture.name).await.is_err());
    assert!(bus.operator().remove(&fixture.name).await.is_err());
    assert!(bus.errors(&fixture.name).browse(&Filter::all()).await.is_err());
    eval_on_queue(&fixture.queue_name("error"), "ra:restart_server(quorum_queues, Server)").await;
    fixture.wait_for_parked(&bus, 3).await;
}
