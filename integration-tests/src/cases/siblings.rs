//! Several handlers of one message, and the list of pending handlers.

use std::time::Duration;

use serde_json::json;
use surebus::Replay;

use super::prelude::*;

fn format_pending_list(endpoint: &str, id: &str, handlers: &[&str]) -> String {
    json!({ "endpoint": endpoint, "id": id, "handlers": handlers }).to_string()
}

pub async fn every_sibling_runs_and_every_failure_is_listed(test: &TestContext) {
    let (calls, notes, fixed) = (Calls::<Job>::new(), Calls::<Note>::new(), Latch::default());
    let bus = test.start_endpoint(main_endpoint([
        calls.sync_handler("panics", |_, _| panic!("oops")),
        calls.blocking_handler("hangs", &fixed).timeout(Duration::from_millis(50)),
        calls.sync_handler("works", |_, ctx| ctx.send(MAIN, &note(0)).map(drop)),
        calls.failing_handler("fails").retry(Retry::fixed(3, MIN_DELAY)),
        notes.succeeding_handler("read"),
    ]));
    let bus = bus.await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    notes.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_eq!(Vec::from_iter(parked.handlers()), ["panics", "hangs", "fails"]);
    assert_contains_all(
        parked.error().unwrap(),
        &["panics: the handler panicked", "hangs: the handler timed", "fails: boom"],
    );
    assert_eq!(parked.attempts(), Some(3));
    let ran = calls.map_sorted(|call| call.handler);
    assert_eq!(ran, ["fails", "fails", "fails", "hangs", "panics", "works"]);
}

pub async fn mixed_failures_redeliver_for_some_and_park_for_the_rest(test: &TestContext) {
    let (calls, fixed) = (Calls::<Job>::new(), Latch::default());
    let immediate_redelivery = |count| Redelivery::fixed(count, Duration::ZERO);
    let flaky = calls.sync_handler("flaky", |_, ctx| fail_if(ctx.redeliveries() < 2));
    let bus = test.start_endpoint(main_endpoint([
        calls.succeeding_handler("works"),
        calls.handler_failing_until("direct", &fixed),
        calls.handler_failing_until("later", &fixed).redelivery(immediate_redelivery(1)),
        flaky.redelivery(immediate_redelivery(5)),
    ]));
    let bus = bus.await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    let parked = test.wait_for_parked::<2>(QueueKind::Error).await;
    calls.wait_for_count(7).await;
    let mut failed = parked
        .each_ref()
        .map(|message| (message.handlers().collect::<String>(), message.attempts()));
    failed.sort();
    assert_eq!(failed, [("direct".into(), Some(1)), ("later".into(), Some(2))]);
    fixed.open();
    assert_eq!(test.client.errors(MAIN).replay(&Filter::all()).await.unwrap(), 2);

    calls.wait_for_count(9).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let ran = calls.map_sorted(|call| format!("{}{}", call.handler, call.redeliveries)).join(" ");
    assert_eq!(ran, "direct0 direct0 flaky0 flaky1 flaky2 later0 later0 later1 works0");
}

pub async fn a_shared_redelivery_is_early_for_no_sibling(test: &TestContext) {
    let (calls, max_delay) = (Calls::<Job>::new(), Duration::from_secs(1));
    let handler = |(name, delay)| {
        let handler = calls.sync_handler(name, |_, ctx| fail_if(ctx.redeliveries() == 0));
        handler.redelivery(Redelivery::fixed(1, delay))
    };
    let delays = [("a", Duration::ZERO), ("b", max_delay), ("c", Duration::ZERO)];
    let bus = test.start_endpoint(main_endpoint(delays.map(handler))).await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    let seen = calls.wait_for_count(6).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_calls(|call| call.redeliveries), [0, 0, 0, 1, 1, 1]);
    assert!(seen[3].started_at - seen[2].started_at >= max_delay);
}

pub async fn a_pending_list_applies_only_if_it_is_well_formed_and_matches_endpoint_and_id(
    test: &TestContext,
) {
    let calls = Calls::<Job>::new();
    let bus = test
        .start_endpoint(main_endpoint([
            calls.succeeding_handler("a"),
            calls.succeeding_handler("b"),
        ]))
        .await;
    let ignored = [
        ("elsewhere", format_pending_list(OTHER, "elsewhere", &["b"])),
        ("forwarded", format_pending_list(MAIN, "another", &["b"])),
        ("empty", format_pending_list(MAIN, "empty", &[])),
        ("unstamped", json!({ "endpoint": MAIN, "handlers": ["b"] }).to_string()),
        ("numbers", json!({ "endpoint": MAIN, "id": "numbers", "handlers": [1] }).to_string()),
        ("bare", "b".into()),
        ("blank", String::new()),
        ("deep", "[".repeat(2000)),
    ];
    let twice = ("twice", format_pending_list(MAIN, "twice", &["b", "b"]));
    for (id, list) in ignored.iter().chain([&twice]) {
        test.send_raw(&external_job(
            id,
            &[("surebus-pending", list), ("surebus-redeliveries", "2")],
        ))
        .await;
    }

    calls.wait_for_count(2 * ignored.len() + 1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let all_handlers =
        ignored.iter().flat_map(|(id, _)| [format!("{id} a 0"), format!("{id} b 0")]);
    let mut expected: Vec<_> = all_handlers.chain(["twice b 2".into()]).collect();
    expected.sort();
    let ran =
        calls.map_sorted(|call| format!("{} {} {}", call.id, call.handler, call.redeliveries));
    assert_eq!(ran, expected);
}

pub async fn a_forged_counter_can_neither_lose_a_message_nor_make_it_loop(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let handler = calls.failing_handler("work").retry(Retry::fixed(2, MIN_DELAY));
    let bus = test
        .start_endpoint(main_endpoint([handler.redelivery(Redelivery::fixed(1, Duration::ZERO))]))
        .await;
    let counters = [("-1", 4), ("1e3", 4), ("4294967295", 2), ("99999999999999999999", 4)];
    for (id, _) in counters {
        let list = format_pending_list(MAIN, id, &["work"]);
        let headers = [
            ("surebus-pending", &*list),
            ("surebus-redeliveries", id),
            ("surebus-attempts", id),
            ("surebus-reason", "crashed"),
            ("surebus-handler", "nobody"),
        ];
        test.send_raw(&external_job(id, &headers)).await;
    }

    for parked in test.wait_for_parked::<4>(QueueKind::Error).await {
        assert_eq!(
            (parked.reason(), parked.handlers().collect()),
            (Reason::Exhausted, vec!["work"])
        );
    }
    test.shutdown_and_assert_counts(&bus, 4, 0).await;
    let ran = calls.map_calls(|call| call.id);
    assert_eq!(
        counters.map(|(id, _)| (id, ran.iter().filter(|call_id| *call_id == id).count())),
        counters
    );
}

pub async fn a_message_pending_for_an_unknown_handler_is_skipped_and_never_completed(
    test: &TestContext,
) {
    let (calls, notes) = (Calls::<Job>::new(), Calls::<Note>::new());
    let endpoint = main_endpoint([
        calls.succeeding_handler("a"),
        calls.succeeding_handler("b"),
        notes.succeeding_handler("read"),
    ]);
    let bus = test.start_endpoint(endpoint.ignore_unknown()).await;
    let sent = [("renamed", ["a", "new"]), ("mistyped", ["read", "read"])].map(|(id, handlers)| {
        external_job(id, &[("surebus-pending", &format_pending_list(MAIN, id, &handlers))])
    });
    join_all(sent.iter().map(|envelope| test.send_raw(envelope))).await;

    let skipped = test.wait_for_parked::<2>(QueueKind::Skipped).await;
    assert!(
        sent.iter()
            .all(|original| find_copy(original, &skipped).reason() == Reason::UnknownHandler)
    );
    assert_contains_all(find_copy(&sent[0], &skipped).error().unwrap(), &[r#""new""#]);
    assert_eq!(calls.len(), 0);
    let (skipped, renamed) = (test.client.skipped(MAIN), Filter::all().id("renamed"));
    assert_eq!(skipped.replay_to(Replay::AllHandlers, &renamed).await.unwrap(), 1);

    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 1).await;
    assert_eq!(
        (calls.map_sorted(|call| call.handler), notes.len()),
        (vec!["a".into(), "b".into()], 0)
    );
}
