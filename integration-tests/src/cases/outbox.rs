//! Sending within transactions, and the relay.

use std::time::{Duration, Instant};

use surebus::{
    MemoryStore, OutboxOptions, SendErrorKind,
    store::OutboxStatus,
    transport::{ErrorKind, Outgoing},
};

use super::prelude::*;

const LONG_INTERVAL: Duration = Duration::from_secs(3600);

/// An outbox that never polls, so every case also checks that a commit wakes the relay.
pub(super) fn build_outbox(store: &MemoryStore, max_attempts: u32) -> Outbox {
    let options = OutboxOptions {
        poll_interval: LONG_INTERVAL,
        backoff: MIN_DELAY,
        max_attempts,
        ..Default::default()
    };
    Outbox::new("shop", store.clone()).options(options)
}

async fn start_relay(test: &TestContext, transport: &FaultyTransport, outbox: &Outbox) -> Bus {
    test.start_bus_on(transport, Bus::builder().outbox(outbox.clone())).await.unwrap()
}

async fn commit_jobs(bus: &Bus, store: &MemoryStore, to: &str, jobs: &[(u32, &str)]) {
    let mut transaction = store.begin();
    for &(n, key) in jobs {
        let options = SendOptions::new().key(key);
        bus.within(store, &mut transaction).send_with(to, &job(n), options).await.unwrap();
    }
    transaction.commit();
}

pub(super) async fn wait_for_outbox_status(outbox: &Outbox, sent: u64, dead: u64, blocked: u64) {
    let expected = OutboxStatus { sent, dead, blocked, ..Default::default() };
    wait_for_value("the outbox's status", expected, async || outbox.status().await.unwrap()).await;
}

pub async fn a_commit_sends_every_message_and_a_rollback_sends_none(test: &TestContext) {
    let (store, calls, transport) = (MemoryStore::new(), Calls::<Job>::new(), test.new_transport());
    let consumer = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let bus = start_relay(test, &transport, &build_outbox(&store, 1)).await;
    let mut rolled_back = store.begin();
    bus.within(&store, &mut rolled_back).publish(&job(0)).await.unwrap();
    drop(rolled_back);

    let mut transaction = store.begin();
    let mut within = bus.within(&store, &mut transaction);
    let options = SendOptions::new().id("id").key("key").correlation_id("c").header("a", "é\"");
    within.send_with(MAIN, &job(1), options).await.unwrap();
    let published = within.publish(&job(2)).await.unwrap();
    let refusal = within.send("No Name", &job(3)).await.unwrap_err();
    assert_eq!(refusal.kind(), SendErrorKind::Refused);
    // The relay sends this later marker row, and must not send the uncommitted rows with it.
    commit_jobs(&bus, &store, MAIN, &[(9, "")]).await;
    calls.wait_for_count(1).await;
    assert_eq!(transport.attempted_sends("job").len(), 1);
    transaction.commit();

    let mut seen = calls.wait_for_count(3).await;
    wait_for_outbox_status(bus.outbox().unwrap(), 3, 0, 0).await;
    test.shutdown_and_assert_counts(&consumer, 0, 0).await;
    seen.sort_by_key(|call| call.message.n);
    assert_eq!(calls.map_sorted(|call| call.message.n), [1, 2, 9]);
    assert_eq!((&*seen[0].id, &*seen[1].id), ("id", published.as_str()));
    let properties =
        (seen[0].key.as_deref(), seen[0].correlation_id.as_deref(), seen[0].header("a"));
    assert_eq!(properties, (Some("key"), Some("c"), Some("é\"")));
}

pub async fn several_relays_send_each_row_once_and_each_key_in_order(test: &TestContext) {
    let (store, calls) = (MemoryStore::new(), Calls::<Job>::new());
    let consumer = test
        .start_endpoint(
            main_endpoint([calls.succeeding_handler("work")]).ordered(Ordered::ParkAndContinue),
        )
        .await;
    let options = OutboxOptions { batch_size: 7, ..Default::default() };
    let (outbox, transports) = (
        build_outbox(&store, 1).options(options),
        [test.new_transport(), test.new_transport(), test.new_transport()],
    );
    let relays =
        join_all(transports.iter().map(|transport| start_relay(test, transport, &outbox))).await;
    for (round, bus) in (0..6).zip(relays.iter().cycle()) {
        let jobs = (0..20).map(|n| (round * 20 + n, ["a", "b", "c", ""][n as usize % 4]));
        commit_jobs(bus, &store, MAIN, &Vec::from_iter(jobs)).await;
    }
    calls.wait_for_count(120).await;
    wait_for_outbox_status(&outbox, 120, 0, 0).await;
    test.shutdown_and_assert_counts(&consumer, 0, 0).await;
    assert_eq!(
        transports.iter().map(|transport| transport.attempted_sends("job").len()).sum::<usize>(),
        120
    );
    for key in 0..3 {
        let of_key = calls.map_calls(|call| call.message.n).into_iter().filter(|n| n % 4 == key);
        assert_eq!(Vec::from_iter(of_key), Vec::from_iter((key..120).step_by(4)));
    }
}

pub async fn a_refused_row_becomes_dead_and_blocks_its_key_until_retried_or_purged(
    test: &TestContext,
) {
    let (store, calls, transport) = (MemoryStore::new(), Calls::<Job>::new(), test.new_transport());
    let (outbox, fixed) = (build_outbox(&store, 3), Latch::default());
    let consumer = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let bus = start_relay(test, &transport, &outbox).await;
    let is_first = |message: &Outgoing| message.envelope.body == envelope(&job(0)).body;
    let is_fixed = fixed.clone();
    transport.on_send(move |message| match is_first(message) && !is_fixed.is_open() {
        true => SendBehavior::Fail(ErrorKind::Refused),
        false => SendBehavior::Forward,
    });
    commit_jobs(&bus, &store, MAIN, &[(0, "a"), (1, "a"), (2, "b"), (3, "")]).await;
    commit_jobs(&bus, &store, "missing", &[(4, "c")]).await;
    commit_jobs(&bus, &store, MAIN, &[(5, "c")]).await;
    wait_for_outbox_status(&outbox, 2, 2, 2).await;
    calls.wait_for_count(2).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [2, 3]);
    assert_eq!(transport.attempted_sends("job").into_iter().filter(is_first).count(), 3);

    let [refused, unroutable] = &outbox.dead().await.unwrap()[..] else { panic!() };
    assert_eq!((refused.attempts, &*unroutable.record.destination), (3, "endpoint:missing"));
    assert_contains_all(&unroutable.error, &["missing"]);
    fixed.open();
    assert_eq!(outbox.retry(&[refused.number]).await.unwrap(), 1);
    assert_eq!(outbox.purge(&[unroutable.number]).await.unwrap(), 1);
    wait_for_outbox_status(&outbox, 5, 0, 0).await;
    calls.wait_for_count(5).await;
    test.shutdown_and_assert_counts(&consumer, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [0, 1, 2, 3, 5]);
}

pub async fn an_outage_of_the_broker_or_the_store_uses_no_attempt(test: &TestContext) {
    let (store, calls, transport) = (MemoryStore::new(), Calls::<Job>::new(), test.new_transport());
    let outbox = build_outbox(&store, 1);
    let consumer = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let bus = start_relay(test, &transport, &outbox).await;
    let mut behaviors =
        [ErrorKind::Unknown, ErrorKind::Unavailable].map(SendBehavior::Fail).into_iter();
    transport.on_send(move |_| behaviors.next().unwrap_or(SendBehavior::Forward));
    transport.disconnect();
    commit_jobs(&bus, &store, MAIN, &[(0, "a"), (1, "a")]).await;
    wait_until("the outage to be reported", || bus.health().problem.is_some()).await;
    // No later barrier exists: a disconnected relay must do nothing, so there is no event to wait for.
    sleep_for_quiet_period().await;
    store.set_down(true);
    transport.reconnect();
    wait_until("the problem to be reported", || bus.health().outbox_problem.is_some()).await;
    store.set_down(false);

    wait_for_outbox_status(&outbox, 2, 0, 0).await;
    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&consumer, 0, 0).await;
    let ids: Vec<_> =
        transport.attempted_sends("job").iter().map(|send| send.envelope.id.clone()).collect();
    let (last, first) = ids.split_last().unwrap();
    assert!(first.len() >= 3 && first.iter().all(|id| *id == first[0] && id != last), "{ids:?}");
    assert_eq!(calls.len(), 2);
    wait_for_value("`outbox_problem`", None, async || bus.health().outbox_problem).await;
}

pub async fn a_disconnected_relay_releases_its_lease_to_a_connected_one(test: &TestContext) {
    let (store, calls, transport) = (MemoryStore::new(), Calls::<Job>::new(), test.new_transport());
    let outbox = build_outbox(&store, 1)
        .options(OutboxOptions { lease: LONG_INTERVAL, ..Default::default() });
    let consumer = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let bus = start_relay(test, &transport, &outbox).await;
    transport.on_send(|_| SendBehavior::ConfirmAfter(Latch::default()));
    commit_jobs(&bus, &store, MAIN, &[(0, "a"), (1, "a")]).await;
    calls.wait_for_count(1).await;
    let _other = start_relay(test, &test.new_transport(), &outbox).await;
    transport.disconnect();
    wait_for_outbox_status(&outbox, 2, 0, 0).await;
    calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&consumer, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [0, 0, 1]);
}

pub async fn buses_that_share_a_store_send_only_their_own_rows(test: &TestContext) {
    let (store, calls, transports) =
        (MemoryStore::new(), Calls::<Job>::new(), [test.new_transport(), test.new_transport()]);
    let consumer = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let one = start_relay(test, &transports[0], &Outbox::new("one", store.clone())).await;
    let two = start_relay(test, &transports[1], &Outbox::new("two", store.clone())).await;
    commit_jobs(&one, &store, MAIN, &[(0, "a")]).await;
    commit_jobs(&two, &store, MAIN, &[(1, "a"), (2, "a")]).await;
    calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&consumer, 0, 0).await;
    assert_eq!(transports.map(|transport| transport.attempted_sends("job").len()), [1, 2]);
}

pub async fn an_outbox_gives_any_transport_scheduled_publishes_and_cancelling(test: &TestContext) {
    let (store, calls, delay) = (MemoryStore::new(), Calls::<Job>::new(), Duration::from_secs(4));
    let consumer = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    let builder =
        Bus::builder().outbox(build_outbox(&store, 1)).require(Capability::ScheduledPublish);
    let bus = test.start_bus(builder.require(Capability::CancelSchedule)).await.unwrap();
    let (delayed_options, started_at) = (|| SendOptions::new().delay(delay), Instant::now());

    let mut transaction = store.begin();
    let mut within = bus.within(&store, &mut transaction);
    within.schedule_publish(&job(0), delayed_options()).await.unwrap();
    let staged = within.schedule_send(MAIN, &job(10), delayed_options()).await.unwrap();
    assert_contains_all(
        within.schedule_publish(&job(0), SendOptions::new()).await.unwrap_err(),
        &["delay"],
    );
    transaction.commit();
    bus.cancel(&serde_json::from_value(serde_json::json!(staged)).unwrap()).await.unwrap();
    bus.cancel(&bus.schedule_send(MAIN, &job(11), delayed_options()).await.unwrap()).await.unwrap();
    bus.cancel(&bus.schedule_publish(&job(12), delayed_options()).await.unwrap()).await.unwrap();
    bus.schedule_send(MAIN, &job(1), delayed_options()).await.unwrap();
    bus.publish_with(&job(2), delayed_options()).await.unwrap();
    assert_contains_all(test.client.cancel(&staged).await.unwrap_err(), &["outbox"]);

    let seen = calls.wait_for_count(3).await;
    assert!(seen.iter().all(|call| call.started_at - started_at >= delay));
    // Once no row is unsent, a message that was not cancelled is either handled or counted below.
    let count_unsent = async || {
        let status = bus.outbox().unwrap().status().await.unwrap();
        status.waiting + status.scheduled
    };
    wait_for_value("the unsent rows", 0, count_unsent).await;
    test.shutdown_and_assert_counts(&consumer, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [0, 1, 2]);
}

pub async fn a_row_is_kept_until_it_is_durably_stored_or_handled(test: &TestContext) {
    let (store, calls, fixed) = (MemoryStore::new(), Calls::<Job>::new(), Latch::default());
    let outbox = build_outbox(&store, 2);
    let flaky = calls.handler_failing_until("flaky", &fixed).retry(Retry::fixed(2, MIN_DELAY));
    let bus = Bus::builder()
        .outbox(outbox.clone())
        .endpoint(main_endpoint([calls.succeeding_handler("works"), flaky]))
        .endpoint(Endpoint::new(OTHER).handler(calls.succeeding_handler("elsewhere")));
    let bus = test.start_bus(bus).await.unwrap();
    let mut transaction = store.begin();
    bus.within(&store, &mut transaction).publish(&job(0)).await.unwrap();
    transaction.commit();

    if bus.capabilities().has(Capability::Durability) {
        wait_for_outbox_status(&outbox, 1, 0, 0).await;
        return test.wait_for_count(QueueKind::Error, 1).await;
    }
    wait_for_outbox_status(&outbox, 0, 1, 0).await;
    let dead = outbox.dead().await.unwrap().remove(0);
    assert_contains_all(&dead.error, &["flaky: boom"]);
    fixed.open();
    outbox.retry(&[dead.number]).await.unwrap();
    wait_for_outbox_status(&outbox, 1, 0, 0).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let ran = calls.map_sorted(|call| call.handler);
    assert_eq!(ran, ["elsewhere", "flaky", "flaky", "flaky", "flaky", "flaky", "works"]);
}
