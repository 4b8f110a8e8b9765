//! Flow control for one endpoint. `Bus::pause`, a circuit breaker, the kill switch or a store outage can
//! pause it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use humantime::format_duration;
use tokio::{sync::watch, time::Instant};

use super::{
    exemptions::FailureExemptions,
    kill_switch::KillSwitchState,
    state::{AdmissionMode, FlowState, HealthSignal, Trip, TripSource},
    work_queue::WorkQueue,
};
use crate::{
    message::MessageId,
    observe::{EndpointReporter, Flow},
    policy::KillSwitch,
    runtime::{Shutdown, sleep_until_optional},
};

/// How long an endpoint pauses before it tries a store again.
const STORE_COOL_DOWN: Duration = Duration::from_secs(1);

/// Applies each change of the [`FlowState`] to the work queue, the health and the log.
pub(crate) struct FlowControl {
    pub(crate) work_queue: WorkQueue,
    state: watch::Sender<FlowState>,
    /// False exactly when the state is the default, so that the workers of a healthy endpoint take no
    /// lock.
    is_restricted: AtomicBool,
    kill_switch: Option<KillSwitchState>,
    probe_exemptions: FailureExemptions,
    reporter: Arc<EndpointReporter>,
    /// The largest prefetch that the broker may be applying. It is 0 on an ordered endpoint.
    applied_prefetch: watch::Sender<usize>,
}

impl FlowControl {
    pub(crate) fn new(
        work_queue: WorkQueue,
        kill_switch: Option<KillSwitch>,
        reporter: Arc<EndpointReporter>,
    ) -> Self {
        let (state, is_restricted, probe_exemptions, applied_prefetch) = Default::default();
        let kill_switch = kill_switch.map(KillSwitchState::new);
        Self {
            work_queue,
            state,
            is_restricted,
            kill_switch,
            probe_exemptions,
            reporter,
            applied_prefetch,
        }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<FlowState> {
        self.state.subscribe()
    }

    pub(crate) fn admission_mode(&self) -> AdmissionMode {
        self.state.borrow().admission_mode()
    }

    /// Whether a running job must start no further attempt.
    pub(crate) fn blocks_attempt(&self, is_probe: bool) -> bool {
        self.is_restricted.load(Ordering::Acquire) && self.state.borrow().blocks_attempt(is_probe)
    }

    pub(crate) fn is_tripped(&self) -> bool {
        self.state.borrow().trip.is_some()
    }

    /// Whether this failed probe may be redelivered once more, instead of being parked for the outage.
    pub(crate) fn try_exempt_probe(&self, id: &MessageId) -> bool {
        self.probe_exemptions.try_acquire(id)
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.update_state(|state| state.is_paused = is_paused);
    }

    pub(crate) fn set_resetting(&self, is_resetting: bool) {
        self.update_state(|state| state.is_resetting = is_resetting);
    }

    pub(crate) fn trip(&self, source: TripSource, cause: String, cool_down: Duration) {
        self.update_state(|state| state.trip(source, cause, cool_down, Instant::now()));
    }

    pub(crate) fn pause_for_store_outage(&self, cause: String) {
        self.trip(TripSource::StoreOutage, cause, STORE_COOL_DOWN);
    }

    /// Records how a delivery that started at `started_at` has ended.
    pub(crate) fn record_outcome(&self, signal: HealthSignal, is_probe: bool, started_at: Instant) {
        if is_probe {
            return self.update_state(|state| {
                state.record_probe(signal, Instant::now());
                if signal == HealthSignal::Success {
                    self.kill_switch.iter().for_each(KillSwitchState::reset);
                }
            });
        }
        if let Some(kill_switch) = &self.kill_switch
            && signal != HealthSignal::Inconclusive
            && let Some(cause) =
                kill_switch.record_outcome(signal != HealthSignal::Success, started_at)
        {
            let cause = format!("the kill switch tripped: {cause}");
            self.trip(TripSource::KillSwitch, cause, kill_switch.switch.cool_down);
        }
    }

    pub(crate) fn record_applied_prefetch(&self, message_count: usize) {
        self.applied_prefetch.send_replace(message_count);
    }

    pub(crate) async fn wait_until_blocked(&self, is_probe: bool) {
        let _ = self.subscribe().wait_for(|state| state.blocks_attempt(is_probe)).await;
    }

    /// Waits for the state to change. This call is also the timer that ends a cool-down.
    pub(crate) async fn wait_for_change(&self, states: &mut watch::Receiver<FlowState>) {
        let cool_down_ends_at = self.state.borrow().cool_down_ends_at();
        tokio::select! {
            _ = states.changed() => {}
            () = sleep_until_optional(cool_down_ends_at) => self.update_state(FlowState::end_cool_down),
        }
    }

    /// Waits until the receiver has applied a pause, a probe or a shutdown.
    ///
    /// A message that is released earlier can be sent to the consumer that is being cancelled. RabbitMQ
    /// takes it back from there, and counts one more delivery than the crash guard has allowed for.
    pub(crate) async fn wait_for_receiver(&self, shutdown: &Shutdown) {
        let (mut applied_prefetch, mut states) =
            (self.applied_prefetch.subscribe(), self.subscribe());
        loop {
            let max_prefetch = match self.admission_mode() {
                _ if shutdown.draining.is_cancelled() => 0,
                AdmissionMode::Closed => 0,
                AdmissionMode::ProbeOnly => 1,
                AdmissionMode::Open => return,
            };
            if *applied_prefetch.borrow() <= max_prefetch {
                return;
            }
            tokio::select! {
                _ = applied_prefetch.changed() => {}
                _ = states.changed() => {}
            }
        }
    }

    /// The work queue, the health and the log are updated under the state's lock, and so in its order.
    fn update_state(&self, change: impl FnOnce(&mut FlowState)) {
        self.state.send_if_modified(|state| {
            let previous = state.clone();
            change(state);
            self.is_restricted.store(*state != FlowState::default(), Ordering::Release);
            self.work_queue.set_admission_mode(state.admission_mode());
            let has_tripped = state.trip.is_some() && previous.trip.is_none();
            self.reporter.metrics.trips.increment(has_tripped.into());
            if state.flow() != previous.flow() {
                self.report_change(state);
            }
            *state != previous
        });
    }

    fn report_change(&self, state: &FlowState) {
        let (endpoint, flow) = (&self.reporter.endpoint, state.flow());
        let trip = state.trip.as_ref().filter(|_| !state.is_paused);
        match (flow, trip) {
            (Flow::CoolingDown, Some(Trip { cause, cool_down, .. })) => {
                tracing::warn!(%endpoint, ?cause, "paused for {}", format_duration(*cool_down));
            }
            (Flow::Probing, _) => tracing::info!(%endpoint, "probing, one message at a time"),
            (Flow::Paused, _) => tracing::info!(%endpoint, "paused by the application"),
            _ => tracing::info!(%endpoint, "resumed"),
        }
        self.reporter.update_health(|health| {
            (health.flow, health.tripped_by) = (flow, trip.map(|trip| trip.cause.clone()));
        });
    }
}
