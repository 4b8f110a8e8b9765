//! The claim check is transparent to the application on every send and receive path.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use surebus::{
    Codec, Json, RequestError, SendErrorKind, Support, Translation,
    store::{BlobStore, MemoryStore},
    transport::ErrorKind,
};

use super::prelude::*;

pub async fn a_50_megabyte_body_is_delivered_parked_and_replayed_intact(test: &TestContext) {
    let (blobs, calls, fixed) =
        (RecordingBlobStore::default(), Calls::<Job>::new(), Latch::default());
    let handler = calls.handler_failing_until("work", &fixed);
    let bus =
        test.start_with_claim_check(ClaimCheck::new(blobs.clone()), main_endpoint([handler])).await;
    let text = String::from_iter((0..50_000).map(|n| format!("{n:05}").repeat(200)));
    let message = Job { n: 1, text };
    bus.send(MAIN, &message).await.unwrap();

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    assert_eq!(parked.header("surebus-claim-size"), Some("50000017"));
    fixed.open();
    assert_eq!(test.client.errors(MAIN).replay(&Filter::all()).await.unwrap(), 1);
    wait_until("the replay", || calls.len() == 2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert!(calls.all().iter().all(|call| call.message == message));
    assert_eq!((bus.counters().offloaded, blobs.bodies().len()), (1, 1));
}

pub async fn the_reference_message_and_the_blob_keys_are_frozen(test: &TestContext) {
    let (blobs, transport, fixed) =
        (RecordingBlobStore::default(), test.new_transport(), Latch::default());
    let claim_check = blobs.claim_check().threshold(16).delete_after_consume();
    let endpoint = main_endpoint([Calls::<Job>::new().handler_failing_until("work", &fixed)]);
    let bus =
        test.start_bus_on(&transport, Bus::builder().claim_check(claim_check).endpoint(endpoint));
    let bus = bus.await.unwrap();
    let options = SendOptions::new().id("first").header("tenant", "a");
    bus.send_with(MAIN, &job(7), options).await.unwrap();

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    let (key, pin) = (parked.claim_check().unwrap(), parked.header("surebus-claim-pin").unwrap());
    let blob = key.strip_prefix("claim-checks/").unwrap().strip_suffix(".bin").unwrap();
    for uuid in [blob, pin] {
        let shape = uuid.replace(|c| matches!(c, '0'..='9' | 'a'..='f'), "0");
        assert_eq!(shape, "00000000-0000-0000-0000-000000000000");
    }
    let headers = [
        ("x-claim-check", key),
        ("surebus-claim-size", "17"),
        (
            "surebus-claim-sha256",
            "3a8d3425b3d76311d9735707fe4ceeb843338f27b0f653b6c8d557498cf391a0",
        ),
        ("surebus-claim-owner", "main"),
        ("tenant", "a"),
    ];
    let expected = Envelope { body: key.to_owned().into(), ..external_job("first", &headers) };
    assert_eq!(*transport.attempted_sends("job")[0].envelope, expected);
    assert_copy(parked.envelope(), &expected);
    assert_eq!(blobs.get(key, 100).await.unwrap().unwrap(), r#"{"n":7,"text":""}"#);
    assert!(blobs.keys().contains(&format!("claim-checks/pins/{blob}.{pin}")));

    fixed.open();
    test.client.errors(MAIN).replay(&Filter::all()).await.unwrap();
    let consumed_marker = format!("claim-checks/consumed/{blob}");
    wait_for_value("the consumed marker", Some("main".into()), async || {
        blobs.get(&consumed_marker, 9).await.unwrap()
    })
    .await;
}

pub async fn a_body_is_stored_only_past_the_threshold_or_the_transports_limit(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let claim_check = blobs.claim_check().max_payload(3 * THRESHOLD);
    let bus = test
        .start_with_claim_check(claim_check, main_endpoint([calls.succeeding_handler("work")]))
        .await;
    for (bytes, blob_count) in [(THRESHOLD, 0), (THRESHOLD + 1, 1), (3 * THRESHOLD, 2)] {
        bus.send(MAIN, &Job::of_size(bytes)).await.unwrap();
        assert_eq!(
            (blobs.bodies().len(), bus.counters().offloaded),
            (blob_count, blob_count as u64)
        );
    }
    let refusal = bus.send(MAIN, &Job::of_size(3 * THRESHOLD + 1)).await.unwrap_err();
    assert_contains_all(refusal, &["refused", "limit of 6000 bytes"]);
    let forged = SendOptions::new().header("x-claim-check", "mine");
    assert_contains_all(
        bus.send_with(MAIN, &job(0), forged).await.unwrap_err(),
        &["x-claim-check"],
    );

    let mut limited_transport = test.new_transport();
    limited_transport.capabilities.limits.body_bytes = 100;
    let sender =
        test.start_bus_on(&limited_transport, Bus::builder().claim_check(blobs.claim_check()));
    sender.await.unwrap().send(MAIN, &Job::of_size(101)).await.unwrap();
    assert_eq!(blobs.bodies().len(), 3);
    for call in calls.wait_for_count(4).await {
        assert!(call.headers.keys().all(|name| !name.contains("claim")), "{:?}", call.headers);
    }
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn batches_publishes_and_handlers_carry_large_bodies(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let handler = calls.sync_handler("work", |job, ctx| match job.n {
        4 | 6 => ctx.send(MAIN, &large_job(job.n + 1)).map(drop),
        _ => Ok(()),
    });
    let bus = test.start_with_claim_check(blobs.claim_check(), main_endpoint([handler])).await;

    bus.send_batch(MAIN, &[large_job(0), large_job(1)]).await.unwrap();
    bus.publish_batch(&[large_job(2)]).await.unwrap();
    bus.publish(&large_job(3)).await.unwrap();
    bus.send(MAIN, &large_job(4)).await.unwrap();
    bus.dispatch(&large_job(6)).await.unwrap();

    calls.wait_for_count(8).await;
    blobs.wait_for_pin_count(0).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), Vec::from_iter(0..8));
    assert!(calls.all().iter().all(|call| call.message == large_job(call.message.n)));
    assert_eq!(blobs.bodies().len(), 7, "one for each message except the dispatched one");
}

pub async fn delays_and_redeliveries_carry_large_bodies(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let handler = calls.sync_handler("work", |_, ctx| fail_if(ctx.redeliveries() == 0));
    let handler = handler.redelivery(Redelivery::fixed(1, MIN_DELAY));
    let bus = test.start_with_claim_check(blobs.claim_check(), main_endpoint([handler])).await;
    bus.send_with(MAIN, &large_job(0), SendOptions::new().delay(MIN_DELAY)).await.unwrap();

    calls.wait_for_count(2).await;
    blobs.wait_for_pin_count(0).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert!(calls.map_calls(|call| call.message) == [large_job(0), large_job(0)]);
    assert_eq!(blobs.bodies().len(), 1);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "echo", response = Job)]
struct Echo(Job);

pub async fn requests_replies_and_faults_carry_large_bodies(test: &TestContext) {
    let (blobs, faults) = (RecordingBlobStore::default(), Calls::<Fault<Echo>>::new());
    let echo = async |Echo(job), _: Context| fail_if(job.n == 13).map(|()| job);
    let endpoint =
        main_endpoint([Handler::responder("echo", echo), faults.succeeding_handler("watch")]);
    let bus = test.start_with_claim_check(blobs.claim_check(), endpoint).await;
    let send_request = async |bus: &Bus, job| {
        bus.request_with(MAIN, &Echo(job), SendOptions::new(), Duration::from_secs(70)).await
    };
    assert_eq!(send_request(&bus, large_job(1)).await.unwrap(), large_job(1));
    assert_eq!(blobs.bodies().len(), 2);
    assert_contains_all(
        send_request(&test.client, large_job(2)).await.unwrap_err(),
        &["this bus has none"],
    );

    let failing = Some(Echo(large_job(13)));
    let Err(RequestError::Fault(returned)) = send_request(&bus, large_job(13)).await else {
        panic!("no fault")
    };
    let [stored] = test.wait_for_parked(QueueKind::Fault).await;
    let stored = bus.with_body(&stored).await.unwrap().decode::<Fault<Echo>>().unwrap();
    let published = faults.wait_for_count(1).await.remove(0).message;
    for fault in [*returned, stored, published] {
        assert_eq!(fault.message, failing);
    }
}

pub async fn an_outbox_row_holds_the_body_until_the_relay_stores_it(test: &TestContext) {
    let (blobs, calls, store) =
        (RecordingBlobStore::default(), Calls::<Job>::new(), MemoryStore::new());
    let mut limited_transport = test.new_transport();
    limited_transport.capabilities.limits.body_bytes = THRESHOLD;
    let builder = Bus::builder().claim_check(blobs.claim_check().delete_after_consume());
    let builder = builder.outbox(Outbox::new("shop", store.clone()));
    let bus = test.start_bus_on(
        &limited_transport,
        builder.endpoint(main_endpoint([calls.succeeding_handler("work")])),
    );
    let bus = bus.await.unwrap();

    let mut transaction = store.begin();
    bus.within(&store, &mut transaction).send(MAIN, &large_job(1)).await.unwrap();
    if bus.capabilities().scheduled_publish == Support::Emulated {
        let delayed_options = SendOptions::new().delay(Duration::from_secs(3600));
        bus.publish_with(&large_job(2), delayed_options).await.unwrap();
    }
    assert_eq!(blobs.calls("put"), [""; 0]);
    transaction.commit();
    assert_eq!(calls.wait_for_count(1).await[0].message, large_job(1));
    wait_until("the deletion", || blobs.bodies().is_empty()).await;
    assert_eq!(bus.counters().offloaded, 1);
}

pub async fn a_body_is_read_once_for_all_siblings_and_not_at_all_for_a_duplicate(
    test: &TestContext,
) {
    let (blobs, calls, transport) =
        (RecordingBlobStore::default(), Calls::<Job>::new(), test.new_transport());
    let flaky = calls
        .sync_handler("b", |_, ctx| fail_if(ctx.attempt() == 1))
        .retry(Retry::fixed(2, MIN_DELAY));
    let builder = Bus::builder().claim_check(blobs.claim_check());
    let builder = builder.inbox(Inbox::new(MemoryStore::new()));
    let endpoint = main_endpoint([calls.succeeding_handler("a"), flaky]).concurrency(1);
    let bus = test.start_bus_on(&transport, builder.endpoint(endpoint)).await.unwrap();
    bus.send(MAIN, &large_job(1)).await.unwrap();
    calls.wait_for_count(3).await;

    test.send_raw(&transport.attempted_sends("job")[0].envelope).await;
    wait_until("the duplicate", || bus.counters().duplicates == 1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!((calls.len(), blobs.calls("get")), (3, blobs.bodies()));
}

pub async fn large_and_small_messages_of_one_key_keep_their_order(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let endpoint =
        main_endpoint([calls.succeeding_handler("work")]).ordered(Ordered::ParkAndContinue);
    let bus =
        test.start_with_claim_check(blobs.claim_check().delete_after_consume(), endpoint).await;
    let sent = Vec::from_iter((0..10).map(|n| if n % 2 == 0 { large_job(n) } else { job(n) }));
    let keyed = sent.iter().map(|job| (job, SendOptions::new().key("one")));
    bus.send_batch_with(MAIN, keyed).await.unwrap();
    calls.wait_for_count(10).await;
    wait_until("the deletions", || blobs.bodies().is_empty()).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert!(calls.map_calls(|call| call.message) == sent);
}

pub async fn a_translate_hook_receives_the_body_and_not_the_reference(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let unwrap_echo = |received: &Envelope| {
        let Echo(job) = Json::decode(&received.body, None)?;
        Ok(Translation::new().message_type("job").body(Json::encode(&large_job(job.n + 1))?))
    };
    let endpoint = main_endpoint([calls.succeeding_handler("work")]).translate(unwrap_echo);
    let bus =
        test.start_with_claim_check(blobs.claim_check().delete_after_consume(), endpoint).await;
    bus.send(MAIN, &Echo(large_job(1))).await.unwrap();
    assert_eq!(calls.wait_for_count(1).await[0].message, large_job(2));
    wait_until("the deletion", || blobs.bodies().is_empty()).await;
}

pub async fn a_resend_uploads_nothing_again(test: &TestContext) {
    let (blobs, calls, transport) =
        (RecordingBlobStore::default(), Calls::<Job>::new(), test.new_transport());
    let mut send_count = 0;
    transport.on_send(move |_| {
        send_count += 1;
        if send_count % 4 == 0 {
            SendBehavior::Forward
        } else {
            SendBehavior::Fail(ErrorKind::Unknown)
        }
    });
    let handler = calls.sync_handler("work", |job, ctx| match job.n {
        1 => ctx.send(MAIN, &large_job(2)).map(drop),
        _ => Ok(()),
    });
    let builder =
        Bus::builder().claim_check(blobs.claim_check()).endpoint(main_endpoint([handler]));
    let bus = test.start_bus_on(&transport, builder).await.unwrap();
    while bus.send_with(MAIN, &large_job(1), SendOptions::new().id("same")).await.is_err() {}

    assert_eq!(calls.wait_for_count(2).await[1].message, large_job(2));
    assert_eq!((transport.attempted_sends("job").len(), blobs.calls("put").len()), (8, 2));

    transport.on_send(|_| SendBehavior::Forward);
    let refusal = bus.send("nowhere", &large_job(3)).await.unwrap_err();
    assert_eq!((refusal.kind(), blobs.bodies().len()), (SendErrorKind::Refused, 2));
}
