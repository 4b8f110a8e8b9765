//! Each role can operate with exactly the permissions that its transport's docs page lists. The
//! tests parse them from that page.

use serde::{Deserialize, Serialize};
use surebus::prelude::*;
use surebus_integration_tests::wait_for_value;

use super::output::{build_command, extract_column, run_process};
use crate::{
    examples::run_python_client,
    rabbitmq::brokers::get_dedicated_broker,
    servers::{asb, kafka},
};

const ROLES: [&str; 4] = ["sender", "consumer", "operator", "administrator"];
const PASSWORD: &str = "least-rights";

#[derive(Serialize, Deserialize, Message)]
#[message(name = "charge")]
struct Charge(u32);

/// Returns the text under the heading "Least rights".
fn extract_rights_section(page: &'static str) -> &'static str {
    page.split_once("## Least rights\n").unwrap().1.split("\n## ").next().unwrap()
}

/// Returns the cells of each table row whose first cell is a role.
fn parse_role_rows(page: &'static str) -> Vec<Vec<String>> {
    let cells =
        |line: &str| line.split('|').skip(1).map(|cell| cell.trim().replace('`', "")).collect();
    let rows = extract_rights_section(page).lines().map(cells);
    rows.filter(|row: &Vec<String>| row.first().is_some_and(|cell| ROLES.contains(&&**cell)))
        .collect()
}

fn build_application() -> surebus::BusBuilder {
    let fail = async |_: Charge, _: Context| Err::<(), HandlerError>("no".into());
    let redelivery = Redelivery::fixed(1, std::time::Duration::from_millis(1));
    let handler = Handler::new("charge", fail).redelivery(redelivery);
    Bus::builder().verify_only().endpoint(Endpoint::new("billing").handler(handler))
}

async fn check_role_permissions(url_for_role: impl Fn(&str) -> String) {
    let run_as = |role: &str, line: &str, input: &str| {
        run_process(build_command(line).env("BUS_URL", url_for_role(role)), input.as_bytes())
    };
    let topology = build_application().topology().unwrap().to_json();
    for role in ["sender", "consumer"] {
        run_as(role, "provision -", &topology).assert_exit_code(1, &["cannot"]);
    }
    run_as("administrator", "provision -", &topology).assert_contains("Provisioned");

    let consumer = build_application().connect(&url_for_role("consumer")).await.unwrap();
    let sender = Bus::builder().verify_only().connect(&url_for_role("sender")).await.unwrap();
    sender.send("billing", &Charge(1)).await.unwrap();
    sender.publish(&Charge(2)).await.unwrap();
    let delayed = SendOptions::new().delay(std::time::Duration::from_secs(1));
    sender.send_with("billing", &Charge(3), delayed).await.unwrap();
    run_as("sender", "send billing --type unknown", "4").assert_contains("Sent 1");
    let fetch_counts = async || {
        let rows = run_as("operator", "status billing --json", "").parse_rows();
        ["waiting", "errors", "skipped", "faults"]
            .map(|field| extract_column(&rows, field).concat())
            .join(" ")
    };
    wait_for_value("the counts", "0 3 1 3".to_owned(), fetch_counts).await;
    assert!(consumer.health().is_ready() && consumer.counters().lost_faults == 0);

    run_as("sender", "errors show billing", "").assert_exit_code(1, &["cannot"]);
    run_as("operator", "errors list billing", "").assert_contains("3 failed messages");
    run_as("operator", "errors replay billing --all", "").assert_contains("Replayed 3");
    wait_for_value("the counts", "0 3 1 6".to_owned(), fetch_counts).await;
    consumer.shutdown().await.unwrap();
    run_as("operator", "doctor --topology -", &topology).assert_contains("3 messages have failed");
    for kind in ["errors", "skipped", "faults"] {
        run_as("operator", &format!("{kind} purge billing --all --yes"), "")
            .assert_contains("Purged");
    }
    run_as("operator", "remove billing", "").assert_exit_code(1, &["cannot"]);
    run_as("administrator", "unsubscribe billing charge", "").assert_contains("Unsubscribed");
    run_as("administrator", "remove billing", "").assert_contains("Removed");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ"]
async fn rabbitmq_permissions_suffice() {
    let broker = get_dedicated_broker().await;
    broker.run_ctl(&["add_vhost", "shop"]).await;
    let page = extract_rights_section(include_str!("../../../../docs/rabbitmq.md"));
    for line in page.lines().filter_map(|line| line.strip_prefix("rabbitmqctl ")) {
        let words: Vec<_> = line.split_whitespace().map(|word| word.trim_matches('\'')).collect();
        broker.run_ctl(&["add_user", words[3], PASSWORD]).await;
        broker.run_ctl(&words).await;
    }
    check_role_permissions(|role| {
        format!("amqp://{role}:{PASSWORD}@127.0.0.1:{}/shop", broker.port())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn kafka_acls_suffice() {
    let users = ROLES.map(|role| format!(r#"user_{role}="{PASSWORD}""#)).join(" ");
    let broker = kafka::DedicatedServer::start(&format!(
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n\
         super.users=User:ANONYMOUS\n\
         listener.name.sasl.plain.sasl.jaas.config=\
         org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
    ))
    .await;
    let rows =
        serde_json::to_string(&parse_role_rows(include_str!("../../../../docs/kafka.md"))).unwrap();
    run_python_client("kafka_acls.py", &[&format!("127.0.0.1:{}", broker.port()), &rows]).await;
    let port = broker.sasl_port();
    check_role_permissions(|role| {
        format!("kafka://{role}:{PASSWORD}@127.0.0.1:{port}?partitions=1")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn service_bus_rights_suffice() {
    let (server, rows) = (
        asb::DedicatedServer::start(),
        parse_role_rows(include_str!("../../../../docs/service-bus.md")),
    );
    let parse_right = |name: &str| match name {
        "Send" => asb::Rights::SEND,
        "Listen" => asb::Rights::LISTEN,
        "Manage" => asb::Rights::MANAGE,
        other => panic!("{other:?} is not a right"),
    };
    check_role_permissions(|role| {
        let row = rows.iter().find(|row| row[0] == role).unwrap();
        server.connection_string(row[1].split(", ").map(parse_right).reduce(|a, b| a | b).unwrap())
    })
    .await;
}
