//! The handler that every target runs, which also verifies that each message arrives.

use std::{
    fmt,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::{sync::watch, time::sleep};

use crate::{Flow, KEY_COUNT, Measurement, Order, Plan, Sample, Stopwatch};

const UNSEEN: u8 = 0;
const FAILED: u8 = 1;
const HANDLED: u8 = 2;

/// Tracks each order separately, so that a duplicate cannot hide a loss.
pub struct Job {
    pub plan: Plan,
    states: Vec<AtomicU8>,
    remaining: AtomicUsize,
    out_of_order: AtomicBool,
    /// When each order was handled, if latency is measured.
    pub(crate) arrivals: Vec<OnceLock<Instant>>,
    started: OnceLock<Mutex<Option<Result<Stopwatch>>>>,
    sample: Mutex<Option<Result<Sample>>>,
    ready: watch::Sender<bool>,
    done: watch::Sender<bool>,
}

/// The error of a planned failure.
#[derive(Debug)]
pub struct Failed;

impl Job {
    pub fn new(plan: Plan) -> Arc<Self> {
        let total = plan.load.messages * plan.subscribers();
        let arrival_count = if matches!(plan.timed, Measurement::Latency(_)) { total } else { 0 };
        Arc::new(Self {
            plan,
            states: (0..total).map(|_| AtomicU8::new(UNSEEN)).collect(),
            remaining: total.into(),
            out_of_order: false.into(),
            arrivals: vec![OnceLock::new(); arrival_count],
            started: OnceLock::new(),
            sample: Mutex::new(None),
            ready: watch::Sender::new(false),
            done: watch::Sender::new(false),
        })
    }

    /// One attempt. `subscriber` is 0, or the subscriber's number in a fan-out.
    pub async fn handle(&self, order: &Order, subscriber: usize) -> Result<(), Failed> {
        self.start();
        if self.plan.work_ms > 0 {
            sleep(Duration::from_millis(self.plan.work_ms)).await;
        }
        let (number, offset) = (order.number, subscriber * self.plan.load.messages);
        let state = &self.states[offset + number];
        if self.plan.failing && number % 10 == 0 && state.fetch_max(FAILED, Relaxed) == UNSEEN {
            return Err(Failed);
        }
        if self.plan.flow == Flow::Keyed
            && number
                .checked_sub(KEY_COUNT)
                .is_some_and(|previous| self.states[previous].load(Relaxed) != HANDLED)
        {
            self.out_of_order.store(true, Relaxed);
        }
        self.record(offset + number);
        Ok(())
    }

    /// Records the message at `index` as handled. A target that does not decode calls this
    /// directly.
    pub fn record(&self, index: usize) {
        if let Some(arrival) = self.arrivals.get(index) {
            arrival.get_or_init(Instant::now);
        }
        let is_new = self.states[index].swap(HANDLED, Relaxed) != HANDLED;
        if is_new && self.remaining.fetch_sub(1, Relaxed) == 1 {
            self.finish();
        }
    }

    /// Starts the stopwatch, if it has not started. The first handler of [`Flow::Forward`] also
    /// calls this.
    pub fn start(&self) {
        self.started.get_or_init(|| Mutex::new(Some(Stopwatch::start())));
    }

    /// Signals that the consumers have subscribed.
    pub fn mark_ready(&self) {
        self.ready.send_replace(true);
    }

    /// Waits until every order has been handled.
    pub async fn wait_until_done(&self) {
        let _ = self.done.subscribe().wait_for(|done| *done).await;
    }

    pub fn is_done(&self) -> bool {
        self.remaining.load(Relaxed) == 0
    }

    /// Returns the throughput from [`start`](Self::start) to the end of the last handler.
    pub fn sample(&self) -> Result<Sample> {
        ensure!(!self.out_of_order.load(Relaxed), "the orders of a key were handled out of order");
        let sample = self.sample.lock().unwrap().take();
        sample
            .with_context(|| format!("{} messages never arrived", self.remaining.load(Relaxed)))?
    }

    pub(crate) async fn wait_until_ready(&self) {
        let _ = self.ready.subscribe().wait_for(|ready| *ready).await;
    }

    fn finish(&self) {
        let stopwatch = self.started.get().and_then(|mutex| mutex.lock().unwrap().take());
        *self.sample.lock().unwrap() =
            stopwatch.map(|stopwatch| stopwatch?.rate(self.plan.load.messages));
        self.done.send_replace(true);
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("planned failure of a first attempt")
    }
}

impl std::error::Error for Failed {}
