//! Property tests of concurrency and rate limits, on the memory transport and tokio's paused clock.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde::{Deserialize, Serialize};
use surebus::prelude::*;
use surebus_transport_memory::Memory;
use tokio::time::{Instant, sleep};

#[derive(Clone, Debug, Serialize, Deserialize, Message)]
#[message(name = "task")]
struct Task {
    n: usize,
    #[message(key)]
    key: u8,
    millis: u64,
    failures: u32,
}

#[derive(Clone, Debug)]
struct LimitSettings {
    concurrency: usize,
    limit: usize,
    rate: (u32, u64),
    breaker: Option<u32>,
    ordered: bool,
    /// The milliseconds before each alternating pause and resume.
    toggle_intervals: Vec<u64>,
}

#[derive(Default)]
struct ExecutionLog {
    start_times: Vec<Instant>,
    running: Vec<Task>,
    max_running: usize,
    key_ran_concurrently: bool,
    attempt_counts: std::collections::HashMap<usize, u32>,
    completed: Vec<Task>,
}

async fn run_task(task: Task, ctx: Context<Arc<Mutex<ExecutionLog>>>) -> Result<(), HandlerError> {
    {
        let log = &mut *ctx.state().lock();
        log.start_times.push(Instant::now());
        log.key_ran_concurrently |= log.running.iter().any(|other| other.key == task.key);
        log.running.push(task.clone());
        log.max_running = log.max_running.max(log.running.len());
    }
    sleep(Duration::from_millis(task.millis)).await;
    let log = &mut *ctx.state().lock();
    log.running.retain(|other| other.n != task.n);
    let attempt_count = log.attempt_counts.entry(task.n).or_default();
    *attempt_count += 1;
    if *attempt_count <= task.failures {
        return Err("boom".into());
    }
    log.completed.push(task);
    Ok(())
}

async fn run_scenario(settings: &LimitSettings, tasks: &[Task]) -> ExecutionLog {
    let handler = Handler::new("work", run_task)
        .retry(Retry::fixed(3, Duration::from_millis(30)))
        .concurrency_limit(settings.limit)
        .rate_limit(RateLimit::new(settings.rate.0, Duration::from_millis(settings.rate.1)));
    let breaker =
        settings.breaker.map(|failures| CircuitBreaker::new(failures, Duration::from_secs(1)));
    let endpoint = Endpoint::new("tasks")
        .concurrency(settings.concurrency)
        .handler(breaker.into_iter().fold(handler, Handler::circuit_breaker));
    let endpoint =
        if settings.ordered { endpoint.ordered(Ordered::ParkAndContinue) } else { endpoint };
    let log = Arc::<Mutex<ExecutionLog>>::default();
    let bus = Bus::builder()
        .state(Arc::clone(&log))
        .endpoint(endpoint)
        .start(Memory::new())
        .await
        .unwrap();
    bus.send_batch("tasks", tasks).await.unwrap();
    for (index, millis) in settings.toggle_intervals.iter().enumerate() {
        sleep(Duration::from_millis(*millis)).await;
        if index % 2 == 0 { bus.pause("tasks") } else { bus.resume("tasks") }.unwrap();
    }
    bus.resume("tasks").unwrap();
    sleep(Duration::from_secs(3600)).await;
    assert_eq!(bus.errors("tasks").count().await.unwrap(), 0);
    bus.shutdown().await.unwrap();
    std::mem::take(&mut *log.lock())
}

prop_compose! {
    fn generate_settings()(
        concurrency in 1..12usize,
        limit in 1..12usize,
        rate in (1..20u32, 1..2000u64),
        breaker in proptest::option::of(1..4u32),
        ordered: bool,
        toggle_intervals in vec(0..500u64, 0..10),
    ) -> LimitSettings {
        LimitSettings { concurrency, limit, rate, breaker, ordered, toggle_intervals }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_limit_is_ever_exceeded_and_no_message_is_starved(
        settings in generate_settings(),
        task_parameters in vec((0..5u8, 0..300u64, 0..3u32), 1..40),
    ) {
        let task = |(n, (key, millis, failures))| Task { n, key, millis, failures };
        let tasks: Vec<_> = task_parameters.into_iter().enumerate().map(task).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let log = runtime.block_on(run_scenario(&settings, &tasks));

        prop_assert!(log.max_running <= settings.concurrency.min(settings.limit));
        for start_times in log.start_times.windows(settings.rate.0 as usize + 1) {
            prop_assert!(start_times[start_times.len() - 1] - start_times[0] >= Duration::from_millis(settings.rate.1));
        }
        let mut completed: Vec<_> = log.completed.iter().map(|task| (task.key, task.n)).collect();
        if settings.ordered {
            completed.sort_by_key(|(key, _)| *key);
            prop_assert!(completed.is_sorted() && !log.key_ran_concurrently, "{completed:?}");
        }
        completed.sort_by_key(|(_, n)| *n);
        prop_assert_eq!(completed, tasks.iter().map(|task| (task.key, task.n)).collect::<Vec<_>>());
    }
}

#[tokio::test(start_paused = true)]
async fn a_dispatch_overtakes_a_limited_delivery_that_waits_for_the_dispatchers_permit() {
    #[derive(Serialize, Deserialize, Message)]
    #[message(name = "outer")]
    struct Outer;
    type State = Arc<std::sync::OnceLock<Bus>>;

    let new_task = || Task { n: 0, key: 0, millis: 0, failures: 0 };
    let dispatch = move |_: Outer, ctx: Context<State>| async move {
        sleep(Duration::from_secs(1)).await;
        Ok(ctx.state().get().unwrap().dispatch(&new_task()).await?)
    };
    let call_count = Arc::<AtomicUsize>::default();
    let new_handler = || {
        let call_count = Arc::clone(&call_count);
        Handler::new("limited", move |_: Task, _: Context<State>| {
            call_count.fetch_add(1, Ordering::Relaxed);
            std::future::ready(Ok(()))
        })
    };
    let rate_limit = RateLimit::new(10, Duration::from_secs(1));
    for limited in [new_handler().rate_limit(rate_limit), new_handler().concurrency_limit(1)] {
        let endpoint = Endpoint::new("tasks").ordered(Ordered::ParkAndContinue).concurrency(1);
        let endpoint = endpoint.handler(Handler::new("outer", dispatch)).handler(limited);
        let state = State::default();
        let builder = Bus::builder().state(Arc::clone(&state)).endpoint(endpoint);
        let bus = builder.start(Memory::new()).await.unwrap();
        state.set(bus.clone()).unwrap();
        bus.send("tasks", &Outer).await.unwrap();
        sleep(Duration::from_millis(500)).await;
        bus.send("tasks", &new_task()).await.unwrap();

        sleep(Duration::from_secs(2)).await;
        assert_eq!(call_count.swap(0, Ordering::Relaxed), 2);
        assert_eq!(bus.errors("tasks").count().await.unwrap(), 0);
    }
}
