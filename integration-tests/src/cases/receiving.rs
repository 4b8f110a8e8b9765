//! Consumers, and the `Receiver` contract.

use std::{collections::BTreeSet, time::Duration};

use surebus::transport::{Delivery, ErrorKind, Prefetch, Provisioning, Transport};

use super::prelude::*;

fn key_options(n: u32) -> SendOptions {
    SendOptions::new().key(n.to_string())
}

fn delivery_id(delivery: &Delivery) -> String {
    delivery.envelope().id.as_ref().unwrap().to_string()
}

fn complete_all(deliveries: Vec<Delivery>) -> Vec<String> {
    let ids = deliveries.iter().map(delivery_id).collect();
    assert!(deliveries.into_iter().all(Delivery::complete));
    ids
}

pub async fn instances_of_one_endpoint_share_its_messages(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let start_instance = async |name: &'static str| {
        let (seen, calls) = (Latch::default(), &calls);
        let seen_latch = seen.clone();
        let handler = calls.async_handler(name, move |_, _| {
            seen_latch.open();
            async {
                tokio::time::sleep(Duration::from_millis(2)).await;
                Ok(())
            }
        });
        (test.start_endpoint(main_endpoint([handler]).concurrency(1)).await, seen)
    };
    let ((first, one), (second, two)) = (start_instance("one").await, start_instance("two").await);
    let send = async |from: u32| {
        let batch: Vec<_> = (from..from + 24).map(job).collect();
        let ids = test.client.publish_batch_with(batch.iter().zip((from..).map(key_options))).await;
        let ids: BTreeSet<_> = ids.unwrap().into_iter().map(String::from).collect();
        let handled = || ids.is_subset(&calls.map_calls(|call| call.id).into_iter().collect());
        wait_until("a batch to be handled", handled).await;
    };
    // Until both instances have joined, a message may be handled twice.
    let both_have_handled = async || {
        send(0).await;
        one.is_open() && two.is_open()
    };
    wait_for_value("work for both instances", true, both_have_handled).await;
    send(100).await;

    second.shutdown().await.unwrap();
    test.shutdown_and_assert_counts(&first, 0, 0).await;
    assert!(calls.map_sorted(|call| call.message.n).into_iter().filter(|n| *n >= 100).eq(100..124));
}

pub async fn an_endpoint_reaches_its_concurrency_and_never_exceeds_it(test: &TestContext) {
    for (limit, is_explicit) in [(3, true), (32, false)] {
        let (calls, meter) = (Calls::<Job>::new(), ConcurrencyMeter::new());
        let endpoint = main_endpoint([meter.handler(&calls, "work")]);
        let bus = test
            .start_endpoint(if is_explicit { endpoint.concurrency(limit) } else { endpoint })
            .await;
        test.client.send_batch(MAIN, &jobs(40)).await.unwrap();
        meter.assert_limit(limit, 8).await;

        calls.wait_for_count(40).await;
        test.shutdown_and_assert_counts(&bus, 0, 0).await;
        assert_eq!(calls.len(), 40);
    }
}

pub async fn a_blocked_message_neither_blocks_later_ones_nor_is_completed_with_them(
    test: &TestContext,
) {
    let (calls, release) = (Calls::<Job>::new(), Latch::default());
    let endpoint = || {
        main_endpoint([
            calls.blocking_handler("work", &release),
            Calls::<Note>::new().failing_handler("read"),
        ])
    };
    let builder = Bus::builder()
        .endpoint(endpoint().concurrency(2))
        .drain_timeout(Duration::from_millis(250));
    let first = test.start_bus(builder).await.unwrap();
    test.client.send_with(MAIN, &job(0), key_options(0)).await.unwrap();
    calls.wait_for_count(1).await;
    test.client.send_batch_with(MAIN, vec![(&note(0), key_options(0)); 20]).await.unwrap();
    test.wait_for_count(QueueKind::Error, 20).await;
    test.shutdown_expecting_drain_timeout(&first).await;

    release.open();
    let _second = test.start_endpoint(endpoint()).await;
    calls.wait_for_count(2).await;
}

pub async fn a_dropped_delivery_is_delivered_again_with_the_correct_count(test: &TestContext) {
    let counts_deliveries = test.client.capabilities().has(Capability::DeliveryCounting);
    test.provision_peer(Peer::new(MAIN)).await;
    let sent = external_job("same", &[("tenant", "acme")]);
    test.send_raw(&sent).await;
    let mut receiver = RawReceiver::open(test, 1).await;
    drop(receiver.receive(1).await);
    let second_delivery = receiver.receive(1).await;
    assert_eq!(
        (second_delivery[0].prior_deliveries(), second_delivery[0].is_held()),
        (counts_deliveries.into(), true)
    );
    receiver.close(second_delivery).await;

    let mut receiver = RawReceiver::open(test, 1).await;
    let last = receiver.receive(1).await;
    // The second release occurred on a paused receiver, which a broker need not count.
    let expected = if counts_deliveries { 1..=2 } else { 0..=0 };
    assert!(expected.contains(&last[0].prior_deliveries()), "{:?}", last[0]);
    assert_copy(last[0].envelope(), &sent);
    complete_all(last);
    receiver.close(Vec::new()).await;
    test.wait_for_count(QueueKind::Input, 0).await;
}

pub async fn a_receiver_respects_its_prefetch_and_the_order_of_one_key(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    let sent =
        test.client.send_batch_with(MAIN, vec![(&job(0), key_options(0)); 40]).await.unwrap();
    test.wait_for_count(QueueKind::Input, 40).await;
    let (mut receiver, mut extra) = (RawReceiver::open(test, 3).await, Vec::new());
    let first = receiver.receive(3).await;
    // No barrier exists here or below: a receiver that is full or paused must deliver no marker either.
    tokio::select! {
        _ = receiver.inner.next(&mut extra) => panic!("{} deliveries over the prefetch limit", extra.len()),
        () = sleep_for_quiet_period() => {}
    }

    receiver.inner.pause(&mut extra).await.unwrap();
    let mut received = complete_all(first);
    tokio::select! {
        _ = receiver.inner.next(&mut extra) => {}
        () = sleep_for_quiet_period() => {}
    }
    assert_eq!(extra.len(), 0, "deliveries while paused");

    receiver.inner.resume(Prefetch::new(100)).await.unwrap();
    received.extend(complete_all(receiver.receive(37).await));
    receiver.close(Vec::new()).await;
    assert_eq!(received, Vec::from_iter(sent.into_iter().map(String::from)));
    test.wait_for_count(QueueKind::Input, 0).await;
}

pub async fn removing_an_endpoint_deletes_it_with_all_its_messages(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN).subscribes::<Job>()).await;
    for queue in [QueueKind::Input, QueueKind::Skipped] {
        test.send_raw_to(queue, &envelope(&job(0))).await;
    }
    let topology = test.topology();
    test.client_transport.admin().remove_topology(&topology).await.unwrap();
    let verify =
        async || test.client_transport.admin().provision(&topology, Provisioning::Verify).await;
    wait_for_value("a verification", Err(ErrorKind::Missing), async || {
        verify().await.map_err(|error| error.kind())
    })
    .await;

    test.provision_peer(Peer::new(MAIN)).await;
    test.wait_for_count(QueueKind::Input, 0).await;
    test.wait_for_count(QueueKind::Skipped, 0).await;
}
