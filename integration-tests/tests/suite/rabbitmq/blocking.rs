//! Heartbeats and acknowledgements continue while the application's runtime is blocked.

use std::time::Duration;

use surebus::{Endpoint, transport::Prefetch};

use super::fixture::{Fixture, Note, build_notes};
use crate::servers::Proxy;

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_handler_that_blocks_the_runtime_past_the_heartbeat_timeout_runs_once() {
    let mut fixture = Fixture::new().await;
    fixture.url = format!("{}?heartbeat=4", fixture.url);
    let handler = fixture.recording_handler(|_, _| {
        std::thread::sleep(Duration::from_secs(16));
        Ok(())
    });
    fixture.start_producer().await.send(&fixture.name, &Note(1)).await.unwrap();
    let bus = fixture.start_bus(Endpoint::new(&fixture.name).handler(handler)).await;
    fixture.wait_for_notes([1]).await;
    fixture.shutdown_and_assert_empty(bus).await;
    assert_eq!(fixture.received_notes(), [1]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_acknowledgement_reaches_the_broker_while_the_runtime_is_blocked() {
    let mut fixture = Fixture::new().await;
    fixture.start_producer().await.send_batch(&fixture.name, &build_notes(0..2)).await.unwrap();
    let proxy = Proxy::start(&fixture.url);
    fixture.url = proxy.url();
    let (transport, spec) = fixture.open_transport(&[]).await;
    let (mut receiver, mut batch) = (transport.open_receiver(&spec).await.unwrap(), Vec::new());
    receiver.resume(Prefetch::new(2)).await.unwrap();
    while batch.len() < 2 {
        receiver.next(&mut batch).await.unwrap();
    }

    assert!(batch.remove(0).complete());
    std::thread::sleep(Duration::from_secs(2));
    proxy.close_connections();
    assert_eq!(fixture.raw.wait_for_settled_count(&fixture.name).await, 1);
}
