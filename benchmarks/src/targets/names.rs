//! The names of a sample's queues, topics and consumer groups.

use harness::{Flow, Plan};

/// Returns one name for each consumer of `plan`.
pub(super) fn build_names(plan: &Plan) -> Vec<String> {
    let count = if plan.flow == Flow::Forward { 2 } else { plan.subscribers() };
    (0..count).map(|number| format!("bench-{}-{number}", std::process::id())).collect()
}
