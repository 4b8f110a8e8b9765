//! The measurements of one run, and the rules that they must satisfy.

use serde::Serialize;

/// The measurements of a run. `docs/guarantees.md` defines each field.
#[derive(Clone, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "docs/guarantees.md defines each field")]
pub struct Report {
    pub accepted: u64,
    pub handled: u64,
    pub parked: u64,
    pub lost: u64,
    pub lost_commits: u64,
    pub reissued_rows: u64,
    pub wrongly_parked: u64,
    pub poison_not_parked: u64,
    pub duplicate_deliveries: u64,
    pub duplicate_effects: u64,
    pub out_of_order: u64,
    pub escaped_sends: u64,
    pub early: u64,
    pub corrupt: u64,
    pub refused: u64,
    pub unsent: u64,
    pub left_waiting: u64,
    pub crashes: u64,
    pub kills: u64,
    pub kills_in_flight: u64,
    pub other_faults: u64,
    pub longest_stall_s: f64,
    pub stall_limit_s: f64,
    pub silent_database_stall_s: f64,
    pub slowest_recovery_s: f64,
    /// Soak runs only: the largest growth of any process in resident KiB, tasks and file
    /// descriptors, each as `(before, after)`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub growth: Option<[(u64, u64); 3]>,
}

/// The maximum time for the bus to replace unresponsive database connections.
const MAX_SILENT_DATABASE_STALL_S: f64 = 60.0;

/// The growth that a soak allows in addition to 10%: KiB, tasks, file descriptors.
const GROWTH_TOLERANCE: [u64; 3] = [4096, 16, 8];

impl Report {
    /// Returns the names of the fields that violate a rule.
    pub fn find_violations(&self) -> Vec<&'static str> {
        let has_grown =
            |((before, after), tolerance): ((u64, u64), u64)| after > before * 11 / 10 + tolerance;
        let rules = [
            ("lost", self.lost > 0),
            ("wrongly_parked", self.wrongly_parked > 0),
            ("poison_not_parked", self.poison_not_parked > 0),
            ("duplicate_effects", self.duplicate_effects > 0),
            ("out_of_order", self.out_of_order > 0),
            ("escaped_sends", self.escaped_sends > 0),
            ("early", self.early > 0),
            ("corrupt", self.corrupt > 0),
            ("refused", self.refused > 0),
            ("unsent", self.unsent > 0),
            ("left_waiting", self.left_waiting > 0),
            ("crashes", self.crashes > 0),
            ("kills_in_flight", self.kills_in_flight * 2 < self.kills),
            ("longest_stall_s", self.longest_stall_s > self.stall_limit_s),
            ("silent_database_stall_s", self.silent_database_stall_s > MAX_SILENT_DATABASE_STALL_S),
            ("growth", self.growth.into_iter().flatten().zip(GROWTH_TOLERANCE).any(has_grown)),
        ];
        rules.into_iter().filter_map(|(name, is_violated)| is_violated.then_some(name)).collect()
    }
}
