//! The contract tests of [`InboxStore`].

use std::time::Duration;

use futures_util::future::join_all;
use surebus::{
    store::{InboxKey, InboxStore, Lease, LeaseOutcome},
    transport::BackgroundRuntime,
};

use super::fixtures::{
    LONG_DURATION, SHORT_DURATION, acquire_lease, build_key, build_lease, build_response,
    fetch_response, sleep_past_short_duration,
};

#[track_caller]
fn assert_busy(outcome: LeaseOutcome) {
    assert!(
        matches!(outcome, LeaseOutcome::Busy(duration) if duration > LONG_DURATION / 2 && duration <= LONG_DURATION),
        "{outcome:?}"
    );
}

pub async fn a_key_is_acquired_then_busy_then_done(store: &impl InboxStore) {
    store.verify_schema().await.unwrap();
    assert_eq!(acquire_lease(store, "busy", i64::MIN, LONG_DURATION).await, LeaseOutcome::Acquired);
    assert_eq!(acquire_lease(store, "done", i64::MAX, LONG_DURATION).await, LeaseOutcome::Acquired);
    store.mark_done(&[build_key("done"), build_key("unleased")], LONG_DURATION).await.unwrap();

    let leases = ["busy", "done", "new", "unleased"].map(|id| build_lease(id, i64::MAX));
    let outcomes = store.acquire_leases(&leases, LONG_DURATION).await.unwrap();
    assert_busy(outcomes[0]);
    assert_eq!(outcomes[1..], [LeaseOutcome::Done, LeaseOutcome::Acquired, LeaseOutcome::Done]);
}

pub async fn a_lease_expires_unless_its_owner_renews_it(store: &impl InboxStore) {
    acquire_lease(store, "expired", 1, SHORT_DURATION).await;
    acquire_lease(store, "renewed", 1, Duration::from_secs(60)).await;
    assert_eq!(acquire_lease(store, "renewed", 1, LONG_DURATION).await, LeaseOutcome::Acquired);
    sleep_past_short_duration().await;
    assert_busy(acquire_lease(store, "renewed", 2, LONG_DURATION).await);
    assert_eq!(acquire_lease(store, "expired", 2, LONG_DURATION).await, LeaseOutcome::Acquired);
    assert_busy(acquire_lease(store, "expired", 1, LONG_DURATION).await);
}

pub async fn only_the_owner_releases_a_lease_and_done_records_are_kept(store: &impl InboxStore) {
    store
        .acquire_leases(
            &[build_lease("a", 1), build_lease("b", 1), build_lease("c", 1)],
            LONG_DURATION,
        )
        .await
        .unwrap();
    store.mark_done(&[build_key("c")], LONG_DURATION).await.unwrap();
    store
        .release_leases(&[build_lease("a", 1), build_lease("b", 2), build_lease("c", 1)])
        .await
        .unwrap();
    assert_eq!(acquire_lease(store, "a", 3, LONG_DURATION).await, LeaseOutcome::Acquired);
    assert_busy(acquire_lease(store, "b", 3, LONG_DURATION).await);
    assert_eq!(acquire_lease(store, "c", 3, LONG_DURATION).await, LeaseOutcome::Done);
}

pub async fn keys_that_differ_in_any_way_are_different(store: &impl InboxStore) {
    let long_prefix = "é".repeat(surebus::store::MAX_KEY_BYTES / 2 - 1);
    let (long_a, long_b) = (format!("{long_prefix}aa"), format!("{long_prefix}ab"));
    let ids = [
        "id",
        "ID",
        "id ",
        " id",
        "i d",
        "id\n",
        "\u{feff}id",
        "\u{e9}",
        "e\u{301}",
        "1",
        "01",
        "1.0",
        "null",
        "%",
        "'); --",
        "\"",
        "\\u0031",
        "[1]",
        "😀",
        &long_a,
        &long_b,
    ];
    let similar_keys =
        [("a", "b.c", "id"), ("a.b", "c", "id"), ("other", "work", "id"), ("main", "Work", "id")]
            .map(|(endpoint, handler, id)| InboxKey {
                endpoint: endpoint.into(),
                handler: handler.into(),
                message_id: id.into(),
            });
    for key in ids.map(build_key).into_iter().chain(similar_keys) {
        let leases = [Lease { key: key.clone(), owner: 1 }];
        assert_eq!(
            store.acquire_leases(&leases, LONG_DURATION).await.unwrap(),
            [LeaseOutcome::Acquired],
            "{key:?}"
        );
        store.mark_done(std::slice::from_ref(&key), LONG_DURATION).await.unwrap();
        assert_eq!(
            store.acquire_leases(&leases, LONG_DURATION).await.unwrap(),
            [LeaseOutcome::Done],
            "{key:?}"
        );
    }
}

pub async fn one_of_many_concurrent_owners_acquires_a_lease(store: &impl InboxStore) {
    let acquire_all = async |owner| {
        let leases: Vec<_> = (100..200).map(|n| build_lease(&n.to_string(), owner)).collect();
        store.acquire_leases(&leases, LONG_DURATION).await.unwrap()
    };
    let outcomes = join_all((0..8).map(acquire_all)).await;
    for index in 0..100 {
        assert_eq!(
            outcomes.iter().filter(|outcomes| outcomes[index] == LeaseOutcome::Acquired).count(),
            1
        );
        assert!(outcomes.iter().all(|outcomes| outcomes[index] != LeaseOutcome::Done));
    }
}

pub async fn a_purge_deletes_only_expired_records_up_to_its_limit(store: &impl InboxStore) {
    store.mark_done(&[build_key("a"), build_key("b")], SHORT_DURATION).await.unwrap();
    store.mark_done(&[build_key("kept")], LONG_DURATION).await.unwrap();
    acquire_lease(store, "expired", 1, SHORT_DURATION).await;
    acquire_lease(store, "running", 1, LONG_DURATION).await;
    sleep_past_short_duration().await;
    for expected_count in [2, 1, 0] {
        assert_eq!(store.purge_expired(2).await.unwrap(), expected_count);
    }
    assert_eq!(acquire_lease(store, "a", 2, LONG_DURATION).await, LeaseOutcome::Acquired);
    assert_eq!(acquire_lease(store, "kept", 2, LONG_DURATION).await, LeaseOutcome::Done);
    assert_busy(acquire_lease(store, "running", 2, LONG_DURATION).await);
}

pub async fn each_response_is_stored_with_its_own_record(store: &impl InboxStore) {
    let mut responses: Vec<_> =
        (100..=255u8).map(|n| build_response(&n.to_string(), [0, n].repeat(n.into()))).collect();
    responses.push(build_response("large", vec![0xff; 1 << 20]));
    acquire_lease(store, "100", 1, LONG_DURATION).await;
    store.mark_done_with_responses(&responses, LONG_DURATION).await.unwrap();
    store.mark_done(&[build_key("plain")], LONG_DURATION).await.unwrap();

    for response in &responses {
        let id = response.key.message_id.as_str();
        assert!(fetch_response(store, id).await.as_ref() == Some(&response.bytes), "{id}");
        assert_eq!(acquire_lease(store, id, 2, LONG_DURATION).await, LeaseOutcome::Done);
    }
    let other_keys = [
        InboxKey { handler: "other".into(), ..build_key("100") },
        build_key("missing"),
        build_key("plain"),
        InboxKey { endpoint: "other".into(), ..build_key("100") },
    ];
    assert_eq!(store.fetch_response(&other_keys).await.unwrap(), None);
    let found = store.fetch_response(&[build_key("0"), build_key("100")]).await.unwrap();
    assert_eq!(found.as_ref(), Some(&responses[0].bytes));
}

pub async fn a_response_does_not_outlive_its_record(store: &impl InboxStore) {
    let responses = ["overwritten", "purged", "replaced"].map(|id| build_response(id, "first"));
    store.mark_done_with_responses(&responses, SHORT_DURATION).await.unwrap();
    store.mark_done(&[build_key("overwritten")], LONG_DURATION).await.unwrap();
    store
        .mark_done_with_responses(&[build_response("replaced", "second")], LONG_DURATION)
        .await
        .unwrap();
    assert_eq!(fetch_response(store, "overwritten").await, None);

    sleep_past_short_duration().await;
    store.purge_expired(100).await.unwrap();
    assert_eq!(fetch_response(store, "purged").await, None);
    assert_eq!(fetch_response(store, "replaced").await, Some("second".into()));
}

pub async fn a_background_renewal_extends_only_the_owners_leases(store: &impl InboxStore) {
    store
        .acquire_leases(&[build_lease("other", 2), build_lease("owned", 1)], SHORT_DURATION)
        .await
        .unwrap();
    store.mark_done(&[build_key("done")], SHORT_DURATION).await.unwrap();
    let leases = ["done", "other", "owned", "released"].map(|id| build_lease(id, 1));
    let runtime = BackgroundRuntime::start("renewal").unwrap();
    let renew = || runtime.handle().block_on(store.renew_in_background(&leases, LONG_DURATION));
    std::thread::scope(|scope| scope.spawn(renew).join()).unwrap().unwrap();

    sleep_past_short_duration().await;
    assert_busy(acquire_lease(store, "owned", 3, LONG_DURATION).await);
    assert_eq!(store.purge_expired(100).await.unwrap(), 2);
    assert_eq!(acquire_lease(store, "released", 3, LONG_DURATION).await, LeaseOutcome::Acquired);
}
