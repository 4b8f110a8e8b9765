//! Decides which calls of one simulation run get a fault, and which fault.

use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum InjectedFault {
    Fail,
    /// The connection is lost, and the broker requeues all unsettled deliveries.
    Disconnect,
    Hang(Duration),
    Duplicate,
}

pub(super) struct FaultSchedule {
    rng: Mutex<Rng>,
    /// The probability that a call gets a fault.
    fault_percent: u8,
    /// No fault starts after this time, or lasts beyond it.
    pub(super) faults_end_at: Instant,
}

impl FaultSchedule {
    pub(super) fn new(mut rng: Rng) -> Self {
        let faults_end_at = Instant::now() + Duration::from_secs(rng.u64(2..90));
        Self { fault_percent: rng.u8(2..40), faults_end_at, rng: Mutex::new(rng) }
    }

    pub(super) fn next_fault(&self) -> Option<InjectedFault> {
        let (mut rng, remaining) =
            (self.rng.lock(), self.faults_end_at.duration_since(Instant::now()));
        if remaining.is_zero() || rng.u8(..100) >= self.fault_percent {
            return None;
        }
        Some(match rng.u8(..8) {
            0 | 1 => InjectedFault::Fail,
            2 | 3 => InjectedFault::Disconnect,
            4 => InjectedFault::Duplicate,
            // Longer than every timeout of the bus.
            5 => InjectedFault::Hang(remaining.min(Duration::from_secs(40))),
            _ => InjectedFault::Hang(remaining.min(Duration::from_millis(rng.u64(..1500)))),
        })
    }

    pub(super) fn random_bool(&self) -> bool {
        self.rng.lock().bool()
    }
}
