//! Operator actions, which need none of the application's code.

use std::{
    num::NonZeroU32,
    ops::ControlFlow,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use surebus::{
    Destination, Error, Progress, RawMessage, ReplayOptions, Severity, Unread,
    transport::{EndpointSpec, Name, ScanOptions, Topology, Transport},
};

use super::{parked::fill_skipped, prelude::*};

fn raw_message(message_type: &'static str, body: &'static str) -> RawMessage {
    RawMessage::new(message_type, "application/json", body)
}

fn build_job_topology(calls: &Calls<Job>) -> Topology {
    let printed = Bus::builder()
        .endpoint(main_endpoint([calls.succeeding_handler("work")]))
        .topology()
        .unwrap();
    Topology::from_json(&printed.to_json()).unwrap()
}

async fn browse_skipped_ids(test: &TestContext) -> Vec<String> {
    let messages = test.client.skipped(MAIN).browse(&Filter::all()).await.unwrap();
    collect_ids(&messages).into_iter().map(Into::into).collect()
}

async fn wait_for_no_consumers(test: &TestContext) {
    let read = async || test.client.operator().status(MAIN).await.unwrap().consumers.unwrap_or(0);
    wait_for_value("the consumers", 0, read).await;
}

pub async fn a_printed_topology_is_all_that_its_application_needs(test: &TestContext) {
    let (calls, operator) = (Calls::<Job>::new(), test.client.operator());
    let topology = build_job_topology(&calls);
    assert!(!operator.check(&topology).await.unwrap_err().is_outage());
    assert!(operator.status(MAIN).await.is_err(), "a check has created the endpoint");
    operator.provision(&topology).await.unwrap();
    operator.check(&topology).await.unwrap();
    assert!(operator.endpoints().await.unwrap().is_none_or(|names| names == [MAIN]));

    let options = SendOptions::new().id("sent").header("h", "v");
    let sent = raw_message("job", r#"{"n":1,"text":""}"#).options(options);
    assert_eq!(operator.send(Destination::Endpoint(MAIN), [sent]).await.unwrap(), ["sent".into()]);
    operator
        .send(Destination::Topic("job"), [raw_message("job", r#"{"n":2,"text":""}"#)])
        .await
        .unwrap();
    let endpoint = main_endpoint([calls.succeeding_handler("work")]);
    let bus = test.start_bus(Bus::builder().verify_only().endpoint(endpoint)).await.unwrap();
    let handled = calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [1, 2]);
    assert!(handled.iter().any(|call| call.header("h") == Some("v")));
}

pub async fn an_unsubscribed_endpoint_keeps_its_messages_and_receives_no_more(test: &TestContext) {
    let operator = test.client.operator();
    test.provision_peer(Peer::new(MAIN).subscribes::<Job>().subscribes::<Note>()).await;
    test.provision_peer(Peer::new(OTHER).subscribes::<Job>()).await;
    test.client.publish(&job(1)).await.unwrap();
    test.wait_for_count(QueueKind::Input, 1).await;
    // If the subscription still stores the message, unsubscribing is refused until it is handled.
    if let Err(refusal) = operator.unsubscribe(MAIN, "job", Unread::Refuse).await {
        assert_contains_all(refusal, &["holds 1 messages"]);
    }
    let (jobs, notes) = (Calls::<Job>::new(), Calls::<Note>::new());
    let bus = test.start_endpoint(main_endpoint([jobs.succeeding_handler("work")])).await;
    jobs.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    wait_for_no_consumers(test).await;

    assert_eq!(operator.unsubscribe(MAIN, "job", Unread::Refuse).await.unwrap(), 0);
    assert_contains_all(
        operator.unsubscribe(MAIN, "typo", Unread::Refuse).await.unwrap_err(),
        &["typo"],
    );
    test.client.publish(&job(2)).await.unwrap();
    test.client.publish(&note(3)).await.unwrap();
    wait_for_value("the other subscriber", 2, async || test.client.waiting(OTHER).await.unwrap())
        .await;
    let bus = test.start_endpoint(main_endpoint([notes.succeeding_handler("read")])).await;
    notes.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn an_endpoint_is_removed_only_when_it_is_empty(test: &TestContext) {
    let (operator, calls, latch) = (test.client.operator(), Calls::<Job>::new(), Latch::default());
    let assert_removal_refused = async |cause: &str| {
        let error = operator.remove(MAIN).await.unwrap_err();
        assert!(!error.is_outage());
        assert_contains_all(error, &["is not removed", cause]);
    };
    fill_skipped(test, 1).await;
    assert_removal_refused("1 skipped").await;
    let mut scan = test
        .client_transport
        .admin()
        .open_scan(&Name::new(MAIN).unwrap(), ScanOptions::new(QueueKind::Skipped))
        .await
        .unwrap();
    let browsed = scan.next().await.unwrap();
    assert_removal_refused("").await;
    drop(browsed);
    scan.finish().await.unwrap();
    test.client.skipped(MAIN).replay(&Filter::all()).await.unwrap();
    test.wait_for_count(QueueKind::Input, 1).await;
    assert_removal_refused("1 waiting").await;

    let bus = test.start_endpoint(main_endpoint([calls.blocking_handler("work", &latch)])).await;
    calls.wait_for_count(1).await;
    assert_removal_refused("").await;
    latch.open();
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    wait_for_no_consumers(test).await;
    operator.remove(MAIN).await.unwrap();
    assert_contains_all(operator.status(MAIN).await.unwrap_err(), &[MAIN]);

    // The topic remains, and a new endpoint of the same name starts empty.
    operator.check(&Topology::from_topics(build_job_topology(&calls).topics)).await.unwrap();
    test.client.publish(&job(1)).await.unwrap();
    operator.provision(&build_job_topology(&calls)).await.unwrap();
    let status = operator.status(MAIN).await.unwrap();
    assert_eq!((status.waiting, status.errors), (0, 0));
    if test.client.capabilities().has(Capability::DelayedDelivery) {
        let delayed_options = SendOptions::new().delay(Duration::from_secs(1800));
        test.client.send_with(MAIN, &job(2), delayed_options).await.unwrap();
        wait_for_value("the delayed count", 1, async || test.client.delayed(MAIN).await.unwrap())
            .await;
        assert_removal_refused("1 delayed").await;
    }
}

pub async fn a_diagnosis_names_what_is_missing_and_changes_nothing(test: &TestContext) {
    let (operator, topology) = (test.client.operator(), build_job_topology(&Calls::new()));
    let find_most_severe = async || {
        let findings = operator.diagnose(&topology).await.unwrap();
        findings.into_iter().max_by_key(|finding| finding.severity).unwrap()
    };
    let finding = find_most_severe().await;
    assert_eq!((finding.severity, finding.subject.as_str()), (Severity::Problem, MAIN));
    assert_contains_all(finding.text, &["provision"]);

    test.provision_peer(Peer::new(OTHER).subscribes::<Job>()).await;
    test.provision_peer(Peer::new(MAIN)).await;
    let lists_subscriptions = operator.status(MAIN).await.unwrap().subscriptions.is_some();
    for _ in 0..2 {
        let finding = find_most_severe().await;
        assert_eq!(
            finding.severity,
            if lists_subscriptions { Severity::Problem } else { Severity::Warning }
        );
        assert_contains_all(
            finding.text,
            &[if lists_subscriptions { "job" } else { "not checked" }],
        );
    }
    operator.provision(&topology).await.unwrap();
    assert_eq!(
        find_most_severe().await.severity,
        if lists_subscriptions { Severity::Ok } else { Severity::Warning }
    );
}

pub async fn a_replay_with_a_new_body_changes_only_the_body_of_one_message(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    for (count, id) in (1..).zip(["a", "b"]) {
        let content_type = Some("text/plain; charset=utf-16".into());
        test.send_raw(&Envelope {
            body: "{".into(),
            content_type,
            ..external_job(id, &[("h", "v")])
        })
        .await;
        test.wait_for_count(QueueKind::Error, count).await;
    }
    let (errors, all) = (test.client.errors(MAIN), Filter::all());
    let replace_body = |body: Vec<u8>| ReplayOptions::new().body("application/json", body);
    let oversized = replace_body(vec![b' '; test.limits().body_bytes + 1]);
    assert_contains_all(errors.replay_with(&all, &oversized).await.unwrap_err(), &["size limit"]);
    let replacement = replace_body(envelope(&job(7)).body.into());
    assert_eq!(errors.replay_with(&all, &replacement).await.unwrap(), 1);

    let call = &calls.wait_for_count(1).await[0];
    assert_eq!((call.id.as_str(), call.message.n, call.header("h")), ("a", 7, Some("v")));
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
}

pub async fn a_replay_respects_its_rate_and_stops_cleanly_on_request(test: &TestContext) {
    let (all, last) = (fill_skipped(test, 20).await, Mutex::new(Progress::default()));
    let watcher = |progress: Progress| {
        *last.lock() = progress;
        if progress.matched < 6 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let filter = Filter::all().matching(|message| message.id().unwrap().as_str() != "000");
    let (options, started_at) =
        (ReplayOptions::new().rate(NonZeroU32::new(5).unwrap()), Instant::now());
    let replayed = test.client.skipped(MAIN).watched(&watcher).replay_with(&filter, &options).await;
    assert_eq!(replayed.unwrap(), 6);
    assert!(started_at.elapsed() >= Duration::from_secs(1), "{:?}", started_at.elapsed());
    let Progress { seen, matched, removed, .. } = *last.lock();
    assert_eq!((seen, matched, removed), (7, 6, 6));
    assert_eq!(browse_skipped_ids(test).await, [&all[..1], &all[7..]].concat());
    test.wait_for_count(QueueKind::Input, 6).await;
}

pub async fn a_purge_deletes_nothing_that_was_not_exported_first(test: &TestContext) {
    let (all, skipped) = (fill_skipped(test, 5).await, test.client.skipped(MAIN));
    let everything = Filter::all();
    let failed_export =
        skipped.purge_after(&everything, async |_| Err(Error::Config("full".into())));
    assert_contains_all(failed_export.await.unwrap_err(), &["full"]);
    assert_eq!(browse_skipped_ids(test).await, all);

    let (mut exported, oldest) = (Vec::new(), Filter::all().limit(3));
    let purged = skipped.purge_after(&oldest, async |batch| {
        exported.extend(collect_ids(batch).into_iter().map(str::to_owned));
        Ok::<_, Error>(())
    });
    assert_eq!(purged.await.unwrap(), 3);
    assert_eq!((exported, browse_skipped_ids(test).await), (all[..3].to_vec(), all[3..].to_vec()));
}

pub async fn a_message_that_arrives_after_the_last_count_prevents_the_removal(test: &TestContext) {
    test.provision_peer(Peer::new(MAIN)).await;
    let spec = EndpointSpec::new(Name::new(MAIN).unwrap(), [].into(), true);
    test.client.send(MAIN, &job(0)).await.unwrap();
    assert!(!test.client_transport.admin().remove_if_empty(&spec).await.unwrap());

    test.client.send(MAIN, &job(1)).await.unwrap();
    let calls = Calls::<Job>::new();
    let bus = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [0, 1]);
}
