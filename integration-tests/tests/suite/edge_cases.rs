//! Rare interleavings and panicking handlers, on the memory transport and tokio's paused clock.

use std::{
    fmt,
    future::{pending, ready},
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{
    prelude::*,
    transport::{Envelope, Name, Outgoing, QueueKind, Route, Transport},
};
use surebus_transport_memory::Memory;
use tokio::time::sleep;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(60 * 60);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "outer")]
struct Outer(#[message(key)] u32);

#[derive(Serialize, Deserialize, Message)]
#[message(name = "inner", response = Outer)]
struct Inner;

/// Handler state that gives a handler access to its own bus.
type SharedBus = Arc<OnceLock<Bus>>;

async fn start_bus(broker: &Memory, front: Handler<SharedBus>, back: Handler<SharedBus>) -> Bus {
    let shared_bus = SharedBus::default();
    let builder = Bus::builder()
        .state(Arc::clone(&shared_bus))
        .endpoint(Endpoint::new("front").handler(front))
        .endpoint(Endpoint::new("back").handler(back));
    let bus = builder.start(broker.clone()).await.unwrap();
    shared_bus.get_or_init(|| bus).clone()
}

async fn count_waiting_and_parked(bus: &Bus) -> (u64, u64) {
    (bus.waiting("front").await.unwrap(), bus.errors("front").count().await.unwrap())
}

async fn enqueue_suspect(broker: &Memory) {
    let suspect =
        Envelope { message_type: Some("outer".into()), body: "1".into(), ..Envelope::default() };
    let route = Route::Endpoint(Name::new("front").unwrap(), QueueKind::Quarantine);
    broker.send(&Outgoing::new(route, suspect)).await.unwrap().await.unwrap();
}

/// Shuts the bus down while a handler without retries or redeliveries dispatches to `back`.
async fn shut_down_during_dispatch(back: Handler<SharedBus>) -> (u64, u64) {
    let front = Handler::new("front", |_: Outer, ctx: Context<SharedBus>| async move {
        ctx.state().get().unwrap().dispatch(&Inner).await.or_permanent()
    });
    let bus = start_bus(&Memory::new(), front, back).await;
    bus.send("front", &Outer(0)).await.unwrap();
    sleep(SECOND).await;
    let _ = bus.shutdown().await;
    count_waiting_and_parked(&bus).await
}

#[tokio::test(start_paused = true)]
async fn a_draining_handler_may_finish_the_retries_of_its_dispatch() {
    let back = Handler::new("back", |_: Inner, ctx: Context<SharedBus>| {
        ready(if ctx.attempt() == 1 { Err("boom".into()) } else { Ok(()) })
    });
    assert_eq!(shut_down_during_dispatch(back.retry(Retry::fixed(2, 5 * SECOND))).await, (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_dispatch_cancelled_by_the_drain_timeout_parks_nothing() {
    let back = Handler::new("back", |_: Inner, _: Context<SharedBus>| pending());
    assert_eq!(shut_down_during_dispatch(back).await, (1, 0));
}

/// Sends a message whose handler makes a request on its own bus 1s after this function returns.
async fn start_delayed_request(broker: &Memory) -> Bus {
    let front = Handler::new("front", |Outer(n), ctx: Context<SharedBus>| async move {
        if n == 0 {
            sleep(2 * SECOND).await;
            let bus = ctx.state().get().unwrap();
            bus.request_with("back", &Inner, SendOptions::new(), 5 * SECOND).await?;
        }
        Ok(())
    });
    let back = Handler::responder("back", |_: Inner, _: Context<SharedBus>| ready(Ok(Outer(0))));
    let bus = start_bus(broker, front, back).await;
    bus.send("front", &Outer(0)).await.unwrap();
    sleep(SECOND).await;
    bus
}

#[tokio::test(start_paused = true)]
async fn a_request_that_a_shutdown_leaves_unanswered_parks_nothing() {
    let bus = start_delayed_request(&Memory::new()).await;
    bus.shutdown().await.unwrap();
    assert_eq!(count_waiting_and_parked(&bus).await, (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_a_suspect_leaves_unanswered_parks_nothing() {
    let broker = Memory::new();
    let bus = start_delayed_request(&broker).await;
    enqueue_suspect(&broker).await;
    sleep(HOUR).await;
    assert_eq!(count_waiting_and_parked(&bus).await, (0, 0));
}

/// Panics in `Display` (0), in `source` (1), or on drop (2 and above).
#[derive(Debug)]
struct PanickingError(u32);

impl fmt::Display for PanickingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        assert!(self.0 != 0, "injected panic");
        f.write_str("panicking error")
    }
}

impl std::error::Error for PanickingError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        assert!(self.0 != 1, "injected panic");
        None
    }
}

impl Drop for PanickingError {
    fn drop(&mut self) {
        assert!(self.0 < 2, "injected panic");
    }
}

async fn start_single_handler_bus(handler: Handler) -> Bus {
    let endpoint = Endpoint::new("front").concurrency(1).handler(handler);
    Bus::builder().endpoint(endpoint).start(Memory::new()).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_an_error_or_in_a_cancelled_attempt_is_a_failed_attempt() {
    let bus = start_single_handler_bus(Handler::new("front", |Outer(n), _: Context| async move {
        let error = PanickingError(n);
        if n == 3 {
            pending::<()>().await;
        }
        Err(error.into())
    }))
    .await;
    bus.send_batch("front", &[0, 1, 2, 3].map(Outer)).await.unwrap();
    sleep(HOUR).await;
    let parked =
        bus.errors("front").browse(&Filter::all().error_contains("injected panic")).await.unwrap();
    assert_eq!((parked.len(), bus.health().is_ready()), (4, true));
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_background_task_stops_the_bus_with_an_error() {
    // A panic's payload is the only value from a handler that is dropped outside its attempt.
    let bus = start_single_handler_bus(Handler::new("front", |_: Outer, _: Context| async {
        std::panic::panic_any(PanickingError(2))
    }))
    .await;
    bus.send("front", &Outer(0)).await.unwrap();
    let error = bus.run_until(sleep(HOUR)).await.unwrap_err();
    assert!(error.to_string().contains("panicked"), "{error}");
    assert_eq!((bus.health().is_live(), count_waiting_and_parked(&bus).await), (false, (1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_held_key_that_trips_the_breaker_does_not_block_probes_of_other_keys() {
    let handler = Handler::new("front", |Outer(n), _: Context| {
        ready(if n == 0 { Err("boom".into()) } else { Ok(()) })
    });
    let handler = handler.circuit_breaker(CircuitBreaker::new(2, 60 * SECOND));
    let endpoint = Endpoint::new("front").ordered(Ordered::HoldKey).handler(handler);
    let bus = Bus::builder().endpoint(endpoint).start(Memory::new()).await.unwrap();
    bus.send("front", &Outer(0)).await.unwrap();
    sleep(10 * SECOND).await;
    bus.send_batch("front", &[1, 2, 3].map(Outer)).await.unwrap();
    sleep(HOUR).await;
    bus.shutdown().await.unwrap();
    assert_eq!(count_waiting_and_parked(&bus).await, (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_message_interrupted_by_a_suspect_is_not_overtaken() {
    type CompletedIds = Arc<Mutex<Vec<String>>>;
    let (broker, completed_ids) = (Memory::new(), CompletedIds::default());
    let started_at = tokio::time::Instant::now();
    let book = Handler::new("book", move |_: Outer, ctx: Context<CompletedIds>| async move {
        if ctx.message_id() == "first" && started_at.elapsed() < 30 * SECOND {
            return Err("boom".into());
        }
        ctx.state().lock().push(ctx.message_id().to_owned());
        Ok(())
    });
    let book = book.retry(Retry::fixed(2, 60 * SECOND));
    let front = Handler::new("front", |_: Outer, _: Context| ready(Ok(())));
    let builder = Bus::builder()
        .endpoint(Endpoint::new("front").handler(front))
        .state(Arc::clone(&completed_ids))
        .endpoint(Endpoint::new("ledger").ordered(Ordered::HoldKey).handler(book));
    let bus = builder.start(broker.clone()).await.unwrap();
    for id in ["first", "second"] {
        bus.send_with("ledger", &Outer(0), SendOptions::new().id(id)).await.unwrap();
    }
    sleep(SECOND).await;
    enqueue_suspect(&broker).await;
    sleep(HOUR).await;
    assert_eq!(*completed_ids.lock(), ["first", "second"]);
}
