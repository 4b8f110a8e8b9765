//! Moves committed rows to the broker.
//!
//! One relay at a time leases all the rows of its bus, for as long as it has work and a broker.
//! This keeps each key in order, and the only write for a row is the one that marks it as sent.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{definition::Outbox, dispatcher::RowDispatcher, monitor::Monitor};
use crate::{
    capability::Capability,
    error::StoreError,
    message::generate_owner_id,
    observe::{HealthRegistry, OutboxMetrics},
    runtime::{RetryBackoff, Supervisor, call_store, run_store_purge_loop},
    send::Producer,
};

/// How long an idle relay keeps its lease.
const IDLE_LEASE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a relay waits after it finds that another relay has the lease.
const STANDBY_DELAY: Duration = Duration::from_millis(250);
/// How long a stopping relay continues to send. It then has the same time to record the results.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// The maximum number of rows in one call that records results, if each row may be slow to record.
const RECORD_CHUNK_SIZE: usize = 50;
const AGE_METRIC_INTERVAL: Duration = Duration::from_secs(5);

/// Relays rows until `stop` is cancelled, and then flushes for up to [`SHUTDOWN_FLUSH_TIMEOUT`].
pub(crate) async fn run_relay(
    outbox: Outbox,
    producer: Arc<Producer>,
    health: HealthRegistry,
    supervisor: Supervisor,
    stop: CancellationToken,
) {
    let outbox = &outbox;
    let (Outbox { name, store, options, .. }, commit_notify) = (outbox, Notify::new());
    let monitor = Monitor::new(outbox, &producer.broker, &health, supervisor.shutdown());
    if !options.relay {
        stop.run_until_cancelled(monitor.run()).await;
        return;
    }
    let purge = |limit| store.purge_sent(name, options.retention, limit);
    let metrics = Arc::new(OutboxMetrics::new(name));
    let dispatcher = RowDispatcher::new(
        Arc::clone(&producer),
        options.clone(),
        Arc::clone(&metrics),
        &supervisor,
    );
    let mut relay = Relay::new(outbox, &health, &monitor, dispatcher);
    let flush_deadline = async {
        stop.cancelled().await;
        // Without durability, a row waits for its handlers, and this bus's handlers have stopped.
        if producer.capabilities().has(Capability::Durability) {
            sleep(SHUTDOWN_FLUSH_TIMEOUT).await;
        }
    };
    tokio::select! {
        biased;
        () = flush_deadline => {}
        () = run_commit_watch_loop(outbox, &commit_notify) => {}
        () = relay.run(&commit_notify, &stop) => {}
        () = monitor.run() => {}
        () = run_age_metric_loop(outbox, &metrics), if producer.telemetry.metrics.has_recorder => {}
        () = run_store_purge_loop("outbox", options.purge_interval, purge) => {}
    }
    let _ = timeout(SHUTDOWN_FLUSH_TIMEOUT, relay.release_lease()).await;
}

async fn run_commit_watch_loop(outbox: &Outbox, commit_notify: &Notify) {
    let mut backoff = RetryBackoff::default();
    loop {
        let error = outbox.store.watch_commits(&outbox.name, commit_notify).await;
        tracing::debug!(error = ?error.to_string(), "commit notifications failed; retrying");
        backoff.wait().await;
    }
}

/// Updates the gauge of the oldest row's age. It keeps growing while the store is down, so that an
/// alert on it still fires.
async fn run_age_metric_loop(outbox: &Outbox, metrics: &OutboxMetrics) {
    loop {
        match outbox.oldest().await {
            Ok(age) => metrics.oldest.set(age.unwrap_or_default()),
            Err(_) => metrics.oldest.increment(AGE_METRIC_INTERVAL),
        }
        sleep(AGE_METRIC_INTERVAL).await;
    }
}

struct Relay<'a> {
    health: &'a HealthRegistry,
    outbox: &'a Outbox,
    monitor: &'a Monitor<'a>,
    owner: i64,
    dispatcher: RowDispatcher,
    /// When to renew the lease. `None` if this relay does not hold it.
    renew_at: Option<Instant>,
    poll_at: Instant,
    /// Whether rows are known to be due, so that the query for the next due time can be skipped.
    has_due_rows: bool,
    /// Until then, commit notifications are ignored, since another relay has the lease.
    standby_until: Instant,
    last_active_at: Instant,
    /// Whether an earlier call failed to record the results that are still pending.
    has_record_failed: bool,
}

impl<'a> Relay<'a> {
    fn new(
        outbox: &'a Outbox,
        health: &'a HealthRegistry,
        monitor: &'a Monitor<'a>,
        dispatcher: RowDispatcher,
    ) -> Self {
        let now = Instant::now();
        Self {
            health,
            outbox,
            monitor,
            owner: generate_owner_id(),
            dispatcher,
            renew_at: None,
            poll_at: now,
            has_due_rows: false,
            standby_until: now,
            last_active_at: now,
            has_record_failed: false,
        }
    }

    /// Returns once `stop` is cancelled and a later poll has found nothing to send.
    async fn run(&mut self, commit_notify: &Notify, stop: &CancellationToken) {
        let (mut health, mut backoff) = (self.health.subscribe(), RetryBackoff::default());
        let (mut may_relay, mut is_stopping) = (self.monitor.may_relay.subscribe(), false);
        loop {
            let is_connected = health.borrow_and_update().problem.is_none();
            let can_send = *may_relay.borrow_and_update() && is_connected;
            let result = self.run_step(can_send).await;
            self.monitor.record_relay_error(result.as_ref().err());
            let is_idle = self.dispatcher.is_empty() && self.poll_at > Instant::now();
            if is_stopping && (is_idle || !can_send || result.is_err()) {
                return;
            }
            if result.is_err() {
                self.dispatcher.drop_queued_rows();
                backoff.wait().await;
                is_stopping = stop.is_cancelled();
                continue;
            }
            backoff = RetryBackoff::default();
            let next_step_at = self.next_step_time(can_send);
            tokio::select! {
                biased;
                () = stop.cancelled(), if !is_stopping => {
                    (is_stopping, self.poll_at) = (true, Instant::now());
                }
                () = commit_notify.notified(), if self.standby_until <= Instant::now() => {
                    (self.has_due_rows, self.poll_at) = (true, Instant::now());
                }
                () = self.dispatcher.wait_for_batch() => {}
                _ = health.changed() => {}
                _ = may_relay.changed() => {}
                // A timer would round a time that has passed up to its next millisecond.
                () = tokio::task::yield_now(), if next_step_at <= Instant::now() => {}
                () = sleep_until(next_step_at) => {}
            }
        }
    }

    fn next_step_time(&self, can_send: bool) -> Instant {
        let poll_at =
            (can_send && self.dispatcher.next_read_limit().is_some()).then_some(self.poll_at);
        let release_at = self
            .renew_at
            .filter(|_| self.dispatcher.is_empty())
            .map(|_| self.last_active_at + IDLE_LEASE_TIMEOUT);
        let times = [poll_at, release_at, self.renew_at].into_iter().flatten();
        times.min().unwrap_or_else(|| Instant::now() + self.outbox.options.poll_interval)
    }

    async fn run_step(&mut self, can_send: bool) -> Result<(), StoreError> {
        self.record_results().await?;
        if let Some(renew_at) = self.renew_at {
            let now = Instant::now();
            let is_idle_timeout_over =
                self.dispatcher.is_empty() && now >= self.last_active_at + IDLE_LEASE_TIMEOUT;
            if !can_send
                || is_idle_timeout_over
                || (now >= renew_at && !self.acquire_lease().await?)
            {
                self.release_lease().await?;
            }
        }
        if can_send && self.poll_at <= Instant::now() { self.poll_rows().await } else { Ok(()) }
    }

    async fn poll_rows(&mut self) -> Result<(), StoreError> {
        let Outbox { name, store, options, .. } = self.outbox;
        let Some(limit) = self.dispatcher.next_read_limit() else { return Ok(()) };
        let in_flight_ids = self.dispatcher.row_ids();
        if !std::mem::take(&mut self.has_due_rows) {
            let delay = call_store(store.fetch_next_due_delay(name, &in_flight_ids))
                .await?
                .unwrap_or(Duration::MAX);
            if !delay.is_zero() {
                self.poll_at = Instant::now() + delay.min(options.poll_interval);
                return Ok(());
            }
        }
        if self.renew_at.is_none() && !self.acquire_lease().await? {
            self.standby_until = Instant::now() + STANDBY_DELAY;
            self.poll_at = self.standby_until;
            return Ok(());
        }
        let rows = call_store(store.fetch_due_rows(name, &in_flight_ids, limit)).await?;
        (self.has_due_rows, self.last_active_at) =
            (rows.len() >= limit.rows as usize, Instant::now());
        self.dispatcher.dispatch_rows(rows);
        Ok(())
    }

    /// Runs before every read, so that a read neither repeats a row nor overtakes one that failed.
    async fn record_results(&mut self) -> Result<(), StoreError> {
        let (Outbox { name, store, .. }, dispatcher) = (self.outbox, &mut self.dispatcher);
        dispatcher.collect_finished();
        if std::mem::take(&mut dispatcher.has_dropped_rows) {
            self.poll_at = Instant::now();
        }
        while !(dispatcher.sent.is_empty() && dispatcher.failures.is_empty()) {
            // A row that failed, now or earlier, can need its own SQL statements. One call for all
            // such rows could time out on every try.
            let max_sent = if self.has_record_failed { RECORD_CHUNK_SIZE } else { usize::MAX };
            let sent = &dispatcher.sent[..dispatcher.sent.len().min(max_sent)];
            let failures = &dispatcher.failures[..dispatcher.failures.len().min(RECORD_CHUNK_SIZE)];
            let recorded = call_store(store.record_results(name, self.owner, sent, failures)).await;
            self.has_record_failed |= recorded.is_err();
            recorded?;
            let (sent_count, failure_count) = (sent.len(), failures.len());
            self.monitor.record_relay_results(failure_count > 0);
            dispatcher.sent.drain(..sent_count);
            dispatcher.failures.drain(..failure_count);
            (self.poll_at, self.last_active_at) = (Instant::now(), Instant::now());
        }
        self.has_record_failed = false;
        Ok(())
    }

    async fn acquire_lease(&mut self) -> Result<bool, StoreError> {
        let (Outbox { name, store, options, .. }, requested_at) = (self.outbox, Instant::now());
        let is_acquired =
            call_store(store.acquire_relay_lease(name, self.owner, options.lease)).await?;
        if is_acquired {
            self.renew_at = Some(requested_at + options.lease / 3);
            self.dispatcher.set_lease_expiry(requested_at + options.lease);
        }
        Ok(is_acquired)
    }

    async fn release_lease(&mut self) -> Result<(), StoreError> {
        if !self.dispatcher.is_empty() {
            self.poll_at = Instant::now();
        }
        self.dispatcher.cancel_all().await;
        self.record_results().await?;
        if self.renew_at.take().is_some() {
            call_store(self.outbox.store.release_relay_lease(&self.outbox.name, self.owner))
                .await?;
        }
        Ok(())
    }
}
