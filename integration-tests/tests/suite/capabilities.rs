//! The matrix in docs/capabilities.md matches what the transports report.

use surebus::{Capabilities, Capability, transport::Transport};
use surebus_transport_asb::ServiceBus;
use surebus_transport_kafka::Kafka;
use surebus_transport_memory::Memory;
use surebus_transport_rabbitmq::RabbitMq;

/// Returns the capabilities in column order, without connecting.
fn list_capabilities() -> [Capabilities; 5] {
    let rabbitmq = |url| RabbitMq::from_url(url).unwrap().capabilities();
    [
        rabbitmq("amqp://127.0.0.1"),
        rabbitmq("amqp://127.0.0.1?queue_type=classic"),
        Kafka::from_url("kafka://127.0.0.1").unwrap().capabilities(),
        ServiceBus::from_url("sb://name:key@127.0.0.1").unwrap().capabilities(),
        Memory::new().capabilities(),
    ]
}

fn format_table(cells: impl Fn(&Capabilities) -> Vec<(String, String)>) -> String {
    let columns = list_capabilities().map(|capabilities| cells(&capabilities));
    let row = |index: usize| {
        let cells = columns.each_ref().map(|column| column[index].1.as_str());
        format!("| `{}` | {} |\n", columns[0][index].0, cells.join(" | "))
    };
    let header = "| | RabbitMQ | RabbitMQ, classic | Kafka | Service Bus | memory |\n|---|---|---|---|---|---|\n";
    format!("\n{header}{}\n", (0..columns[0].len()).map(row).collect::<String>())
}

#[test]
fn the_manual_lists_every_capability_and_limit_of_each_transport() {
    let support = format_table(|capabilities| {
        let cell = |capability: &Capability| {
            (
                format!("{capability:?}"),
                format!("{:?}", capabilities.support(*capability)).to_lowercase(),
            )
        };
        Capability::ALL.iter().map(cell).collect()
    });
    let limits = format_table(|capabilities| {
        let limits = serde_json::to_value(capabilities.limits).unwrap();
        let text =
            |value: &serde_json::Value| value.to_string().replace('"', "").replace("null", "none");
        let mut cells: Vec<_> = limits
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| (name.clone(), text(value)))
            .collect();
        cells.sort();
        cells
    });
    let page = include_str!("../../../docs/capabilities.md");
    for table in [support, limits] {
        assert!(page.contains(&table), "docs/capabilities.md should have:\n{table}");
    }
}
