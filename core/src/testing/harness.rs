//! Runs a bus on a controlled clock.

use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use humantime::format_duration;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    time::{Instant, timeout},
};

use super::{clock::Clock, event_log::EventLog, recorder::Recorder};
use crate::{
    bus::{Bus, BusBuilder},
    error::{Error, StoreError},
    message::{Envelope, Name},
    observe::Flow,
    runtime::call_store,
    transport::{Outgoing, QueueKind, Route, Transport},
};

/// The resolution of tokio's timer.
const TICK: Duration = Duration::from_millis(1);

/// A service that produces more events than this within one wait is assumed to be in an infinite
/// loop.
const MAX_EVENTS: usize = 200_000;

/// A running bus and its event log. It dereferences to the [`Bus`].
pub struct Harness {
    bus: Bus,
    pub(super) event_log: Arc<EventLog>,
    clock: Clock,
}

impl Harness {
    #[doc(hidden)]
    pub async fn __on<S: Send + Sync + 'static>(
        builder: BusBuilder<S>,
        memory: impl Transport,
    ) -> Result<Self, Error> {
        if Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread {
            return Err(Error::Config(
                "the harness moves tokio's clock, which needs a single-threaded runtime; remove \
                 `flavor` from `#[tokio::test]`"
                    .into(),
            ));
        }
        let event_log = Arc::new(EventLog::new());
        let recorder = Arc::new(Recorder::new(memory, Arc::clone(&event_log)));
        let builder = builder.observer(Arc::clone(&event_log) as _);
        let bus = builder.start_dyn(Arc::clone(&recorder) as _).await?;
        recorder.claim_check.get_or_init(|| bus.producer().claim_check.clone());
        Ok(Self { bus, event_log, clock: Clock::current() })
    }

    /// Puts `message` in the queue of `endpoint` without validation, as another system could.
    pub async fn deliver(&self, endpoint: &str, message: Envelope) -> Result<(), Error> {
        let route = Route::Endpoint(Name::new(endpoint)?, QueueKind::Input);
        Ok(self.bus.producer().send(&Outgoing::new(route, message)).await?)
    }

    /// Waits until nothing is running, waiting or due in the outbox. It waits for retries and
    /// cool-downs, but not for delayed messages and redeliveries.
    ///
    /// # Panics
    ///
    /// If that has not happened after a day on a paused clock, or a minute on a running one.
    pub async fn idle(&self) {
        let initial_event_count = self.event_log.len();
        loop {
            self.wait_until_idle(initial_event_count).await;
            let event_count = self.event_log.len();
            let scheduled = self.fetch_scheduled_messages().await;
            if self.event_log.len() == event_count {
                return self.event_log.set_scheduled_rows(&scheduled);
            }
        }
    }

    /// Advances the clock by `time` without waiting. Each message that becomes due meanwhile is
    /// handled at its due time.
    ///
    /// # Panics
    ///
    /// As [`idle`](Self::idle).
    pub async fn advance(&self, time: Duration) {
        let end = Instant::now() + time;
        self.run_until(Some(end)).await;
        self.jump_to(end).await;
        self.idle().await;
    }

    /// Advances the clock until no delayed message or redelivery is left, and the bus is idle.
    ///
    /// # Panics
    ///
    /// As [`idle`](Self::idle), or if the service keeps scheduling more.
    pub async fn drain(&self) {
        self.run_until(None).await;
        self.idle().await;
    }

    /// How much time has passed for the bus since it started.
    pub fn elapsed(&self) -> Duration {
        self.event_log.started_at.elapsed()
    }

    async fn run_until(&self, end: Option<Instant>) {
        let initial_event_count = self.event_log.len();
        loop {
            self.wait_until_idle(initial_event_count).await;
            let row_delay = self.fetch_next_row_delay().await;
            let due = self
                .event_log
                .next_due()
                .into_iter()
                .chain(row_delay.map(|delay| Instant::now() + delay));
            match due.min().filter(|due| end.is_none_or(|end| *due <= end)) {
                Some(due) => self.jump_to(due).await,
                None => return,
            }
        }
    }

    /// A database has its own clock, so the due times of its rows are moved instead.
    async fn jump_to(&self, time: Instant) {
        let skipped = time.saturating_duration_since(Instant::now());
        if let Some(outbox) = self.bus.outbox().filter(|_| !skipped.is_zero()) {
            self.call_store(outbox.store.advance_due_times(outbox.name(), skipped)).await;
        }
        self.clock.jump_to(time).await;
    }

    async fn wait_until_idle(&self, initial_event_count: usize) {
        let (started_at, mut poll_interval) = (Instant::now(), TICK);
        loop {
            if self.event_log.len() - initial_event_count > MAX_EVENTS {
                self.event_log.fail(&format!("the bus is still busy after {MAX_EVENTS} events"));
            }
            let idle_timeout = self.clock.idle_timeout();
            if started_at.elapsed() > idle_timeout {
                self.event_log.fail(&format!(
                    "the bus is still busy after {}",
                    format_duration(idle_timeout)
                ));
            }
            // A paused clock advances only once every task is blocked.
            let event_count = self.event_log.len();
            if timeout(poll_interval, self.event_log.event_added.notified()).await.is_ok() {
                poll_interval = TICK;
            } else if self.is_idle().await && self.event_log.len() == event_count {
                return;
            } else {
                poll_interval = (poll_interval * 2).min(TICK + started_at.elapsed() / 64);
            }
        }
    }

    /// Reading the outbox lets the bus run, so the endpoints are checked before and after it.
    async fn is_idle(&self) -> bool {
        self.are_endpoints_idle().await
            && self.fetch_next_row_delay().await != Some(Duration::ZERO)
            && self.are_endpoints_idle().await
    }

    async fn are_endpoints_idle(&self) -> bool {
        for (consumer, health) in self.bus.consumers().iter().zip(self.bus.health().endpoints) {
            let has_work = health.flow != Flow::Paused
                && self.bus.waiting(&health.name).await.is_ok_and(|count| count > 0);
            if has_work || !consumer.flow.work_queue.is_idle() {
                return false;
            }
        }
        true
    }

    /// Returns the time until the next outbox row is due.
    async fn fetch_next_row_delay(&self) -> Option<Duration> {
        let outbox = self.bus.outbox()?;
        self.call_store(outbox.store.fetch_next_due_delay(outbox.name(), &[])).await
    }

    async fn fetch_scheduled_messages(&self) -> Vec<Outgoing> {
        let Some(outbox) = self.bus.outbox() else { return Vec::new() };
        let rows = self.call_store(outbox.store.fetch_scheduled_rows(outbox.name())).await;
        rows.iter()
            .filter_map(|row| Some(Outgoing { delay: Some(row.delay), ..row.record.read().ok()? }))
            .collect()
    }

    async fn call_store<T>(&self, call: impl Future<Output = Result<T, StoreError>>) -> T {
        let result = call_store(call).await;
        result
            .unwrap_or_else(|error| self.event_log.fail(&format!("cannot use the outbox: {error}")))
    }
}

impl Deref for Harness {
    type Target = Bus;

    fn deref(&self) -> &Bus {
        &self.bus
    }
}

/// The event log so far, as a failed assertion prints it.
impl fmt::Debug for Harness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.event_log, f)
    }
}
