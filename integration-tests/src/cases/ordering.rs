//! Ordering by key.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{Flow, Support};
use tokio::time::sleep;

use super::prelude::*;

#[derive(Clone, Debug, Serialize, Deserialize, Message)]
#[message(name = "step")]
struct Step {
    #[message(key)]
    account: u32,
    n: u32,
}

/// `steps_per_account` steps for each of `accounts`, interleaved.
fn build_steps(accounts: u32, steps_per_account: u32) -> Vec<Step> {
    (0..steps_per_account)
        .flat_map(|n| (0..accounts).map(move |account| Step { account, n }))
        .collect()
}

/// Checks that the first completion of each step follows that of the previous step of its account.
#[derive(Clone, Default)]
struct OrderChecker(Arc<OrderState>);

#[derive(Default)]
struct OrderState {
    next: Mutex<HashMap<u32, u32>>,
    completed: AtomicUsize,
    overtaken: Mutex<Vec<Step>>,
    attempts: AtomicU64,
}

impl OrderChecker {
    /// An endpoint on which one attempt in twenty fails, and all fail while `is_down` returns true.
    fn endpoint(
        &self,
        is_down: impl Fn() -> bool + Send + Sync + 'static,
        configure: fn(Handler) -> Handler,
    ) -> Endpoint {
        let state = Arc::clone(&self.0);
        let handler = Handler::new("book", move |step: Step, _: Context| {
            let (state, is_down) = (Arc::clone(&state), is_down());
            async move {
                let random = state
                    .attempts
                    .fetch_add(1, Ordering::Relaxed)
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                    >> 32;
                sleep(MIN_DELAY * (random % 3) as u32).await;
                fail_if(is_down || random % 20 == 7)?;
                let mut next = state.next.lock();
                let next = next.entry(step.account).or_default();
                if step.n > *next {
                    state.overtaken.lock().push(step);
                } else if step.n == *next {
                    *next += 1;
                    state.completed.fetch_add(1, Ordering::Relaxed);
                }
                Ok(())
            }
        });
        let handler = handler.retry(Retry::fixed(3, MIN_DELAY)).timeout(Duration::from_secs(30));
        main_endpoint([configure(handler)]).ordered(Ordered::HoldKey)
    }

    fn healthy_endpoint(&self) -> Endpoint {
        self.endpoint(|| false, |handler| handler)
    }

    /// Waits for `count` completed steps. The timeout restarts with each completion.
    async fn wait_for_count(&self, count: usize) {
        let completed = || self.0.completed.load(Ordering::Relaxed);
        while completed() < count {
            let before = completed();
            wait_until("a step", || {
                completed() > before || before >= count || !self.0.overtaken.lock().is_empty()
            })
            .await;
            assert_eq!(format!("{:?}", self.0.overtaken.lock().first()), "None", "out of order");
        }
    }
}

async fn provision_and_send(test: &TestContext, steps: &[Step]) {
    test.provision_peer(Peer::new(MAIN).ordered().subscribes::<Step>()).await;
    test.client.send_batch(MAIN, steps).await.unwrap();
}

pub async fn order_is_preserved_through_retries_and_a_crash_of_one_of_two_instances(
    test: &TestContext,
) {
    let (accounts, steps_per_account) = select_by_scale((50, 60), (500, 100));
    let (all, checker) = (build_steps(accounts, steps_per_account), OrderChecker::default());
    provision_and_send(test, &all).await;
    let (kill_signal, never) = (Latch::default(), Latch::default());
    let survivor = async {
        checker.wait_for_count(1).await;
        let bus = test.start_endpoint(checker.healthy_endpoint()).await;
        checker.wait_for_count(all.len() / 3).await;
        kill_signal.open();
        bus
    };
    let ((), bus) = tokio::join!(
        test.run_until_killed(checker.healthy_endpoint(), &kill_signal, &never),
        survivor
    );
    checker.wait_for_count(all.len()).await;
    test.wait_for_count(QueueKind::Input, 0).await;
    test.wait_for_count(QueueKind::Error, 0).await;
    bus.shutdown().await.unwrap();
}

pub async fn order_is_preserved_through_pauses_reconnections_and_restarts(test: &TestContext) {
    let (all, checker, transport) =
        (build_steps(10, 300), OrderChecker::default(), test.new_transport());
    provision_and_send(test, &all).await;
    let bus = test.start_endpoint_on(&transport, checker.healthy_endpoint()).await;
    for round in 1..=6 {
        checker.wait_for_count(round * 200).await;
        if round % 2 == 0 {
            transport.disconnect()
        } else {
            bus.pause(MAIN).unwrap()
        }
        sleep(Duration::from_millis(50)).await;
        transport.reconnect();
        bus.resume(MAIN).unwrap();
    }
    checker.wait_for_count(1500).await;
    bus.shutdown().await.unwrap();
    let bus = test.start_endpoint(checker.healthy_endpoint()).await;
    checker.wait_for_count(all.len()).await;
    test.wait_for_count(QueueKind::Error, 0).await;
    bus.shutdown().await.unwrap();
}

pub async fn order_is_preserved_through_a_circuit_breaker_and_its_probes(test: &TestContext) {
    let (all, checker, fixed) = (build_steps(10, 20), OrderChecker::default(), Latch::default());
    provision_and_send(test, &all).await;
    let (downstream, state) = (fixed.clone(), Arc::clone(&checker.0));
    let is_down = move || state.completed.load(Ordering::Relaxed) > 50 && !downstream.is_open();
    let breaker = |handler: Handler| {
        handler.circuit_breaker(CircuitBreaker::new(5, Duration::from_millis(100)))
    };
    let bus = test.start_endpoint(checker.endpoint(is_down, breaker)).await;
    wait_until("three cool-downs", || test.logs().matches("paused for").count() >= 3).await;
    fixed.open();

    checker.wait_for_count(all.len()).await;
    assert_eq!(bus.health().endpoints[0].flow, Flow::Open);
    test.wait_for_count(QueueKind::Error, 0).await;
}

pub async fn published_messages_keep_their_order(test: &TestContext) {
    let (all, checker) = (build_steps(5, 40), OrderChecker::default());
    provision_and_send(test, &[]).await;
    let _bus = test.start_endpoint(checker.healthy_endpoint()).await;
    test.client.publish_batch(&all).await.unwrap();
    checker.wait_for_count(all.len()).await;
}

pub async fn keys_run_concurrently_up_to_the_limit_and_each_key_sequentially(test: &TestContext) {
    let (calls, meter) = (Calls::<Step>::new(), ConcurrencyMeter::new());
    provision_and_send(test, &build_steps(5, 3)).await;
    let bus = test
        .start_endpoint(
            main_endpoint([meter.handler(&calls, "work")])
                .concurrency(3)
                .ordered(Ordered::ParkAndContinue),
        )
        .await;
    meter.assert_limit(3, 2).await;
    assert_eq!(calls.map_calls(|call| call.message.n)[..3], [0, 0, 0]);
    assert!(calls.all().iter().all(|call| call.key == Some(call.message.account.to_string())));
    calls.wait_for_count(15).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn held_keys_show_in_health_and_stall_no_other(test: &TestContext) {
    let (calls, handled, fixed) =
        (Calls::<Step>::new(), Arc::new(SeenIds::default()), Latch::default());
    provision_and_send(test, &build_steps(6, 10)).await;
    let (seen, is_fixed) = (Arc::clone(&handled), fixed.clone());
    let handler = calls.sync_handler("work", move |step, _| {
        fail_if(step.account < 3 && !is_fixed.is_open())
            .map(|()| seen.add(step.account * 10 + step.n))
    });
    let handler = handler.retry(Retry::fixed(2, Duration::from_millis(20)));
    let bus = test
        .start_endpoint(main_endpoint([handler]).concurrency(2).ordered(Ordered::HoldKey))
        .await;

    let read_held_keys =
        async || Vec::from_iter(BTreeSet::from_iter(bus.health().endpoints[0].held_keys.clone()));
    wait_for_value("the held keys", ["0", "1", "2"].map(String::from).into(), read_held_keys).await;
    wait_for_value("the steps of the other keys", 30, async || handled.len()).await;
    assert!(calls.all().iter().all(|call| call.message.account >= 3 || call.message.n == 0));
    fixed.open();
    wait_for_value("every step", 60, async || handled.len()).await;
    assert!(read_held_keys().await.is_empty());
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn an_exhausted_message_can_be_parked_so_that_its_key_continues(test: &TestContext) {
    let calls = Calls::<Step>::new();
    provision_and_send(test, &build_steps(1, 3)).await;
    let handler = calls
        .sync_handler("work", |step, _| fail_if(step.n == 1))
        .retry(Retry::fixed(2, MIN_DELAY));
    let bus = test.start_endpoint(main_endpoint([handler]).ordered(Ordered::ParkAndContinue)).await;
    calls.wait_for_count(4).await;
    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    assert_eq!(
        (calls.map_calls(|call| call.message.n), parked.envelope().key.as_deref()),
        (vec![0, 1, 1, 2], Some("0"))
    );
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
}

pub async fn redelivery_on_an_ordered_endpoint_requires_allow_overtaking(test: &TestContext) {
    let calls = Calls::<Step>::new();
    provision_and_send(test, &build_steps(1, 3)).await;
    let endpoint = |ordered| {
        let handler =
            calls.sync_handler("work", |step, ctx| fail_if(step.n == 0 && ctx.redeliveries() == 0));
        main_endpoint([handler.redelivery(Redelivery::fixed(1, MIN_DELAY))]).ordered(ordered)
    };
    let error = test
        .start_bus(Bus::builder().endpoint(endpoint(Ordered::ParkAndContinue)))
        .await
        .unwrap_err();
    assert_contains_all(error, &["work", "overtake", "AllowOvertaking"]);

    let bus = test.start_endpoint(endpoint(Ordered::AllowOvertaking)).await;
    calls.wait_for_count(4).await;
    assert_eq!(calls.map_calls(|call| call.message.n), [0, 1, 2, 0]);
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn a_key_held_past_the_maximum_hold_duration_is_released_and_keeps_its_order(
    test: &TestContext,
) {
    let (all, checker, fixed, mut transport) =
        (build_steps(2, 5), OrderChecker::default(), Latch::default(), test.new_transport());
    provision_and_send(test, &all).await;
    transport.capabilities.limits.longest_hold = Some(Duration::from_secs(2));
    let downstream = fixed.clone();
    let configure = |handler: Handler| {
        handler.retry(Retry::fixed(1, Duration::from_millis(50))).timeout(Duration::from_secs(1))
    };
    let _bus = test
        .start_endpoint_on(&transport, checker.endpoint(move || !downstream.is_open(), configure))
        .await;
    // Each key is logged once for each time that it is received.
    wait_until("the keys to be redelivered", || test.logs().matches("holding a key").count() >= 6)
        .await;
    fixed.open();
    checker.wait_for_count(all.len()).await;
    test.wait_for_count(QueueKind::Error, 0).await;
}

pub async fn an_ordered_endpoint_paused_in_an_outage_is_ready_after_it_and_resumes(
    test: &TestContext,
) {
    let (calls, latch, transport) = (Calls::<Step>::new(), Latch::default(), test.new_transport());
    provision_and_send(test, &build_steps(1, 2)).await;
    let handler_latch = latch.clone();
    let handler = calls.async_handler("work", move |_, _| {
        let handler_latch = handler_latch.clone();
        async move {
            let started_before_outage = !handler_latch.is_open();
            handler_latch.opened().await;
            fail_if(started_before_outage)
        }
    });
    let handler = handler.retry(Retry::fixed(2, MIN_DELAY)).timeout(Duration::from_secs(100));
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([handler]).ordered(Ordered::HoldKey))
        .await;
    calls.wait_for_count(1).await;
    transport.disconnect();
    wait_until("the outage to be reported", || bus.health().endpoints[0].problem.is_some()).await;
    bus.pause(MAIN).unwrap();
    transport.reconnect();
    wait_until("readiness", || bus.health().is_ready()).await;

    // The attempt that outlived its receiver releases its message only now.
    let earlier_releases = test.release_count();
    latch.open();
    wait_until("the release", || test.release_count() > earlier_releases).await;
    bus.resume(MAIN).unwrap();
    calls.wait_for_count(3).await;
    assert_eq!(calls.map_calls(|call| call.message.n), [0, 0, 1]);
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
}

pub async fn without_ordering_by_key_an_ordered_endpoint_is_refused(test: &TestContext) {
    let mut transport = test.new_transport();
    transport.capabilities.ordering_by_key = Support::Unsupported;
    let endpoint = main_endpoint([Calls::<Step>::new().succeeding_handler("work")]);
    let builder = Bus::builder().endpoint(endpoint.ordered(Ordered::HoldKey));
    let error = test.start_bus_on(&transport, builder).await.unwrap_err();
    assert_contains_all(error, &[MAIN, "ordering by key"]);
}
