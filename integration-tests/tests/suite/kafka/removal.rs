//! The removal of an endpoint that still has senders.

use std::{future::poll_fn, pin::Pin, task::Poll, time::Duration};

use surebus::{
    SendErrorKind, Severity,
    prelude::*,
    transport::{Provisioning, Transport},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};

use super::fixture::{Job, KafkaFixture, connect_transport};

/// Polls `future` once, so that a test can act between any two of its steps.
async fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    poll_fn(|context| Poll::Ready(Pin::new(&mut *future).poll(context))).await
}

async fn advance_until_fenced(fixture: &KafkaFixture, removal: &mut (impl Future + Unpin)) {
    while fixture.raw.fetch_overrides(&fixture.name).await["max.message.bytes"] != "1" {
        assert!(poll_once(removal).await.is_pending(), "the removal ended without a fence");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn no_send_is_confirmed_between_the_last_count_and_the_deletion() {
    let fixture = KafkaFixture::new("partitions=2").await;
    let (sender, transport) = (fixture.start_client().await, connect_transport(&fixture.url).await);
    let spec = fixture.spec();
    let mut removal = transport.admin().remove_if_empty(&spec);
    advance_until_fenced(&fixture, &mut removal).await;

    let delayed = SendOptions::new().delay(Duration::from_secs(60));
    sender.send_with(&fixture.name, &Job { number: 0 }, delayed).await.unwrap_err();
    let send_until_confirmed = async {
        while sender.send(&fixture.name, &Job { number: 1 }).await.is_err() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        is_removed = removal => assert!(is_removed.unwrap()),
        () = send_until_confirmed => panic!("a send was confirmed"),
    }
    assert_eq!(fixture.raw.fetch_partition_count(&fixture.name), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn an_endpoint_with_a_message_is_not_removed_and_keeps_its_settings() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let (sender, transport) = (fixture.start_client().await, connect_transport(&fixture.url).await);
    fixture
        .raw
        .alter_settings(&fixture.name, &[("max.message.bytes", "3000000"), ("flush.ms", "9000")])
        .await;
    let settings = fixture.raw.fetch_overrides(&fixture.name).await;
    fixture.send_jobs(&sender, 0..1).await;

    assert!(!transport.admin().remove_if_empty(&fixture.spec()).await.unwrap());
    assert_eq!(fixture.raw.fetch_overrides(&fixture.name).await, settings);
    // A broker reports a setting shortly before its logs enforce it.
    wait_for_value("a send", true, async || {
        sender.send(&fixture.name, &Job { number: 1 }).await.is_ok()
    })
    .await;
    assert_eq!(sender.waiting(&fixture.name).await.unwrap(), 2);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn provisioning_lifts_a_fence_that_doctor_shows_and_the_stalled_removal_deletes_nothing() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let (sender, transport) = (fixture.start_client().await, connect_transport(&fixture.url).await);
    let (spec, settings) = (fixture.spec(), fixture.raw.fetch_overrides(&fixture.name).await);
    let mut removal = transport.admin().remove_if_empty(&spec);
    advance_until_fenced(&fixture, &mut removal).await;

    let finding = sender.operator().diagnose(&fixture.topology()).await.unwrap().remove(0);
    assert_eq!(finding.severity, Severity::Problem);
    assert_contains_all(finding.text, &["fenced", "provision"]);
    let status = sender.operator().status(&fixture.name).await.unwrap();
    assert_contains_all(status.problems.concat(), &["fenced", "provision"]);
    let error = sender.send(&fixture.name, &Job { number: 9 }).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Unavailable, "{error}");

    transport.admin().provision(&fixture.topology(), Provisioning::Create).await.unwrap();
    assert_eq!(fixture.raw.fetch_overrides(&fixture.name).await, settings);
    assert!(!removal.await.is_ok_and(|is_removed| is_removed));
    fixture.send_jobs(&sender, 0..1).await;
    assert_eq!(sender.waiting(&fixture.name).await.unwrap(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_rerun_completes_a_removal_that_was_killed() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let (operator, transport) =
        (fixture.start_client().await, connect_transport(&fixture.url).await);
    advance_until_fenced(&fixture, &mut transport.admin().remove_if_empty(&fixture.spec())).await;

    operator.operator().remove(&fixture.name).await.unwrap();
    assert_eq!(fixture.raw.fetch_partition_count(&fixture.name), 0);
}
