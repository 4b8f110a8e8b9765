//! The benchmark cases.

mod asb;
mod buses;
mod case;
mod inbox;
mod outbox;
mod plans;
mod replay;
mod requests;

pub use case::{Candidate, Case, Runner};

/// `send_rate` is the messages per second of the cases that run at half load.
pub fn list_cases(send_rate: usize) -> Vec<Case> {
    let groups = [
        plans::cases(send_rate),
        requests::cases(),
        replay::cases(),
        asb::cases(),
        outbox::cases(),
        inbox::cases(),
    ];
    groups.into_iter().flatten().collect()
}
