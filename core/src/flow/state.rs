//! The state machine of flow control. It reads no clock and has no side effect.

use std::time::Duration;

use tokio::time::Instant;

use crate::observe::Flow;

/// How many jobs may run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AdmissionMode {
    #[default]
    Open,
    /// One at a time, each as a probe.
    ProbeOnly,
    Closed,
}

/// What the result of a delivery says about the endpoint's dependencies, in order of severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HealthSignal {
    Inconclusive,
    Success,
    PermanentFailure,
    TransientFailure,
}

/// What tripped an endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TripSource {
    CircuitBreaker,
    KillSwitch,
    StoreOutage,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct FlowState {
    /// Set by `Bus::pause`.
    pub(super) is_paused: bool,
    /// Whether an ordered endpoint is returning all its deliveries, by reopening its receiver.
    pub(super) is_resetting: bool,
    pub(super) trip: Option<Trip>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Trip {
    pub(super) cause: String,
    source: TripSource,
    pub(super) cool_down: Duration,
    /// `None` once the cool-down is over, and the endpoint is probing.
    cool_down_ends_at: Option<Instant>,
}

impl FlowState {
    pub(super) fn flow(&self) -> Flow {
        match &self.trip {
            _ if self.is_paused => Flow::Paused,
            Some(Trip { cool_down_ends_at: Some(_), .. }) => Flow::CoolingDown,
            Some(_) => Flow::Probing,
            None => Flow::Open,
        }
    }

    /// Whether the endpoint is paused or cooling down. A receiver reset does not count.
    pub(crate) fn is_suspended(&self) -> bool {
        matches!(self.flow(), Flow::Paused | Flow::CoolingDown)
    }

    pub(crate) fn admission_mode(&self) -> AdmissionMode {
        match self.flow() {
            _ if self.is_resetting => AdmissionMode::Closed,
            Flow::Open => AdmissionMode::Open,
            Flow::Probing => AdmissionMode::ProbeOnly,
            Flow::Paused | Flow::CoolingDown => AdmissionMode::Closed,
        }
    }

    /// Whether a running job must start no further attempt.
    pub(super) fn blocks_attempt(&self, is_probe: bool) -> bool {
        match self.admission_mode() {
            AdmissionMode::Open => false,
            AdmissionMode::ProbeOnly => !is_probe,
            AdmissionMode::Closed => true,
        }
    }

    pub(super) fn cool_down_ends_at(&self) -> Option<Instant> {
        self.trip.as_ref()?.cool_down_ends_at
    }

    /// Starts a cool-down. An endpoint that has already tripped keeps its first cause, and only a store
    /// outage ends its probing.
    pub(super) fn trip(
        &mut self,
        source: TripSource,
        cause: String,
        cool_down: Duration,
        now: Instant,
    ) {
        let cool_down_ends_at = Some(now + cool_down);
        let trip = self.trip.get_or_insert(Trip { cause, source, cool_down, cool_down_ends_at });
        if source == TripSource::StoreOutage {
            trip.cool_down_ends_at = trip.cool_down_ends_at.or(cool_down_ends_at);
        }
    }

    pub(super) fn end_cool_down(&mut self) {
        if let Some(trip) = &mut self.trip {
            trip.cool_down_ends_at = None;
        }
    }

    pub(super) fn record_probe(&mut self, signal: HealthSignal, now: Instant) {
        match (signal, &mut self.trip) {
            (HealthSignal::Success, _) => self.trip = None,
            // A permanent failure says nothing about an outage, but the kill switch counts it.
            (HealthSignal::TransientFailure, Some(trip))
            | (
                HealthSignal::PermanentFailure,
                Some(trip @ Trip { source: TripSource::KillSwitch, .. }),
            ) => {
                trip.cool_down_ends_at = Some(now + trip.cool_down);
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COOL_DOWN: Duration = Duration::from_secs(30);

    fn build_probing_state(source: TripSource) -> FlowState {
        let mut state = FlowState::default();
        state.trip(source, "first".into(), COOL_DOWN, Instant::now());
        assert_eq!(state.flow(), Flow::CoolingDown);
        assert!(state.blocks_attempt(true) && state.is_suspended());
        state.end_cool_down();
        state
    }

    #[test]
    fn a_trip_closes_the_endpoint_and_then_admits_only_probes() {
        let state = build_probing_state(TripSource::CircuitBreaker);
        assert_eq!(state.admission_mode(), AdmissionMode::ProbeOnly);
        assert!(state.blocks_attempt(false) && !state.blocks_attempt(true));
    }

    #[test]
    fn a_pause_takes_precedence_over_a_trip() {
        let state = FlowState { is_paused: true, ..build_probing_state(TripSource::KillSwitch) };
        assert_eq!((state.flow(), state.admission_mode()), (Flow::Paused, AdmissionMode::Closed));
    }

    #[test]
    fn a_receiver_reset_admits_nothing_but_is_not_reported_as_a_pause() {
        let state = FlowState { is_resetting: true, ..FlowState::default() };
        assert_eq!((state.flow(), state.admission_mode()), (Flow::Open, AdmissionMode::Closed));
    }

    #[test]
    fn a_probe_decides_the_next_state() {
        for (source, signal, expected) in [
            (TripSource::CircuitBreaker, HealthSignal::Success, Flow::Open),
            (TripSource::CircuitBreaker, HealthSignal::TransientFailure, Flow::CoolingDown),
            (TripSource::CircuitBreaker, HealthSignal::PermanentFailure, Flow::Probing),
            (TripSource::KillSwitch, HealthSignal::PermanentFailure, Flow::CoolingDown),
            (TripSource::KillSwitch, HealthSignal::Inconclusive, Flow::Probing),
        ] {
            let mut state = build_probing_state(source);
            state.record_probe(signal, Instant::now());
            assert_eq!(state.flow(), expected, "{signal:?}");
        }
    }

    #[test]
    fn only_a_store_outage_ends_probing_and_the_first_cause_stays() {
        let (mut state, now) = (build_probing_state(TripSource::KillSwitch), Instant::now());
        state.trip(TripSource::CircuitBreaker, "second".into(), COOL_DOWN, now);
        assert_eq!(state.flow(), Flow::Probing);
        state.trip(TripSource::StoreOutage, "third".into(), COOL_DOWN / 30, now);
        assert_eq!(state.cool_down_ends_at(), Some(now + COOL_DOWN / 30));
        assert_eq!(state.trip.unwrap().cause, "first");
    }
}
