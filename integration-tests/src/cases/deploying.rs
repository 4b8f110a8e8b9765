//! Two versions of one service, run in sequence and concurrently.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::prelude::*;

/// [`Job`], renamed and with one more field.
#[derive(Clone, Debug, Serialize, Deserialize, Message)]
#[message(name = "task", former_name = "job", topic = "job")]
struct Task {
    n: u32,
    text: String,
    #[serde(default)]
    urgent: bool,
}

/// [`Job`], renamed and moved to a topic of its own.
#[derive(Clone, Debug, Serialize, Deserialize, Message)]
#[message(name = "item", former_name = "job", topic = "items", former_topic = "job")]
struct WorkItem {
    n: u32,
}

fn task(n: u32) -> Task {
    Task { n, text: String::new(), urgent: true }
}

fn long_redelivery() -> Redelivery {
    Redelivery::fixed(10_000, Duration::from_millis(200))
}

/// A job whose `surebus-pending` header lists `handlers`.
fn job_pending_for(id: &str, handlers: &[&str]) -> Envelope {
    let pending = serde_json::json!({ "endpoint": MAIN, "id": id, "handlers": handlers });
    external_job(id, &[("surebus-pending", &pending.to_string())])
}

pub async fn a_message_is_received_under_its_former_name_and_on_its_former_topic(
    test: &TestContext,
) {
    let (calls, faults) = (Calls::<WorkItem>::new(), Calls::<Fault<WorkItem>>::new());
    let old = Endpoint::new(OTHER).handler(Calls::<Job>::new().failing_handler("work"));
    let _old = test.start_endpoint(old).await;
    let bus = test
        .start_endpoint(main_endpoint([
            calls.succeeding_handler("work"),
            faults.succeeding_handler("watch"),
        ]))
        .await;
    test.client.publish(&job(1)).await.unwrap();
    test.client.publish(&WorkItem { n: 2 }).await.unwrap();

    calls.wait_for_count(2).await;
    assert_eq!(faults.wait_for_count(1).await[0].message.message.as_ref().unwrap().n, 1);
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [1, 2]);
}

pub async fn a_request_under_a_former_name_gets_its_fault_and_not_an_empty_response(
    test: &TestContext,
) {
    #[derive(Debug, Serialize, Deserialize, Message)]
    #[message(name = "response")]
    struct Response {}
    #[derive(Serialize, Deserialize, Message)]
    #[message(name = "request", response = Response)]
    struct OldRequest {}
    #[derive(Serialize, Deserialize, Message)]
    #[message(name = "query", former_name = "request", topic = "request", response = Response)]
    struct NewRequest {}

    let refuse = Handler::responder("refuse", async |_: NewRequest, _: Context| Err("boom".into()));
    let _bus = test.start_endpoint(main_endpoint([refuse])).await;
    let request =
        test.client.request_with(MAIN, &OldRequest {}, SendOptions::new(), Duration::from_mins(1));
    assert!(matches!(request.await, Err(surebus::RequestError::Fault(_))));
}

pub async fn a_renamed_handler_runs_pending_work_and_a_retired_one_counts_as_done(
    test: &TestContext,
) {
    let calls = Calls::<Job>::new();
    let handlers = [
        calls.succeeding_handler("collect").formerly("charge"),
        calls.succeeding_handler("finished"),
    ];
    let bus = test.start_endpoint(main_endpoint(handlers).retired("audit")).await;
    test.send_raw(&job_pending_for("a", &["charge"])).await;
    test.send_raw(&job_pending_for("b", &["audit"])).await;
    test.send_raw(&job_pending_for("c", &["audit", "charge", "collect"])).await;
    test.send_raw(&Envelope {
        message_type: Some("gone".into()),
        ..job_pending_for("d", &["audit"])
    })
    .await;
    test.send_raw(&job_pending_for("e", &["audit", "unknown"])).await;

    assert_eq!(collect_ids(&test.wait_for_parked::<1>(QueueKind::Skipped).await), ["e"]);
    calls.wait_for_count(2).await;
    test.wait_for_count(QueueKind::Input, 0).await;
    test.shutdown_and_assert_counts(&bus, 0, 1).await;
    assert_eq!(
        calls.map_sorted(|call| format!("{} {}", call.id, call.handler)),
        ["a collect", "c collect"]
    );
}

pub async fn the_inbox_deduplicates_under_either_name_of_a_renamed_handler(test: &TestContext) {
    let (calls, store) = (Calls::<Job>::new(), surebus::MemoryStore::new());
    let (old, new) = (
        || calls.succeeding_handler("charge"),
        calls.succeeding_handler("collect").formerly("charge"),
    );
    for (handler, ids, duplicates) in
        [(old(), &["a"][..], 0), (new, &["a", "b"], 1), (old(), &["b"], 1)]
    {
        let (bus, before) = (
            test.start_endpoint(main_endpoint([handler]).inbox(Inbox::new(store.clone()))).await,
            calls.len(),
        );
        for id in ids {
            test.send_raw(&external_job(id, &[])).await;
        }
        calls.wait_for_count(before + ids.len() - duplicates).await;
        wait_for_value("the duplicates", duplicates as u64, async || bus.counters().duplicates)
            .await;
        test.shutdown_and_assert_counts(&bus, 0, 0).await;
    }
    assert_eq!(
        calls.map_calls(|call| format!("{} {}", call.id, call.handler)),
        ["a charge", "b collect"]
    );
}

pub async fn a_rerun_after_a_rename_repeats_the_ids_of_its_sends(test: &TestContext) {
    let sent = Calls::<Task>::new();
    let _next =
        test.start_endpoint(Endpoint::new(OTHER).handler(sent.succeeding_handler("read"))).await;
    let calls = Calls::<Note>::new();
    let old = calls.sync_handler("charge", |_, ctx| ctx.send(OTHER, &job(1)).map(drop));
    let new = calls.sync_handler("collect", |_, ctx| ctx.send(OTHER, &Renamed(job(1))).map(drop));
    for (count, handler) in [(1, old), (2, new.formerly("charge"))] {
        let bus = test.start_endpoint(main_endpoint([handler])).await;
        test.client.send_with(MAIN, &note(0), SendOptions::new().id("once")).await.unwrap();
        sent.wait_for_count(count).await;
        test.shutdown_and_assert_counts(&bus, 0, 0).await;
    }
    assert_eq!(sent.all()[0].id, sent.all()[1].id);

    #[derive(Serialize, Deserialize, Message)]
    #[message(name = "task", former_name = "job", topic = "job")]
    struct Renamed(Job);
}

pub async fn an_unknown_message_is_skipped_after_its_grace_which_a_replay_resets(
    test: &TestContext,
) {
    let (transport, calls) = (test.new_transport(), Calls::<Job>::new());
    let endpoint =
        main_endpoint([calls.succeeding_handler("work")]).grace(Redelivery::fixed(2, MIN_DELAY));
    let bus = test.start_endpoint_on(&transport, endpoint).await;
    let sent = [envelope(&note(1)), job_pending_for("pending", &["unknown"])];
    join_all(sent.iter().map(|envelope| test.send_raw(envelope))).await;
    let count_deferrals =
        |name| transport.attempted_sends(name).iter().filter(|send| send.delay.is_some()).count();

    let skipped = test.wait_for_parked::<2>(QueueKind::Skipped).await;
    let reasons = sent.each_ref().map(|original| find_copy(original, &skipped).reason());
    assert_eq!(reasons, [Reason::UnknownType, Reason::UnknownHandler]);
    assert_eq!((count_deferrals("note"), count_deferrals("job")), (2, 2));
    assert_eq!(skipped[0].header("surebus-deferrals"), Some("2"));

    test.client.skipped(MAIN).replay(&Filter::all()).await.unwrap();
    wait_for_value("the deferrals", (4, 4), async || {
        (count_deferrals("note"), count_deferrals("job"))
    })
    .await;
    test.wait_for_count(QueueKind::Skipped, 2).await;
    test.shutdown_and_assert_counts(&bus, 0, 2).await;
    assert_eq!(calls.len(), 0);
}

pub async fn colliding_or_invalid_former_names_are_refused(test: &TestContext) {
    let (jobs, tasks) = (Calls::<Job>::new(), Calls::<Task>::new());
    let work = || jobs.succeeding_handler("work");
    let invalid = [
        (
            main_endpoint([work(), jobs.succeeding_handler("second").formerly("work")]),
            "two handlers called `work`",
        ),
        (main_endpoint([work().formerly("no good")]), "needs a name"),
        (main_endpoint([work().formerly("old")]).retired("old"), "retires `old`"),
        (
            main_endpoint([work(), tasks.succeeding_handler("second")]),
            "`job` is a former name of `task`",
        ),
    ];
    for (endpoint, cause) in invalid {
        assert_contains_all(
            test.start_bus(Bus::builder().endpoint(endpoint)).await.unwrap_err(),
            &[cause],
        );
    }
}

pub async fn a_grace_on_an_ordered_endpoint_requires_allow_overtaking(test: &TestContext) {
    let endpoint = main_endpoint([Calls::<Job>::new().succeeding_handler("work")]);
    let endpoint = endpoint.ordered(Ordered::HoldKey).grace(long_redelivery());
    let error = test.start_bus(Bus::builder().endpoint(endpoint)).await.unwrap_err();
    assert_contains_all(error, &["AllowOvertaking"]);
}

/// The new version adds a field, renames a type, adds a type, renames a handler and removes one.
pub async fn two_versions_run_together_under_load_and_nothing_is_lost_parked_or_rerun(
    test: &TestContext,
) {
    let (old_calls, new_calls) = (Calls::<Job>::new(), Calls::<Task>::new());
    let notes = Calls::<Note>::new();
    // The old version always fails these, so they are pending under its handler names when it stops.
    let (charge_fails, audit_fails) = (|n: u32| n.is_multiple_of(7), |n: u32| n.is_multiple_of(11));
    // The new version leaves these pending under a handler name that the old one does not know.
    let collect_fails = |n: u32, redeliveries: u32| n.is_multiple_of(5) && redeliveries == 0;
    let old = main_endpoint([
        old_calls
            .sync_handler("charge", move |job, _| fail_if(charge_fails(job.n)))
            .redelivery(long_redelivery()),
        old_calls
            .sync_handler("audit", move |job, _| fail_if(audit_fails(job.n)))
            .redelivery(long_redelivery()),
        old_calls.succeeding_handler("ship"),
    ]);
    let collect = new_calls.sync_handler("collect", move |task, ctx| {
        fail_if(collect_fails(task.n, ctx.redeliveries()))
    });
    let new = main_endpoint([
        collect.formerly("charge").redelivery(long_redelivery()),
        new_calls.succeeding_handler("ship"),
        notes.succeeding_handler("read"),
    ]);

    let (batch_size, mut sent) = (select_by_scale(40, 1000), 0);
    let mut send_load = async || {
        let (first, half, end) = (sent, sent + batch_size / 2, sent + batch_size);
        let (jobs, tasks) =
            (Vec::from_iter((first..half).map(job)), Vec::from_iter((half..end).map(task)));
        test.client.publish_batch(&jobs).await.unwrap();
        test.client.publish_batch(&tasks).await.unwrap();
        test.client.send_batch(MAIN, &Vec::from_iter((first..end).map(note))).await.unwrap();
        sent = end;
        tokio::time::sleep(LOOP_INTERVAL).await;
    };
    let old = test.start_endpoint(old.grace(long_redelivery())).await;
    send_load().await;
    old_calls.wait_for_count(3 * batch_size as usize / 2).await;
    let new = test.start_endpoint(new.retired("audit").grace(long_redelivery())).await;
    while new_calls.len() == 0 {
        send_load().await;
    }
    let before = old_calls.len();
    while old_calls.len() == before {
        send_load().await;
    }
    tokio::join!(send_load(), async { old.shutdown().await.unwrap() });
    send_load().await;

    let list_finished = || {
        let old = old_calls.all().into_iter().filter(|call| match &*call.handler {
            "charge" => !charge_fails(call.message.n),
            "audit" => !audit_fails(call.message.n),
            _ => true,
        });
        let new = new_calls.all().into_iter();
        let new = new.filter(|call| {
            call.handler != "collect" || !collect_fails(call.message.n, call.redeliveries)
        });
        old.map(|call| (call.handler, call.message.n))
            .chain(new.map(|call| (call.handler.replace("collect", "charge"), call.message.n)))
            .chain(notes.map_calls(|call| (call.handler, call.message.n)))
            .collect::<Vec<_>>()
    };
    let count_finished =
        || BTreeSet::from_iter(list_finished().into_iter().filter(|run| run.0 != "audit")).len();
    wait_for_value("the charges, shipments and notes", 3 * sent as usize, async || {
        count_finished()
    })
    .await;
    let count_queued = async || {
        test.client.delayed(MAIN).await.unwrap() + test.client.waiting(MAIN).await.unwrap()
    };
    wait_for_value("the waiting and delayed count", 0, count_queued).await;
    test.shutdown_and_assert_counts(&new, 0, 0).await;
    let mut seen = BTreeSet::new();
    let reruns: Vec<_> =
        list_finished().into_iter().filter(|run| !seen.insert(run.clone())).collect();
    assert_eq!(reruns, []);
    assert!(
        new_calls
            .all()
            .iter()
            .all(|call| call.message.urgent == (call.message.n % batch_size >= batch_size / 2))
    );
}
