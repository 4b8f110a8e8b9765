use std::net::TcpStream;

use super::run_python;
use crate::servers::kafka::{self, DedicatedServer, PASSWORD, USER};

const CREATE_TOPIC: &str = "
import sys
from confluent_kafka.admin import AdminClient, NewTopic
admin = AdminClient({'bootstrap.servers': sys.argv[1].removeprefix('kafka://')})
admin.create_topics([NewTopic('durable', 1)])['durable'].result()
";

/// Prints the topics, or fails at the first error that the client reports.
const LIST_TOPICS: &str = "
import sys
from confluent_kafka import KafkaException, Producer
url, *settings = sys.argv[1:]
errors = []
client = Producer(
    {'bootstrap.servers': url.removeprefix('kafka://'), 'error_cb': errors.append}
    | dict(setting.split('=', 1) for setting in settings)
)
for _ in range(60):
    try:
        print(*client.list_topics(timeout=1).topics)
        sys.exit()
    except KafkaException:
        client.poll(0)
        if errors:
            break
sys.exit(str(errors))
";

fn list_topics(port: u16, settings: &[&str]) -> Result<String, String> {
    run_python(LIST_TOPICS, &[&[format!("127.0.0.1:{port}").as_str()], settings].concat())
}

#[tokio::test]
#[ignore = "needs Kafka: run scripts/test"]
async fn the_shared_broker_accepts_clients() {
    run_python(LIST_TOPICS, &[&kafka::get_shared_url().await]).unwrap();
}

#[tokio::test]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_dedicated_broker_requires_credentials_and_keeps_its_data_after_a_kill() {
    let broker = DedicatedServer::start("").await;
    run_python(CREATE_TOPIC, &[&broker.url()]).unwrap();

    let files = broker.certificates();
    let ca = format!("ssl.ca.location={}", files.ca.display());
    let cert = format!("ssl.certificate.location={}", files.client_cert.display());
    let key = format!("ssl.key.location={}", files.client_key.display());
    list_topics(broker.tls_port(), &["security.protocol=SSL", &ca, &cert, &key]).unwrap();
    list_topics(broker.tls_port(), &["security.protocol=SSL", &ca]).unwrap_err();

    broker.add_scram_user("SCRAM-SHA-256").await;
    broker.add_scram_user("SCRAM-SHA-512").await;
    for (port, protocol) in [
        (broker.sasl_port(), "security.protocol=SASL_PLAINTEXT"),
        (broker.sasl_tls_port(), "security.protocol=SASL_SSL"),
    ] {
        for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
            let log_in = |password| {
                let mechanism = format!("sasl.mechanism={mechanism}");
                let user = format!("sasl.username={USER}");
                let password = format!("sasl.password={password}");
                list_topics(port, &[protocol, &ca, &mechanism, &user, &password])
            };
            log_in(PASSWORD).unwrap();
            assert!(log_in("wrong").unwrap_err().contains("_AUTHENTICATION"));
        }
        let token = [
            "sasl.mechanism=OAUTHBEARER",
            "enable.sasl.oauthbearer.unsecure.jwt=true",
            "sasl.oauthbearer.config=principal=anyone",
        ];
        list_topics(port, &[&[protocol, &ca], &token[..]].concat()).unwrap();
    }

    broker.kill().await;
    TcpStream::connect(("127.0.0.1", broker.port())).unwrap_err();
    broker.restart().await;
    assert_eq!(list_topics(broker.port(), &[]).unwrap(), "durable");
}
