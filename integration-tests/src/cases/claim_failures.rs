//! Invalid references, corrupt blobs and outages of the claim check's store.

use std::time::Duration;

use surebus::{Flow, SendErrorKind, store::BlobStore};

use super::prelude::*;

pub async fn a_missing_oversize_or_altered_blob_parks_with_that_reason_until_restored(
    test: &TestContext,
) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let sender = Bus::builder().claim_check(blobs.claim_check()).peer(Peer::new(MAIN));
    let sender = test.start_bus(sender).await.unwrap();
    let body = |n| envelope(&large_job(n)).body;
    let corruptions = [
        (None, Reason::ClaimMissing),
        (Some(body(0)), Reason::ClaimAltered),
        (Some(body(2).slice(1..)), Reason::ClaimAltered),
        (Some([&body(3)[..], b" "].concat().into()), Reason::ClaimOversize),
    ];
    for (n, (blob, _)) in (0..).zip(&corruptions) {
        sender.send_with(MAIN, &large_job(n), SendOptions::new().id(n.to_string())).await.unwrap();
        let key = blobs.calls("put").pop().unwrap();
        match blob {
            Some(blob) => blobs.put(&key, blob.clone()).await.unwrap(),
            None => blobs.delete(&key).await.unwrap(),
        }
    }
    let options = SendOptions::new().id("4");
    sender.send_with(MAIN, &Job::of_size(3 * THRESHOLD + 1), options).await.unwrap();
    let endpoint =
        main_endpoint([with_retry_and_redelivery(test, calls.succeeding_handler("work"))]);
    let bus =
        test.start_with_claim_check(blobs.claim_check().max_payload(3 * THRESHOLD), endpoint).await;

    let mut parked = test.wait_for_parked::<5>(QueueKind::Error).await;
    parked.sort_by_key(|message| message.id().cloned());
    let reasons = corruptions.map(|(_, reason)| reason).into_iter().chain([Reason::ClaimOversize]);
    for (parked, reason) in parked.iter().zip(reasons) {
        assert_eq!((parked.reason(), parked.attempts()), (reason, Some(0)));
        assert_contains_all(parked.error().unwrap(), &[parked.claim_check().unwrap()]);
        assert_eq!(bus.with_body(parked).await.unwrap_err().reason(), Some(reason));
    }
    assert!(!blobs.calls("get").iter().any(|key| Some(&**key) == parked[4].claim_check()));
    for fault in test.wait_for_parked::<5>(QueueKind::Fault).await {
        assert_eq!(fault.decode::<Fault<Job>>().unwrap().message, None);
    }
    assert_eq!(calls.len(), 0);

    for (n, parked) in (0..4).zip(&parked) {
        blobs.put(parked.claim_check().unwrap(), body(n)).await.unwrap();
    }
    bus.errors(MAIN).replay(&Filter::all()).await.unwrap();
    calls.wait_for_count(4).await;
    test.wait_for_count(QueueKind::Fault, 6).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
}

pub async fn an_invalid_reference_is_parked_and_never_reaches_the_store(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let claim_check = blobs.claim_check().delete_after_consume();
    let bus = test
        .start_with_claim_check(claim_check, main_endpoint([calls.succeeding_handler("work")]))
        .await;
    let uuid = "0198c2de-5d0f-4c4b-9f0e-3b1c6a0e8f21";
    let references = [
        String::new(),
        "../secret".into(),
        "/claim-checks/secret.bin".into(),
        format!("claim-checks/../{uuid}.bin"),
        format!("claim-checks/{uuid}.bin/../../secret"),
        format!("claim-checks/{uuid}.bin?versionId=1"),
        format!("claim-checks/{}.bin", uuid.to_uppercase()),
        format!("claim-checks/{}.bin", uuid.replace('-', "")),
        format!("claim-checks/pins/{uuid}.{uuid}"),
        format!("s3://other/claim-checks/{uuid}.bin"),
    ];
    let (valid, digest) = (format!("claim-checks/{uuid}.bin"), "0".repeat(64));
    let invalid_keys = references.iter().map(|key| (&**key, "17", &*digest));
    let invalid_metadata =
        [(&*valid, "-1", &*digest), (&valid, "99999999999999999999", &digest), (&valid, "17", "")];
    for (n, (key, size, digest)) in invalid_keys.chain(invalid_metadata).enumerate() {
        let headers = [
            ("x-claim-check", key),
            ("surebus-claim-size", size),
            ("surebus-claim-sha256", digest),
            ("surebus-claim-owner", MAIN),
            ("surebus-claim-pin", "../../secret"),
        ];
        test.send_raw(&external_job(&n.to_string(), &headers)).await;
    }

    for parked in test.wait_for_parked::<13>(QueueKind::Error).await {
        assert_eq!(parked.reason(), Reason::ClaimInvalid, "{:?}", parked.id());
    }
    test.shutdown_and_assert_counts(&bus, 13, 0).await;
    assert_eq!((calls.len(), blobs.calls("get"), blobs.calls("delete")), (0, vec![], vec![]));
    let pins = format!("claim-checks/pins/{uuid}.");
    assert!(blobs.calls("put").iter().all(|key| key.starts_with(&pins) && !key.contains("secret")));
}

pub async fn a_bus_without_a_claim_check_parks_a_reference_for_a_later_replay(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let bus_without_claim_check = test
        .start_endpoint(main_endpoint([with_retry_and_redelivery(
            test,
            calls.succeeding_handler("work"),
        )]))
        .await;
    let sender = test.start_bus(Bus::builder().claim_check(blobs.claim_check())).await.unwrap();
    sender.send(MAIN, &large_job(1)).await.unwrap();
    let options = SendOptions::new().header("x-claim-check", "the application's own");
    bus_without_claim_check.send_with(MAIN, &job(2), options).await.unwrap();

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    assert_eq!(
        calls.wait_for_count(1).await[0].header("x-claim-check"),
        Some("the application's own")
    );
    test.shutdown_and_assert_counts(&bus_without_claim_check, 1, 0).await;
    assert_eq!(parked.reason(), Reason::NoClaimCheck);
    assert_contains_all(parked.error().unwrap(), &["BusBuilder::claim_check"]);
    assert_eq!(sender.with_body(&parked).await.unwrap().decode::<Job>().unwrap(), large_job(1));

    let bus = test
        .start_with_claim_check(
            blobs.claim_check(),
            main_endpoint([calls.succeeding_handler("work")]),
        )
        .await;
    test.client.errors(MAIN).replay(&Filter::all()).await.unwrap();
    assert_eq!(calls.wait_for_count(2).await[1].message, large_job(1));
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn a_store_outage_pauses_the_endpoint_and_uses_no_attempt(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let sender = Bus::builder().claim_check(blobs.claim_check()).peer(Peer::new(MAIN));
    test.start_bus(sender).await.unwrap().send(MAIN, &large_job(1)).await.unwrap();
    blobs.set_down(true);
    let bus = test
        .start_with_claim_check(
            blobs.claim_check(),
            main_endpoint([calls.succeeding_handler("work")]),
        )
        .await;

    wait_until("a probe", || blobs.calls("get").len() >= 2).await;
    let health = bus.health();
    assert!(health.is_live() && health.endpoints[0].flow != Flow::Open);
    assert_contains_all(health.endpoints[0].tripped_by.as_ref().unwrap(), &["claim check", "down"]);
    blobs.set_down(false);
    let call = calls.wait_for_count(1).await.remove(0);
    assert_eq!((call.message, call.attempt, call.redeliveries), (large_job(1), 1, 0));
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn no_reference_is_sent_before_its_body_is_stored(test: &TestContext) {
    let (blobs, transport) = (RecordingBlobStore::default(), test.new_transport());
    let builder = || Bus::builder().claim_check(blobs.claim_check()).peer(Peer::new(MAIN));
    let short_timeout_bus = builder().send_timeout(Duration::from_millis(50));
    let short_timeout_bus = test.start_bus_on(&transport, short_timeout_bus).await.unwrap();
    blobs.refuse("put");
    assert_eq!(
        short_timeout_bus.send(MAIN, &large_job(1)).await.unwrap_err().kind(),
        SendErrorKind::Refused
    );
    blobs.refuse("");
    blobs.set_down(true);
    let outage = short_timeout_bus.send(MAIN, &large_job(1)).await.unwrap_err();
    assert_eq!(
        (outage.kind(), transport.attempted_sends("job").len()),
        (SendErrorKind::Unavailable, 0)
    );

    let (default_timeout_bus, put_count) =
        (test.start_bus(builder()).await.unwrap(), blobs.calls("put").len());
    let end_outage = async {
        wait_until("an upload attempt", || blobs.calls("put").len() > put_count).await;
        blobs.set_down(false);
    };
    let message = large_job(1);
    tokio::join!(default_timeout_bus.send(MAIN, &message), end_outage).0.unwrap();
    test.wait_for_count(QueueKind::Input, 1).await;
}

pub async fn a_reference_is_not_parked_before_its_blob_is_pinned(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    let failing_blobs = blobs.clone();
    let handler = calls.sync_handler("work", move |_, _| {
        failing_blobs.set_down(true);
        fail_if(true)
    });
    let bus = test.start_with_claim_check(blobs.claim_check(), main_endpoint([handler])).await;
    bus.send(MAIN, &large_job(1)).await.unwrap();

    let problem = || bus.health().endpoints[0].problem.clone();
    wait_until("the problem", || problem().is_some_and(|text| text.contains("cannot pin"))).await;
    test.wait_for_count(QueueKind::Error, 0).await;
    blobs.set_down(false);
    test.wait_for_count(QueueKind::Error, 1).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_eq!((calls.len(), blobs.pins().len()), (1, 1));
}
