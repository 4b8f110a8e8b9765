//! Sends that race with the removal of their endpoint.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use futures_util::future::join_all;
use surebus::{
    prelude::*,
    transport::{EndpointSpec, Envelope, ErrorKind, Name, Outgoing, QueueKind, Route, SendOutcome},
};
use surebus_integration_tests::wait_until;
use tokio::time::sleep;

use super::{
    fixture::{Fixture, Note},
    sending::scan_message_ids,
};
use crate::servers::Proxy;

/// The sends start when the last delay queue has been deleted, which is after every first count.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn no_send_that_is_confirmed_during_a_removal_is_lost() {
    let fixture = Fixture::new().await;
    let ((remover, spec), (sender, _)) =
        (fixture.open_transport(&[]).await, fixture.open_transport(&[]).await);
    let route = Route::Endpoint(spec.name.clone(), QueueKind::Input);
    let is_finished = AtomicBool::new(false);
    let removal = async {
        let is_removed = remover.admin().remove_if_empty(&spec).await.unwrap();
        is_finished.store(true, Ordering::Relaxed);
        is_removed
    };
    let sends = async {
        while fixture.raw.find_queue(&fixture.queue_name("delay_86400s")).await.is_some() {}
        let mut confirmations = Vec::new();
        while !is_finished.load(Ordering::Relaxed) {
            let id = confirmations.len().to_string();
            let envelope = Envelope { id: Some(id.as_str().into()), ..Envelope::default() };
            confirmations.push(sender.send(&Outgoing::new(route.clone(), envelope)).await.unwrap());
            sleep(Duration::from_millis(1)).await;
        }
        join_all(confirmations).await
    };
    let (is_removed, results) = tokio::join!(removal, sends);

    let stored = if is_removed { [].into() } else { scan_message_ids(&*sender, &spec.name).await };
    let lost_count = results
        .iter()
        .enumerate()
        .filter(|(id, result)| result.is_ok() && !stored.contains(id))
        .count();
    assert_eq!(lost_count, 0, "of {} sends", results.len());
    if !is_removed {
        assert_eq!(sender.admin().count_delayed(&spec.name).await.unwrap(), 0);
        let result = sender.send(&Outgoing::new(route, Envelope::default())).await.unwrap().await;
        assert_eq!(result.unwrap(), SendOutcome::Stored);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_publish_between_the_last_count_and_the_deletion_is_kept() {
    // The class id, the method id and the reserved field of AMQP's `queue.delete`.
    const QUEUE_DELETE: &[u8] = &[0, 50, 0, 40, 0, 0];
    let mut fixture = Fixture::new().await;
    let topic = format!("{}.topic", fixture.name);
    let (sender, spec) = fixture.open_transport(&[&topic]).await;
    let proxy = Proxy::start(&fixture.url);
    fixture.url = proxy.url();
    let (remover, _) = fixture.open_transport(&[]).await;
    let envelope = Envelope { id: Some("7".into()), ..Envelope::default() };
    let message = Outgoing::new(Route::Topic(Name::new(&topic).unwrap()), envelope);

    proxy.set_black_hole_trigger(
        &[QUEUE_DELETE, &[fixture.name.len() as u8], fixture.name.as_bytes()].concat(),
    );
    let publish = async {
        wait_until("the deletion of the queue", || proxy.is_black_hole()).await;
        let result = sender.send(&message).await.unwrap().await;
        proxy.set_black_hole(false);
        assert_eq!(result.unwrap(), SendOutcome::Stored);
    };
    let (is_removed, ()) = tokio::join!(remover.admin().remove_if_empty(&spec), publish);
    assert!(!is_removed.unwrap());
    assert_eq!(scan_message_ids(&*sender, &spec.name).await, [7].into());
    assert_eq!(sender.send(&message).await.unwrap().await.unwrap(), SendOutcome::Stored);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn an_ordered_endpoint_is_removed_only_when_it_has_no_unsettled_delivery() {
    let fixture = Fixture::new().await;
    let (transport, spec) = {
        fixture
            .start_bus(fixture.succeeding_endpoint().ordered(Ordered::HoldKey))
            .await
            .shutdown()
            .await
            .unwrap();
        let transport = surebus::transport_for(&fixture.url).unwrap();
        transport.connect().await.unwrap();
        let name = Name::new(&fixture.name).unwrap();
        (transport, EndpointSpec::new(name, [].into(), true))
    };
    fixture.block_handlers(true);
    let bus = fixture.start_bus(fixture.succeeding_endpoint().ordered(Ordered::HoldKey)).await;
    bus.send_with(&fixture.name, &Note(0), SendOptions::new().key("a")).await.unwrap();
    fixture.wait_for_notes([0]).await;
    assert!(!transport.admin().remove_if_empty(&spec).await.unwrap());
    fixture.block_handlers(false);
    fixture.shutdown_and_assert_empty(bus).await;

    assert_eq!(transport.admin().count_messages(&spec.name, QueueKind::Input).await.unwrap(), 0);
    assert!(transport.admin().remove_if_empty(&spec).await.unwrap());
    let message = Outgoing::new(Route::Endpoint(spec.name, QueueKind::Input), Envelope::default());
    let error = transport.send(&message).await.unwrap().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Missing);
}
