//! Counting, browsing, replaying and purging parked messages.

use std::time::Duration;

use surebus::{
    Parked, Replay,
    transport::{ErrorKind, Name, ScanOptions, Transport},
};

use super::prelude::*;

/// Provisions [`MAIN`] with no consumer and with `count` messages in `_skipped`. Returns their ids.
pub(super) async fn fill_skipped(test: &TestContext, count: usize) -> Vec<String> {
    test.provision_peer(Peer::new(MAIN)).await;
    let ids: Vec<_> = (0..count).map(|n| format!("{n:03}")).collect();
    for id in &ids {
        test.send_raw_to(QueueKind::Skipped, &external_job(id, &[])).await;
    }
    test.wait_for_count(QueueKind::Skipped, count as u64).await;
    ids
}

async fn browse_ids(parked: &Parked<'_>, filter: Filter) -> Vec<String> {
    let messages = with_timeout("a browse", parked.browse(&filter)).await.unwrap();
    collect_ids(&messages).into_iter().map(Into::into).collect()
}

pub async fn browsing_never_reorders_even_when_it_stops_early(test: &TestContext) {
    let (all, skipped) = (fill_skipped(test, 50).await, test.client.skipped(MAIN));
    for limit in [1, 20, 0, 3, 50, 9] {
        assert_eq!(browse_ids(&skipped, Filter::all().limit(limit)).await, all[..limit as usize]);
    }
    assert_eq!(browse_ids(&skipped, Filter::all().id("030").limit(1)).await, ["030"]);
    assert_eq!(skipped.for_each(&Filter::all().id("none"), |_| panic!()).await.unwrap(), 0);

    assert_eq!(skipped.purge(&Filter::all().id("010").limit(1)).await.unwrap(), 1);
    assert_eq!(skipped.purge(&Filter::all().limit(2)).await.unwrap(), 2);
    assert_eq!(browse_ids(&skipped, Filter::all()).await, [&all[2..10], &all[11..]].concat());
    test.wait_for_count(QueueKind::Skipped, 47).await;
}

pub async fn errors_stay_and_keep_their_order_however_often_they_are_browsed(test: &TestContext) {
    let bus =
        test.start_endpoint(main_endpoint([Calls::<Job>::new().failing_handler("work")])).await;
    for (count, id) in (1..).zip(["c", "a", "b"]) {
        test.send_raw(&external_job(id, &[])).await;
        test.wait_for_count(QueueKind::Error, count).await;
    }
    // Some brokers count a browse as a delivery, and have a default delivery limit of 10 or 20.
    for round in 0..24 {
        let (errors, limit) = (test.client.errors(MAIN), round % 3 + 1);
        assert_eq!(
            browse_ids(&errors, Filter::all().limit(limit as u64)).await,
            ["c", "a", "b"][..limit]
        );
    }
    test.shutdown_and_assert_counts(&bus, 3, 0).await;
}

pub async fn each_filter_selects_its_messages_for_browse_purge_and_replay(test: &TestContext) {
    let (calls, notes) = (Calls::<Job>::new(), Calls::<Note>::new());
    let work = calls.sync_handler("work", |job, _| match job.n {
        0 => Err(HandlerError::permanent("declined")),
        n => Err(format!("gateway {n} is down").into()),
    });
    let bus = test.start_endpoint(main_endpoint([work, notes.failing_handler("read")])).await;
    let options = ["j0", "j1", "j2"].map(|id| SendOptions::new().id(id));
    test.client.send_batch_with(MAIN, jobs(3).iter().zip(options)).await.unwrap();
    test.client
        .send_with(MAIN, &note(0), SendOptions::new().id("n").header("h", "v"))
        .await
        .unwrap();
    test.wait_for_count(QueueKind::Error, 4).await;
    test.shutdown_and_assert_counts(&bus, 4, 0).await;

    let (errors, all) = (test.client.errors(MAIN), Filter::all);
    let filters = [
        (all().id("j1"), "j1"),
        (all().message_type("job"), "j0 j1 j2"),
        (all().handler("read"), "n"),
        (all().reason(Reason::Exhausted), "j1 j2 n"),
        (all().error_contains("gateway"), "j1 j2"),
        (all().matching(|parked| parked.header("h") == Some("v")), "n"),
        (all().message_type("job").reason(Reason::Exhausted).error_contains("2"), "j2"),
    ];
    for (filter, expected) in filters {
        let mut messages = browse_ids(&errors, filter).await;
        messages.sort();
        assert_eq!(messages.join(" "), expected);
    }
    assert_eq!(errors.purge(&all().reason(Reason::Permanent)).await.unwrap(), 1);
    assert_eq!(errors.replay(&all().error_contains("gateway")).await.unwrap(), 2);
    assert_eq!(errors.purge(&all().message_type("job")).await.unwrap(), 0);
    assert_eq!(collect_ids(&test.wait_for_parked::<1>(QueueKind::Error).await), ["n"]);
    test.wait_for_count(QueueKind::Input, 2).await;
}

pub async fn a_replay_preserves_the_message_and_resets_its_attempt_counts(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let handler = calls.failing_handler("work").redelivery(Redelivery::fixed(1, Duration::ZERO));
    let bus = test.start_endpoint(main_endpoint([handler])).await;
    let (key, correlation_id) = (Some("key".into()), Some("conversation".into()));
    let sent = Envelope { key, correlation_id, ..external_job("same", &[("tenant", "acme")]) };
    test.send_raw(&sent).await;
    // The second replay is identical to the first, and a broker must not drop it as a duplicate.
    for round in 1..=2 {
        calls.wait_for_count(2 * round).await;
        test.wait_for_count(QueueKind::Error, 1).await;
        assert_eq!(test.client.errors(MAIN).replay(&Filter::all()).await.unwrap(), 1);
    }

    let replayed = &calls.wait_for_count(6).await[4];
    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_copy(parked.envelope(), &sent);
    assert_eq!(parked.attempts(), Some(2));
    assert_eq!(calls.map_calls(|call| call.redeliveries), [0, 1, 0, 1, 0, 1]);
    for cleared in ["reason", "error", "handler", "attempts", "parked-at", "host", "redeliveries"] {
        assert_eq!(replayed.header(&format!("surebus-{cleared}")), None, "{cleared}");
    }
}

pub async fn a_replay_runs_only_the_pending_handlers_by_default(test: &TestContext) {
    let (calls, fixed) = (Calls::<Job>::new(), Latch::default());
    let bus = test
        .start_endpoint(main_endpoint([
            calls.succeeding_handler("done"),
            calls.handler_failing_until("pending", &fixed),
        ]))
        .await;
    test.send_raw(&external_job("a", &[])).await;
    test.send_raw(&external_job("b", &[])).await;
    test.wait_for_count(QueueKind::Error, 2).await;
    fixed.open();
    let errors = test.client.errors(MAIN);
    assert_eq!(errors.replay(&Filter::all().id("a")).await.unwrap(), 1);
    assert_eq!(errors.replay_to(Replay::AllHandlers, &Filter::all()).await.unwrap(), 1);

    calls.wait_for_count(7).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let ran = calls.map_sorted(|call| format!("{}:{}", call.id, call.handler)).join(" ");
    assert_eq!(ran, "a:done a:pending a:pending b:done b:done b:pending b:pending");
}

pub async fn a_replay_ends_even_though_every_message_fails_again(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.failing_handler("work")])).await;
    test.client.send_batch(MAIN, &jobs(300)).await.unwrap();
    test.wait_for_count(QueueKind::Error, 300).await;
    let replayed =
        with_timeout("the replay", test.client.errors(MAIN).replay(&Filter::all())).await;
    assert_eq!(replayed.unwrap(), 300);

    calls.wait_for_count(600).await;
    test.shutdown_and_assert_counts(&bus, 300, 0).await;
    assert!(calls.map_sorted(|call| call.message.n).into_iter().eq((0..300).flat_map(|n| [n, n])));
}

pub async fn a_replay_removes_no_message_whose_copy_is_unconfirmed(test: &TestContext) {
    let (all, skipped) = (fill_skipped(test, 6).await, test.client.skipped(MAIN));
    test.client_transport.on_send(|message| match message.envelope.id.as_ref().unwrap().as_str() {
        "000" | "001" => SendBehavior::Forward,
        _ => SendBehavior::Fail(ErrorKind::Unknown),
    });
    assert!(skipped.replay(&Filter::all()).await.unwrap_err().is_outage());
    assert_eq!(browse_ids(&skipped, Filter::all()).await, all[2..]);
    test.wait_for_count(QueueKind::Input, 2).await;
}

pub async fn a_scan_covers_only_the_messages_parked_before_it_started(test: &TestContext) {
    fill_skipped(test, 3).await;
    let mut scan = test
        .client_transport
        .admin()
        .open_scan(&Name::new(MAIN).unwrap(), ScanOptions::new(QueueKind::Skipped))
        .await
        .unwrap();
    test.send_raw_to(QueueKind::Skipped, &external_job("late", &[])).await;
    while let Some(delivery) = with_timeout("the scan", scan.next()).await.unwrap() {
        assert!(delivery.complete());
    }
    with_timeout("the end of the scan", scan.finish()).await.unwrap();
    assert_eq!(browse_ids(&test.client.skipped(MAIN), Filter::all()).await, ["late"]);
}

pub async fn inspecting_a_missing_endpoint_is_an_error_and_not_an_empty_list(test: &TestContext) {
    let (errors, all) = (test.client.errors("nowhere"), Filter::all());
    let browsed = errors.browse(&all).await.map(|messages| messages.len() as u64);
    for outcome in [errors.count().await, browsed, errors.purge(&all).await] {
        let error = outcome.unwrap_err();
        assert!(!error.is_outage(), "{error}");
        assert_contains_all(error, &["nowhere"]);
    }
}
