//! Behaviour specific to the memory transport, and transport selection by URL.
//!
//! These run on tokio's paused clock, so times are exact.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{
    Error, SendErrorKind,
    prelude::*,
    transport::{Envelope, FAULT_BOUNDS, Name, Outgoing, QueueKind, Route, Transport},
    transport_for,
};
use surebus_transport_memory::Memory;
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(60 * 60);
const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "tick")]
struct Tick(u32);

/// Each tick that a handler received, with the time since this log was created.
#[derive(Clone)]
struct TickLog(Instant, Arc<Mutex<Vec<(u32, Duration)>>>);

impl TickLog {
    fn new() -> Self {
        Self(Instant::now(), Arc::default())
    }

    fn handler(&self, work: fn(u32, &Context) -> Result<(), HandlerError>) -> Handler {
        let Self(created_at, ticks) = self.clone();
        Handler::new("work", move |Tick(n), ctx: Context| {
            ticks.lock().push((n, created_at.elapsed()));
            std::future::ready(work(n, &ctx))
        })
    }

    fn ticks(&self) -> Vec<(u32, Duration)> {
        self.1.lock().clone()
    }
}

async fn start_consumer(broker: &Memory, handler: Handler) -> Bus {
    let endpoint = Endpoint::new("clock").handler(handler).concurrency(2);
    Bus::builder().endpoint(endpoint).start(broker.clone()).await.unwrap()
}

/// Creates a broker with the URL query `settings`, and a bus that provisions the endpoint `clock`.
async fn start_producer(settings: &str) -> (Memory, Bus) {
    let broker = Memory::from_url(&format!("memory://?{settings}")).unwrap();
    let builder = Bus::builder().peer(Peer::new("clock").subscribes::<Tick>());
    (broker.clone(), builder.start(broker).await.unwrap())
}

fn delayed_by(delay: Duration) -> SendOptions {
    SendOptions::new().delay(delay)
}

#[tokio::test(start_paused = true)]
async fn a_send_to_a_full_queue_waits_for_capacity_and_times_out_without_sending() {
    let (broker, bus) = start_producer("capacity=2").await;
    bus.send_batch("clock", &[Tick(0), Tick(1)]).await.unwrap();
    let error = bus.send("clock", &Tick(9)).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Unavailable);
    assert!(error.to_string().contains("did not start within `send_timeout`"), "{error}");

    let log = TickLog::new();
    let delayed_consumer = async {
        sleep(5 * SECOND).await;
        start_consumer(&broker, log.handler(|_, _| Ok(()))).await
    };
    let (sent, _consumer) = tokio::join!(bus.send("clock", &Tick(2)), delayed_consumer);
    sent.unwrap();
    sleep(HOUR).await;
    let mut ticks = log.ticks();
    ticks.sort();
    assert_eq!(ticks, [0, 1, 2].map(|n| (n, 5 * SECOND)));
}

#[tokio::test(start_paused = true)]
async fn a_publish_that_finds_one_subscriber_full_reaches_none() {
    let (broker, bus) = start_producer("capacity=1").await;
    let peers = ["alarm", "watch"].map(|name| Peer::new(name).subscribes::<Tick>());
    let builder = peers.into_iter().fold(Bus::builder(), |builder, peer| builder.peer(peer));
    let _others = builder.start(broker).await.unwrap();
    bus.send("clock", &Tick(0)).await.unwrap();

    assert_eq!(bus.publish(&Tick(1)).await.unwrap_err().kind(), SendErrorKind::Unavailable);
    for (endpoint, waiting) in [("alarm", 0), ("clock", 1), ("watch", 0)] {
        assert_eq!(bus.waiting(endpoint).await.unwrap(), waiting);
    }
}

#[tokio::test(start_paused = true)]
async fn delayed_sends_are_bounded_too_even_after_they_fall_due() {
    let (_, bus) = start_producer("capacity=2").await;
    let mut accepted = 0;
    for n in 0..10 {
        accepted += u64::from(bus.send_with("clock", &Tick(n), delayed_by(SECOND)).await.is_ok());
        sleep(2 * SECOND).await;
    }
    assert_eq!((accepted, bus.waiting("clock").await.unwrap()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_sends_to_its_own_full_queue_still_drains_it() {
    let ((broker, bus), log) = (start_producer("capacity=2").await, TickLog::new());
    bus.send_batch("clock", &[Tick(6), Tick(6)]).await.unwrap();
    let halve = log.handler(|depth, ctx| {
        if depth > 0 {
            ctx.send("clock", &Tick(depth - 1))?;
            ctx.publish(&Tick(depth - 1))?;
        }
        Ok(())
    });
    let _consumer = start_consumer(&broker, halve).await;
    sleep(SECOND).await;
    assert_eq!((log.ticks().len(), bus.waiting("clock").await.unwrap()), (2 * 127, 0));
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_still_redelivers_and_parks() {
    let ((broker, bus), log) = (start_producer("capacity=1").await, TickLog::new());
    let failing = log.handler(|_, _| Err("boom".into())).redelivery(Redelivery::fixed(2, SECOND));
    let _consumer = start_consumer(&broker, failing).await;
    bus.send_batch("clock", &Vec::from_iter((0..20).map(Tick))).await.unwrap();
    sleep(HOUR).await;
    assert_eq!((log.ticks().len(), bus.errors("clock").count().await.unwrap()), (60, 20));
}

#[tokio::test(start_paused = true)]
async fn retry_and_redelivery_delays_follow_the_paused_clock() {
    let log = TickLog::new();
    let handler = log.handler(|_, _| Err("boom".into())).retry(Retry::linear(3, 10 * SECOND));
    let redelivery = Redelivery::exponential(3, 2 * HOUR).with_cap(5 * HOUR);
    let bus = start_consumer(&Memory::new(), handler.redelivery(redelivery)).await;
    bus.send("clock", &Tick(0)).await.unwrap();
    sleep(24 * HOUR).await;

    let times: Vec<_> = log.ticks().into_iter().map(|(_, time)| time).collect();
    let gaps: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect();
    assert_eq!(gaps, [10, 20, 7200, 10, 20, 14_400, 10, 20, 18_000, 10, 20]);
    assert_eq!(bus.errors("clock").count().await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_delay_of_a_year_is_neither_early_nor_late() {
    let log = TickLog::new();
    let bus = start_consumer(&Memory::new(), log.handler(|_, _| Ok(()))).await;
    bus.send_with("clock", &Tick(0), delayed_by(YEAR)).await.unwrap();
    bus.publish_with(&Tick(1), delayed_by(HOUR)).await.unwrap();
    sleep(YEAR - SECOND).await;
    assert_eq!(bus.delayed("clock").await.unwrap(), 1);
    sleep(2 * SECOND).await;
    assert_eq!(log.ticks(), [(1, HOUR), (0, YEAR)]);
}

#[tokio::test(start_paused = true)]
async fn by_default_an_attempt_has_five_minutes_and_a_drain_25_seconds() {
    let hang = || Handler::new("work", |_: Tick, _: Context| std::future::pending());
    let bus = start_consumer(&Memory::new(), hang()).await;
    bus.send("clock", &Tick(0)).await.unwrap();
    for (wait, parked) in [(299, 0), (2, 1)] {
        sleep(wait * SECOND).await;
        assert_eq!(bus.errors("clock").count().await.unwrap(), parked);
    }

    bus.send("clock", &Tick(1)).await.unwrap();
    sleep(SECOND).await;
    let started_at = Instant::now();
    assert!(matches!(bus.shutdown().await, Err(Error::DrainTimeout)));
    assert_eq!((started_at.elapsed(), bus.waiting("clock").await.unwrap()), (25 * SECOND, 1));
}

#[tokio::test(start_paused = true)]
async fn faults_are_bounded_in_number_size_and_age_and_errors_are_not() {
    let (broker, bus) = start_producer("").await;
    let store = async |queue, n: u32, bytes: usize| {
        let (id, body) = (Some(n.to_string().into()), vec![0; bytes].into());
        let route = Route::Endpoint(Name::new("clock").unwrap(), queue);
        let message = Outgoing::new(route, Envelope { id, body, ..Envelope::default() });
        broker.send(&message).await.unwrap().await.unwrap();
    };
    let faults = bus.faults("clock");
    let oldest = async || faults.browse(&Filter::all().limit(1)).await.unwrap()[0].id().cloned();
    store(QueueKind::Error, 0, 1).await;

    for n in 0..FAULT_BOUNDS.messages + 5 {
        store(QueueKind::Fault, n, 1).await;
    }
    assert_eq!((faults.count().await.unwrap(), oldest().await), (10_000, Some("5".into())));

    for n in 0..5 {
        store(QueueKind::Fault, n, FAULT_BOUNDS.bytes as usize / 4).await;
    }
    assert_eq!((faults.count().await.unwrap(), oldest().await), (4, Some("1".into())));

    sleep(FAULT_BOUNDS.age - SECOND).await;
    assert_eq!(faults.count().await.unwrap(), 4);
    sleep(2 * SECOND).await;
    assert_eq!(faults.count().await.unwrap(), 0);
    sleep(YEAR).await;
    assert_eq!(bus.errors("clock").count().await.unwrap(), 1);
}

#[tokio::test]
async fn a_publish_with_no_subscriber_is_counted() {
    let bus = Bus::builder().start(Memory::new()).await.unwrap();
    bus.publish_batch(&[Tick(0), Tick(1)]).await.unwrap();
    assert_eq!(bus.counters().unrouted, 2);
}

#[tokio::test]
async fn the_url_sets_the_size_limit_and_each_url_is_a_broker_of_its_own() {
    let (_, bus) = start_producer("max_message_size=2").await;
    bus.send("clock", &Tick(99)).await.unwrap();
    let error = bus.send("clock", &Tick(100)).await.unwrap_err();
    assert!(error.to_string().contains("size limit of 2 bytes"), "{error}");
    assert_eq!(start_producer("max_message_size=2").await.1.waiting("clock").await.unwrap(), 0);
}

#[test]
fn an_invalid_memory_url_is_rejected_with_its_cause() {
    for valid_url in ["memory://", " MEMORY:// ", "memory:///?Capacity=5&max_message_size=9"] {
        Memory::from_url(valid_url).unwrap();
    }
    let invalid_cases = [
        ("memory://?capcity=5", r#""capcity"; the settings are: capacity, max_message_size"#),
        ("memory://?capacity=0", "`capacity` in the memory URL must be a whole number from 1"),
        ("memory://?capacity=many", "must be a whole number"),
        ("memory://?capacity=1&capacity=2", "twice"),
        ("memory://shared", "clones of a `Memory`"),
    ];
    for (url, expected) in invalid_cases {
        let error = Memory::from_url(url).unwrap_err().to_string();
        assert!(error.contains(expected), "{url}: {error}");
    }
}

#[test]
fn an_unknown_scheme_lists_the_known_ones_and_repeats_no_credential() {
    for url in ["nats://me:SECRET@127.0.0.1", "me:SECRET@127.0.0.1", "me:SECRET://", ""] {
        let error = transport_for(url).err().unwrap().to_string();
        assert!(error.contains("memory://") && error.contains("amqp://"), "{error}");
        assert!(!error.to_lowercase().contains("secret"), "{error}");
    }
}

/// The `rabbitmq` feature is disabled in plain `cargo test`, and enabled in `scripts/test`.
#[test]
fn a_known_scheme_returns_its_transport_or_names_the_feature_to_enable() {
    for scheme in ["amqp", "amqps"] {
        match transport_for(&format!("{scheme}://me:SECRET@127.0.0.1")) {
            Ok(transport) => assert_eq!(transport.capabilities().transport, "rabbitmq"),
            Err(error) => assert_eq!(
                error.to_string(),
                format!(
                    "{scheme}:// needs the `rabbitmq` feature of surebus; enable it in Cargo.toml, \
                     or with `--features surebus/rabbitmq`"
                )
            ),
        }
    }
}

/// Handles 100 ticks, and then ticks that each send `bytes` bytes that are never confirmed. Returns
/// how many of the latter ran, and the maximum number of concurrent handlers.
async fn measure_unconfirmed_sends(concurrency: usize, bytes: usize) -> (usize, usize) {
    #[derive(Serialize, Deserialize, Message)]
    #[message(name = "text")]
    struct Text(String);

    let (memory, counts) = (Memory::from_url("memory://?capacity=200").unwrap(), Arc::default());
    let work = move |Tick(n), ctx: Context<Arc<Mutex<(usize, usize, usize)>>>| async move {
        {
            let (sent, running, max_running) = &mut *ctx.state().lock();
            (*sent, *running) = (*sent + usize::from(n >= 100), *running + 1);
            *max_running = (*max_running).max(*running);
        }
        sleep(Duration::from_millis(1)).await;
        ctx.state().lock().1 -= 1;
        if n >= 100 {
            ctx.send("full", &Text("x".repeat(bytes)))?;
        }
        Ok(())
    };
    let endpoint =
        Endpoint::new("main").concurrency(concurrency).handler(Handler::new("work", work));
    let builder = Bus::builder().state(Arc::clone(&counts)).peer(Peer::new("full"));
    let bus = builder.endpoint(endpoint).start(memory.clone()).await.unwrap();
    let full = Route::Endpoint(Name::new("full").unwrap(), QueueKind::Input);
    let mut filler = Outgoing::new(full, Envelope::default());
    filler.blocks_settlement = true;
    while tokio::time::timeout(SECOND, memory.send(&filler)).await.is_ok() {}

    bus.send_batch("main", &Vec::from_iter((0..200).map(Tick))).await.unwrap();
    sleep(10 * SECOND).await;
    let (sent, _, max_running) = *counts.lock();
    bus.shutdown().await.unwrap_err();
    let main = Name::new("main").unwrap();
    assert_eq!(
        memory.admin().count_messages(&main, QueueKind::Input).await.unwrap(),
        100,
        "none is completed"
    );
    (sent, max_running)
}

#[tokio::test(start_paused = true)]
async fn a_message_awaiting_send_confirmation_releases_its_concurrency_slot() {
    assert_eq!(measure_unconfirmed_sends(4, 10).await, (4 + 24, 4));
}

#[tokio::test(start_paused = true)]
async fn no_slot_is_released_at_a_concurrency_of_one_or_with_a_large_send() {
    assert_eq!(measure_unconfirmed_sends(1, 10).await, (1, 1));
    assert_eq!(measure_unconfirmed_sends(4, 100_000).await, (4, 4));
}
