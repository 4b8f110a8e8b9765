use std::net::TcpStream;

use super::run_python;
use crate::servers::rabbitmq::{self, DedicatedServer};

const CONNECT: &str = "
import pika, sys
pika.BlockingConnection(pika.URLParameters(sys.argv[1])).close()
";

const CONNECT_WITH_TLS: &str = "
import pika, ssl, sys
port, ca, *identity = sys.argv[1:]
context = ssl.create_default_context(cafile=ca)
login = pika.PlainCredentials('guest', 'guest')
if identity:
    context.load_cert_chain(*identity)
    login = pika.credentials.ExternalCredentials()
tls = pika.SSLOptions(context, 'localhost')
pika.BlockingConnection(
    pika.ConnectionParameters('127.0.0.1', int(port), credentials=login, ssl_options=tls)
).close()
";

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_shared_broker_accepts_clients() {
    run_python(CONNECT, &[&rabbitmq::get_shared_url().await]).unwrap();
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_dedicated_broker_requires_certificates_restarts_after_a_kill_and_stops_on_drop() {
    let broker = DedicatedServer::start("max_message_size = 4096").await;
    let address = ("127.0.0.1", broker.port());
    let limit = broker.run_ctl(&["eval", "application:get_env(rabbit, max_message_size)."]).await;
    assert_eq!(limit.trim(), "{ok,4096}");
    broker.run_ctl(&["add_vhost", "durable"]).await;

    let (port, files) = (broker.tls_port().to_string(), broker.certificates());
    let [ca, cert, key] =
        [&files.ca, &files.client_cert, &files.client_key].map(|path| path.to_str().unwrap());
    run_python(CONNECT_WITH_TLS, &[&port, ca, cert, key]).unwrap();
    run_python(CONNECT_WITH_TLS, &[&port, ca]).unwrap_err();

    broker.kill().await;
    TcpStream::connect(address).unwrap_err();
    broker.restart().await;
    run_python(CONNECT, &[&broker.url()]).unwrap();
    assert!(broker.run_ctl(&["list_vhosts"]).await.contains("durable"));

    let ca = files.ca.clone();
    drop(broker);
    TcpStream::connect(address).unwrap_err();
    assert!(!ca.exists());
}
