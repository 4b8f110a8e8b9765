//! The cases that any library can run, compared with the raw client and the other buses.

use harness::{Broker, Flow, Load, Measurement, Plan, Shape, measure};

use super::{
    Case,
    buses::{compare_with_batch_handler, compare_with_buses},
};
use crate::targets::{
    Channel, Lapin, Rdkafka, Surebus,
    surebus::{AllLimits, LocalClaimCheck},
};

const KIB: usize = 1024;

pub fn cases(send_rate: usize) -> Vec<Case> {
    let brokers = [(Broker::RabbitMq, 25_000), (Broker::Kafka, 100_000)];
    let with_brokers = brokers
        .into_iter()
        .flat_map(|(broker, base_count)| broker_cases(broker, base_count, send_rate));
    memory_cases(send_rate).into_iter().chain(with_brokers).collect()
}

fn memory_cases(send_rate: usize) -> Vec<Case> {
    let plan = |messages, bytes| {
        Plan::new(Broker::Memory, Measurement::EndToEnd, Load::new(messages, bytes))
    };
    let (base_plan, text) =
        (plan(200_000, KIB), Load { shape: Shape::Text, ..Load::new(400_000, KIB) });
    vec![
        versus_all("100b", plan(600_000, 100)),
        versus_all("1k", base_plan),
        versus_all("1k-text", Plan { load: text, ..base_plan }),
        versus_all("100k", plan(2000, 100 * KIB)),
        versus_all("fan-out", Plan { flow: Flow::FanOut, ..plan(80_000, KIB) }),
        guards_case(base_plan),
        latency_case(Broker::Memory, "1k", send_rate),
    ]
}

/// `base_count` is the number of 1 KiB messages that takes about a second.
fn broker_cases(broker: Broker, base_count: usize, send_rate: usize) -> Vec<Case> {
    let send = |messages, bytes| Plan::new(broker, Measurement::Send, Load::new(messages, bytes));
    let drain = |messages, bytes| Plan { timed: Measurement::Drain, ..send(messages, bytes) };
    let slow = Plan { work_ms: 10, concurrency: 256, ..drain(30_000, KIB) };
    let (backlog, tenfold) = (drain(base_count, KIB), drain(10 * base_count, KIB));
    let large = Plan { timed: Measurement::EndToEnd, in_flight: 32, ..drain(200, 500 * KIB) };
    vec![
        versus_all("send-one", Plan { in_flight: 1, ..send(1000, KIB) }),
        versus_raw_client("send-100b", send(base_count, 100)),
        versus_all("send-1k", send(base_count, KIB)),
        versus_raw_client("send-100k", send(1000, 100 * KIB)),
        versus_all("consume-100b", drain(3 * base_count / 2, 100)),
        versus_all("consume-1k", backlog),
        compare_with_batch_handler(surebus_case("consume-batches", backlog), backlog),
        versus_all("consume-100k", drain(1000, 100 * KIB)),
        versus_raw_client("backlog-tenfold", tenfold)
            .compare_with("surebus", move || measure::<Surebus>(backlog))
            .with_note("a tenth of the backlog"),
        versus_all(
            "forward",
            Plan { flow: Flow::Forward, concurrency: 256, ..drain(base_count / 2, KIB) },
        ),
        versus_all("10ms", slow),
        failing_case("failing", backlog),
        failing_case("10ms-failing", slow),
        versus_all("keyed", Plan { flow: Flow::Keyed, ..backlog }),
        versus_all("fan-out", Plan { flow: Flow::FanOut, ..drain(base_count / 2, KIB) }),
        versus_raw_client("end-to-end", Plan { timed: Measurement::EndToEnd, ..backlog }),
        latency_case(broker, "end-to-end", send_rate),
        guards_case(backlog),
        Case::new(case_name(broker, "claim-check"), move || {
            measure::<Surebus<LocalClaimCheck>>(large)
        })
        .compare_with("surebus", move || measure::<Surebus>(large))
        .with_note("through the broker"),
    ]
}

fn case_name(broker: Broker, case: &str) -> String {
    format!("{broker:?}-{case}").to_lowercase()
}

fn surebus_case(case: &str, plan: Plan) -> Case {
    Case::new(case_name(plan.broker, case), move || measure::<Surebus>(plan))
}

fn versus_raw_client(case: &str, plan: Plan) -> Case {
    let case = surebus_case(case, plan);
    match plan.broker {
        Broker::Memory => case.compare_with("tokio", move || measure::<Channel>(plan)),
        Broker::RabbitMq => case.compare_with("lapin", move || measure::<Lapin>(plan)),
        Broker::Kafka => case.compare_with("rdkafka", move || measure::<Rdkafka>(plan)),
    }
}

fn versus_all(case: &str, plan: Plan) -> Case {
    compare_with_buses(versus_raw_client(case, plan), plan)
}

fn failing_case(case: &str, plan: Plan) -> Case {
    let plan = Plan { failing: true, ..plan };
    compare_with_buses(surebus_case(case, plan), plan)
}

fn guards_case(plan: Plan) -> Case {
    Case::new(case_name(plan.broker, "guards"), move || measure::<Surebus<AllLimits>>(plan))
        .compare_with("surebus", move || measure::<Surebus>(plan))
        .with_note("with no guards")
}

/// Three seconds at half of the raw client's throughput in `full_load_case`.
fn latency_case(broker: Broker, full_load_case: &str, send_rate: usize) -> Case {
    let plan = Plan::new(broker, Measurement::Latency(send_rate), Load::new(3 * send_rate, KIB));
    Case {
        full_load_case_name: Some(case_name(broker, full_load_case)),
        ..versus_raw_client("latency", plan)
    }
}
