//! Deduplication by the inbox, with leases and with transactions.

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use surebus::{
    Flow, InboxOptions, MemoryStore, Replay,
    store::{InboxKey, InboxStore, Lease, LeaseOutcome},
    transport::{Name, Outgoing, Route, Transport},
};

use super::{
    outbox::{build_outbox, wait_for_outbox_status},
    prelude::*,
};

/// The numbers of the jobs whose transactions have committed.
#[derive(Clone, Default)]
struct Effects(Arc<Mutex<Vec<u32>>>);

impl Effects {
    /// A transactional handler that records the job's number on commit, and returns `after_write`.
    fn handler(
        &self,
        name: &str,
        after_write: impl Fn(&Job, &Context) -> Result<(), HandlerError> + Send + Sync + 'static,
    ) -> Handler {
        let effects = self.clone();
        Handler::transactional(name, move |job: Job, ctx: Context, mut tx: Tx<MemoryStore>| {
            let effects = effects.clone();
            tx.on_commit(move || effects.0.lock().push(job.n));
            std::future::ready(after_write(&job, &ctx))
        })
    }

    fn all(&self) -> Vec<u32> {
        self.0.lock().clone()
    }
}

fn inbox_with_lease(store: &MemoryStore, lease: Duration) -> Inbox {
    Inbox::new(store.clone()).options(InboxOptions { lease, ..Default::default() })
}

/// A lease on the message `id`, for an owner that is not the bus.
fn external_lease(endpoint: &str, handler: &str) -> Lease {
    let key =
        InboxKey { endpoint: endpoint.into(), handler: handler.into(), message_id: "id".into() };
    Lease { key, owner: 1 }
}

async fn send_job(test: &TestContext, id: &str) {
    test.send_raw(&external_job(id, &[])).await;
}

/// Sends `envelope` marked as a copy, which bypasses a broker's duplicate detection.
async fn send_duplicate(test: &TestContext, envelope: Envelope) {
    let route = Route::Endpoint(Name::new(MAIN).unwrap(), QueueKind::Input);
    let mut copy = Outgoing::new(route, envelope);
    copy.is_copy = true;
    test.client_transport.send(&copy).await.unwrap().await.unwrap();
}

pub async fn a_duplicate_is_completed_undecoded_and_counted(test: &TestContext) {
    let (calls, effects) = (Calls::<Job>::new(), Effects::default());
    let handlers =
        [calls.succeeding_handler("leased"), effects.handler("transactional", |_, _| Ok(()))];
    let bus =
        test.start_endpoint(main_endpoint(handlers).inbox(Inbox::new(MemoryStore::new()))).await;
    let ids = ["id", "ID", "i d", "i  d", "\u{e9}", "e\u{301}"];
    join_all(ids.map(|id| send_job(test, id))).await;
    wait_until("the first deliveries", || (calls.len(), effects.all().len()) == (6, 6)).await;
    for id in ids {
        send_duplicate(test, Envelope { body: "not JSON".into(), ..external_job(id, &[]) }).await;
    }
    wait_for_value("the duplicates", 6, async || bus.counters().duplicates).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!((calls.len(), effects.all().len()), (6, 6));
}

pub async fn each_endpoint_of_one_store_handles_the_event_that_it_published(test: &TestContext) {
    let (store, calls, effects) = (MemoryStore::new(), Calls::<Job>::new(), Effects::default());
    let handlers =
        || [calls.succeeding_handler("leased"), effects.handler("transactional", |_, _| Ok(()))];
    let other = handlers().into_iter().fold(Endpoint::new(OTHER), Endpoint::handler);
    let builder = Bus::builder().inbox(Inbox::new(store.clone())).outbox(build_outbox(&store, 1));
    let bus =
        test.start_bus(builder.endpoint(main_endpoint(handlers())).endpoint(other)).await.unwrap();
    let mut transaction = store.begin();
    bus.within(&store, &mut transaction).publish(&job(7)).await.unwrap();
    transaction.commit();
    calls.wait_for_count(2).await;
    wait_for_value("the effects", vec![7, 7], async || effects.all()).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.endpoint), [MAIN, OTHER]);
    assert_eq!(bus.counters().duplicates, 0);
}

pub async fn a_leased_message_runs_after_the_lease_expires_and_uses_no_attempt(test: &TestContext) {
    let (store, calls, lease) = (MemoryStore::new(), Calls::<Job>::new(), Duration::from_secs(2));
    let work = main_endpoint([calls.succeeding_handler("work")]);
    let ordered = Endpoint::new(OTHER)
        .handler(calls.succeeding_handler("work"))
        .ordered(Ordered::ParkAndContinue);
    let builder = Bus::builder().inbox(Inbox::new(store.clone())).endpoint(work).endpoint(ordered);
    let bus = test.start_bus(builder).await.unwrap();
    let leases = [MAIN, OTHER].map(|endpoint| external_lease(endpoint, "work"));
    let started_at = Instant::now();
    store.acquire_leases(&leases, lease).await.unwrap();
    test.client.publish_with(&job(0), SendOptions::new().id("id").key("key")).await.unwrap();

    let seen = calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert!(seen.iter().all(|call| call.started_at - started_at >= lease));
    assert_eq!(calls.map_calls(|call| (call.attempt, call.redeliveries)), [(1, 0); 2]);
}

pub async fn a_lease_is_renewed_for_as_long_as_its_handler_runs(test: &TestContext) {
    let (calls, latch, lease) = (Calls::<Job>::new(), Latch::default(), Duration::from_secs(2));
    let inbox = inbox_with_lease(&MemoryStore::new(), lease);
    let bus = test
        .start_endpoint(main_endpoint([calls.blocking_handler("work", &latch)]).inbox(inbox))
        .await;
    send_job(test, "id").await;
    calls.wait_for_count(1).await;
    tokio::time::sleep(lease).await;
    send_duplicate(test, external_job("id", &[])).await;
    tokio::time::sleep(lease / 2).await;
    latch.open();
    wait_for_value("the duplicates", 1, async || bus.counters().duplicates).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.len(), 1);
}

pub async fn only_success_is_recorded_and_a_replay_does_not_bypass_it(test: &TestContext) {
    let (calls, effects, fixed) = (Calls::<Job>::new(), Effects::default(), Latch::default());
    let is_fixed = fixed.clone();
    let handlers = [
        calls.succeeding_handler("works"),
        with_retry_and_redelivery(test, calls.handler_failing_until("leased", &fixed)),
        with_retry_and_redelivery(
            test,
            effects.handler("transactional", move |_, _| fail_if(!is_fixed.is_open())),
        ),
    ];
    let inbox = inbox_with_lease(&MemoryStore::new(), Duration::from_secs(3600));
    let bus = test.start_endpoint(main_endpoint(handlers).inbox(inbox)).await;
    send_job(test, "id").await;
    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    let attempts = parked.attempts().unwrap() as usize;
    assert_eq!((calls.len(), effects.all()), (1 + attempts, vec![]));

    fixed.open();
    test.client.errors(MAIN).replay_to(Replay::AllHandlers, &Filter::all()).await.unwrap();
    wait_for_value("the effects", vec![0], async || effects.all()).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_calls(|call| call.handler)[1 + attempts..], ["leased"]);
}

pub async fn a_transactional_handlers_sends_commit_with_its_writes(test: &TestContext) {
    let (store, effects, notes) = (MemoryStore::new(), Effects::default(), Calls::<Note>::new());
    let work = effects.handler("work", |job, ctx| {
        ctx.send(MAIN, &note(job.n * 10 + ctx.attempt()))?;
        ctx.publish_with(&note(100 + job.n), SendOptions::new().delay(MIN_DELAY))?;
        fail_if(job.n == 2 || ctx.attempt() == 1)
    });
    let ignore_second_failure = async |ctx: Context, next: Next| match next.run().await {
        Err(_) if ctx.attempt() == 2 => ctx.send(MAIN, &note(0)).map(drop),
        result => result,
    };
    let work = work.retry(Retry::fixed(2, MIN_DELAY)).middleware(ignore_second_failure);
    let builder = Bus::builder().inbox(Inbox::new(store.clone())).outbox(build_outbox(&store, 1));
    let bus = test
        .start_bus(builder.endpoint(main_endpoint([work, notes.succeeding_handler("read")])))
        .await
        .unwrap();
    let sent = test.client.send_batch(MAIN, &[job(1), job(2)]).await.unwrap();

    notes.wait_for_count(3).await;
    wait_for_outbox_status(bus.outbox().unwrap(), 3, 0, 0).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(effects.all(), [1]);
    let cause = |index: usize| Some(sent[index].to_string());
    let expected = [(0, cause(1)), (12, cause(0)), (101, cause(0))];
    assert_eq!(notes.map_sorted(|call| (call.message.n, call.causation_id)), expected);
}

pub async fn a_store_outage_pauses_the_endpoint_and_parks_nothing(test: &TestContext) {
    let (store, calls, effects) = (MemoryStore::new(), Calls::<Job>::new(), Effects::default());
    let (failing_store, has_failed) = (store.clone(), Latch::default());
    let in_one = effects.handler("transactional", move |job, _| {
        if job.n > 0 || has_failed.is_open() {
            return Ok(());
        }
        has_failed.open();
        failing_store.set_down(true);
        Err("statement failed: the store is down".into())
    });
    let endpoint = main_endpoint([in_one, calls.succeeding_handler("leased")])
        .inbox(Inbox::new(store.clone()));
    let bus = test.start_endpoint(endpoint).await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    let read_flow = async || bus.health().endpoints[0].flow;
    wait_for_value("the flow", Flow::CoolingDown, read_flow).await;
    assert_contains_all(bus.health().endpoints[0].tripped_by.clone().unwrap(), &["inbox", "down"]);
    test.client.send_batch(MAIN, &jobs(10)[1..]).await.unwrap();
    tokio::time::sleep(Duration::from_millis(2500)).await;
    assert!(bus.health().is_ready() && calls.len() <= 1 && effects.all().is_empty());

    store.set_down(false);
    wait_until("every job", || (calls.len(), effects.all().len()) == (10, 10)).await;
    wait_for_value("the flow", Flow::Open, read_flow).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), Vec::from_iter(0..10));
}

pub async fn a_crash_reruns_only_the_unfinished_handlers(test: &TestContext) {
    let (calls, effects, kill_signal) = (Calls::<Job>::new(), Effects::default(), Latch::default());
    let (store, never) = (MemoryStore::new(), Latch::default());
    let inbox = inbox_with_lease(&store, Duration::from_secs(1));
    let finished =
        || [calls.succeeding_handler("done"), effects.handler("transactional", |_, _| Ok(()))];
    test.provision_peer(Peer::new(MAIN)).await;
    send_job(test, "id").await;
    let crashing_endpoint = main_endpoint(finished())
        .handler(calls.blocking_handler("blocked", &never))
        .inbox(inbox.clone());
    let kill = async {
        calls.wait_for_count(2).await;
        wait_for_value("the commit", vec![0], async || effects.all()).await;
        // A lease of zero duration reads the record, and blocks no other owner.
        let leases = [external_lease(MAIN, "done")];
        let read_record = async || store.acquire_leases(&leases, Duration::ZERO).await.unwrap();
        wait_for_value("the inbox record", vec![LeaseOutcome::Done], read_record).await;
        kill_signal.open();
    };
    tokio::join!(test.run_until_killed(crashing_endpoint, &kill_signal, &never), kill);

    let bus = test
        .start_endpoint(
            main_endpoint(finished()).handler(calls.succeeding_handler("blocked")).inbox(inbox),
        )
        .await;
    calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.handler), ["blocked", "blocked", "done"]);
    assert_eq!(effects.all(), [0]);
}

pub async fn a_stale_lease_does_not_hide_a_poison_message_from_the_crash_guard(test: &TestContext) {
    let (inbox, shutdown_signal) =
        (inbox_with_lease(&MemoryStore::new(), Duration::from_secs(1)), Latch::default());
    test.provision_peer(Peer::new(MAIN)).await;
    send_job(test, "id").await;
    let restart_loop = async {
        for _ in 0..12 {
            let kill_signal = Latch::default();
            let handler_kill_signal = kill_signal.clone();
            let handler = Handler::new("work", move |_: Job, _: Context| {
                handler_kill_signal.open();
                pending()
            });
            test.run_until_killed(
                main_endpoint([handler]).inbox(inbox.clone()),
                &kill_signal,
                &shutdown_signal,
            )
            .await;
            if !kill_signal.is_open() {
                return;
            }
        }
        panic!("the process is in a crash loop");
    };
    let monitor = async {
        while test.client.errors(MAIN).count().await.unwrap() == 0 {
            tokio::time::sleep(LOOP_INTERVAL).await;
        }
        shutdown_signal.open();
    };
    tokio::join!(restart_loop, monitor);
    assert_eq!(test.wait_for_parked::<1>(QueueKind::Error).await[0].reason(), Reason::Crashed);
}
