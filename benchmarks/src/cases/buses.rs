//! The other buses: the load for each, and how each differs from surebus.

use harness::{Broker, Flow, Load, Measurement, Plan};

use super::{Case, Runner};

const SHOVE: &str = "shove";
const RUSTSTREAM: &str = "ruststream";
const WATERMILL: &str = "watermill";

pub fn compare_with_buses(case: Case, plan: Plan) -> Case {
    [SHOVE, RUSTSTREAM, WATERMILL].into_iter().fold(case, |case, bus| {
        let load = Load { messages: message_count(bus, &plan), ..plan.load };
        case.with_candidate(bus, Runner::Peer(Plan { load, ..plan }, &[]))
            .with_note(describe_difference(bus, &plan))
    })
}

pub fn compare_with_batch_handler(case: Case, plan: Plan) -> Case {
    case.with_candidate(SHOVE, Runner::Peer(plan, &["batch"]))
        .with_note("its handler takes whole batches")
}

/// Returns fewer messages for a much slower bus, to keep samples short. A sample that includes a
/// redelivery delay is never shorter than that of surebus.
fn message_count(bus: &str, plan: &Plan) -> usize {
    let (full_count, has_handler_delay) = (plan.load.messages, plan.work_ms > 0);
    match (bus, plan.broker) {
        (WATERMILL, Broker::Kafka) if has_handler_delay => 1200,
        (WATERMILL, Broker::Kafka) if plan.failing => 20_000,
        (RUSTSTREAM, Broker::Kafka) if plan.failing && has_handler_delay => 6000,
        (RUSTSTREAM, Broker::Kafka) if plan.failing => 1000,
        (SHOVE, Broker::Kafka) if plan.flow == Flow::Keyed => 10_000,
        (RUSTSTREAM, _) => full_count,
        _ if has_handler_delay
            || plan.failing
            || (plan.timed == Measurement::Send && plan.in_flight == 1) =>
        {
            full_count
        }
        _ => full_count / 2,
    }
}

fn describe_difference(bus: &str, plan: &Plan) -> Option<&'static str> {
    Some(match (bus, plan.broker, plan.flow) {
        (RUSTSTREAM | WATERMILL, Broker::Memory, _) => "its queues have no bound",
        (SHOVE, Broker::Memory, Flow::FanOut) => "one handler at a time, and no retry",
        (SHOVE, Broker::RabbitMq, _) if plan.failing => "its delay queue can lose a message",
        (SHOVE, Broker::RabbitMq, _) if plan.timed == Measurement::Send => {
            "an unrouted send succeeds"
        }
        (SHOVE, Broker::Kafka, Flow::Keyed) | (WATERMILL, Broker::RabbitMq, Flow::Keyed) => {
            "one message at a time"
        }
        (RUSTSTREAM, Broker::RabbitMq, _) if plan.failing => "its delayed copy is not confirmed",
        (RUSTSTREAM, Broker::Kafka, _) if plan.failing => {
            "the handler waits out the delay, since its own delayed retry is lost in a crash"
        }
        (WATERMILL, _, _) if plan.failing => "with a delay queue made by hand",
        (WATERMILL, Broker::Kafka, _) if plan.work_ms > 0 => "one message of a partition at a time",
        _ => return None,
    })
}
