//! A blob is deleted only on request, and never while a message needs it.

use std::time::Duration;

use surebus::{Schedule, store::BlobStore};

use super::prelude::*;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Ages every blob by two days, sweeps with a retention of one, and counts the remaining bodies.
async fn count_bodies_after_retention(blobs: &RecordingBlobStore) -> usize {
    blobs.age(2 * DAY);
    blobs.claim_check().retention(DAY).sweep().await.unwrap();
    blobs.bodies().len()
}

fn deleting_claim_check(blobs: &RecordingBlobStore) -> ClaimCheck {
    blobs.claim_check().delete_after_consume()
}

pub async fn delete_after_consume_deletes_only_the_blob_of_a_completed_send(test: &TestContext) {
    let (blobs, calls, latch) =
        (RecordingBlobStore::default(), Calls::<Job>::new(), Latch::default());
    let endpoint =
        main_endpoint([calls.succeeding_handler("a"), calls.blocking_handler("b", &latch)]);
    let bus = test.start_with_claim_check(deleting_claim_check(&blobs), endpoint).await;
    let other = Endpoint::new(OTHER).handler(calls.succeeding_handler("c"));
    let retaining_bus = test.start_with_claim_check(blobs.claim_check(), other).await;
    bus.publish(&large_job(1)).await.unwrap();
    bus.send(OTHER, &large_job(2)).await.unwrap();
    let kept = blobs.bodies();
    bus.send(MAIN, &large_job(3)).await.unwrap();

    calls.wait_for_count(6).await;
    retaining_bus.shutdown().await.unwrap();
    // This marker reaches both handlers after `a` has finished the large jobs, while `b` still blocks.
    bus.send(MAIN, &job(4)).await.unwrap();
    calls.wait_for_count(8).await;
    assert_eq!(blobs.bodies().len(), 3);

    latch.open();
    wait_until("the deletion", || blobs.bodies().len() < 3).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(blobs.bodies(), kept);
}

pub async fn a_duplicate_of_a_consumed_message_is_completed_and_not_parked(test: &TestContext) {
    let (blobs, calls, transport) =
        (RecordingBlobStore::default(), Calls::<Job>::new(), test.new_transport());
    let builder = Bus::builder().claim_check(deleting_claim_check(&blobs));
    let bus = test
        .start_bus_on(
            &transport,
            builder.endpoint(main_endpoint([calls.succeeding_handler("work")])),
        )
        .await;
    let bus = bus.unwrap();
    bus.send(MAIN, &large_job(1)).await.unwrap();
    wait_until("the deletion", || blobs.bodies().is_empty()).await;

    let reference = &transport.attempted_sends("job")[0].envelope;
    test.send_raw(reference).await;
    wait_until("the duplicate", || bus.counters().duplicates == 1).await;

    // A consumed marker from another endpoint does not show that this endpoint handled the message.
    blobs.put(&blobs.keys()[0], OTHER.into()).await.unwrap();
    test.send_raw(reference).await;
    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    assert_eq!((parked.reason(), calls.len()), (Reason::ClaimMissing, 1));
}

pub async fn a_blob_that_two_copies_share_outlives_the_first_to_complete(test: &TestContext) {
    let (blobs, calls, fixed) =
        (RecordingBlobStore::default(), Calls::<Job>::new(), Latch::default());
    let redelivered = calls.sync_handler("again", |_, ctx| fail_if(ctx.redeliveries() == 0));
    let redelivered = redelivered.redelivery(Redelivery::fixed(1, Duration::from_secs(1)));
    let endpoint = main_endpoint([redelivered, calls.handler_failing_until("parks", &fixed)]);
    let bus = test.start_with_claim_check(deleting_claim_check(&blobs), endpoint).await;
    bus.send(MAIN, &large_job(1)).await.unwrap();
    calls.wait_for_count(3).await;
    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    blobs.wait_for_pin_count(1).await;
    assert_eq!(parked.header("surebus-claim-owner").unwrap_or_default(), "");
    let key = parked.claim_check().unwrap().to_owned();
    count_bodies_after_retention(&blobs).await;

    fixed.open();
    bus.errors(MAIN).replay(&Filter::all()).await.unwrap();
    let last = calls.wait_for_count(4).await.remove(3);
    assert_eq!((last.handler.as_str(), last.message), ("parks", large_job(1)));
    blobs.wait_for_pin_count(0).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert!(blobs.bodies().contains(&key));
    assert_eq!(count_bodies_after_retention(&blobs).await, 0);
}

pub async fn a_delete_that_fails_is_counted_and_fails_no_message(test: &TestContext) {
    let (blobs, calls) = (RecordingBlobStore::default(), Calls::<Job>::new());
    blobs.refuse("delete");
    let bus = test
        .start_with_claim_check(
            deleting_claim_check(&blobs),
            main_endpoint([calls.succeeding_handler("work")]),
        )
        .await;
    bus.send(MAIN, &large_job(1)).await.unwrap();
    wait_until("`blobs_left`", || bus.counters().blobs_left == 1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!((calls.len(), blobs.bodies().len()), (1, 1));
    assert_contains_all(test.logs(), &["injected refusal of delete"]);
}

pub async fn a_blob_outlives_its_retention_until_each_parked_copy_is_handled_or_purged(
    test: &TestContext,
) {
    let (blobs, calls, fixed) =
        (RecordingBlobStore::default(), Calls::<Job>::new(), Latch::default());
    let other = Endpoint::new(OTHER).handler(calls.failing_handler("work"));
    let builder = Bus::builder().claim_check(blobs.claim_check()).endpoint(other);
    let bus = test
        .start_bus(builder.endpoint(main_endpoint([calls.handler_failing_until("work", &fixed)])))
        .await;
    let bus = bus.unwrap();
    bus.publish(&large_job(1)).await.unwrap();
    test.wait_for_count(QueueKind::Error, 1).await;
    wait_for_value("the other's errors", 1, async || bus.errors(OTHER).count().await.unwrap())
        .await;
    assert_eq!(blobs.pins().len(), 2);

    assert_eq!(bus.errors(OTHER).purge(&Filter::all()).await.unwrap(), 1);
    assert_eq!(blobs.pins().len(), 1);
    let (key, previous_pins) = (blobs.calls("put").remove(0), blobs.pins());
    bus.errors(MAIN).replay(&Filter::all()).await.unwrap();
    wait_until("the pin to be replaced", || {
        blobs.pins().len() == 1 && blobs.pins() != previous_pins
    })
    .await;
    test.wait_for_count(QueueKind::Error, 1).await;
    test.wait_for_count(QueueKind::Fault, 2).await;
    count_bodies_after_retention(&blobs).await;
    assert!(blobs.bodies().contains(&key));

    fixed.open();
    bus.errors(MAIN).replay(&Filter::all()).await.unwrap();
    blobs.wait_for_pin_count(0).await;
    assert_eq!(calls.wait_for_count(4).await[3].message, large_job(1));
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(count_bodies_after_retention(&blobs).await, 0);
}

/// Starts a bus with two blobs: one of a skipped message, and one that no message needs.
async fn start_with_skipped_message(test: &TestContext) -> (Bus, RecordingBlobStore) {
    let blobs = RecordingBlobStore::default();
    let endpoint = main_endpoint([Calls::<Note>::new().succeeding_handler("work")]);
    let bus = test.start_with_claim_check(blobs.claim_check(), endpoint).await;
    bus.send(MAIN, &large_job(1)).await.unwrap();
    test.wait_for_count(QueueKind::Skipped, 1).await;
    bus.publish(&large_job(2)).await.unwrap();
    (bus, blobs)
}

fn long_delay_options() -> SendOptions {
    SendOptions::new().delay(Duration::from_secs(3000))
}

pub async fn the_blob_of_a_skipped_message_outlives_the_retention(test: &TestContext) {
    let (_bus, blobs) = start_with_skipped_message(test).await;
    assert_eq!(count_bodies_after_retention(&blobs).await, 1);
}

pub async fn the_blob_of_a_delayed_send_outlives_the_retention(test: &TestContext) {
    let (bus, blobs) = start_with_skipped_message(test).await;
    bus.send_with(MAIN, &large_job(3), long_delay_options()).await.unwrap();
    assert_eq!(count_bodies_after_retention(&blobs).await, 2);
}

pub async fn the_blob_of_a_delayed_publish_outlives_the_retention(test: &TestContext) {
    let (bus, blobs) = start_with_skipped_message(test).await;
    bus.publish_with(&large_job(3), long_delay_options()).await.unwrap();
    assert_eq!(count_bodies_after_retention(&blobs).await, 2);
}

pub async fn the_blob_of_a_cancelled_send_is_kept_for_one_more_retention(test: &TestContext) {
    let (bus, blobs) = start_with_skipped_message(test).await;
    assert_eq!(count_bodies_after_retention(&blobs).await, 1);
    let expected = (blobs.bodies(), blobs.pins().len());
    let schedule = bus.schedule_send(MAIN, &large_job(3), long_delay_options()).await.unwrap();
    let stored = serde_json::to_string(&schedule).unwrap();
    bus.cancel(&serde_json::from_str::<Schedule>(&stored).unwrap()).await.unwrap();
    // The blob remains, because the message may have been delivered before the cancellation.
    assert_eq!(count_bodies_after_retention(&blobs).await, 2);

    let short_retention = blobs.claim_check().retention(Duration::from_secs(1));
    let sweep = async || {
        short_retention.sweep().await.unwrap();
        (blobs.bodies(), blobs.pins().len())
    };
    wait_for_value("the remaining bodies and pin count", expected, sweep).await;
}

pub async fn a_bus_with_a_retention_sweeps_automatically_and_keeps_unrelated_keys(
    test: &TestContext,
) {
    let blobs = RecordingBlobStore::default();
    let unrelated_keys = ["claim-checks/notes.txt", "claim-checks/pins/mine", "other/file.bin"];
    for key in unrelated_keys {
        blobs.put(key, "kept".into()).await.unwrap();
    }
    let consumed_marker = "claim-checks/consumed/0198c2de-5d0f-4c4b-9f0e-3b1c6a0e8f21";
    blobs.put(consumed_marker, MAIN.into()).await.unwrap();
    let claim_check = blobs.claim_check().retention(Duration::from_secs(1));
    let bus = test.start_bus(Bus::builder().claim_check(claim_check)).await.unwrap();
    bus.publish(&large_job(1)).await.unwrap();
    wait_for_value("the keys", unrelated_keys.map(String::from).into(), async || blobs.keys())
        .await;
    wait_until("`blobs_swept`", || bus.counters().blobs_swept == 1).await;
}
