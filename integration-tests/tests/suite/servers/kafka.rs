//! Apache Kafka, as one KRaft node or as a cluster of three.

use std::time::Duration;

use super::host::allocate_port;
use super::instance::{Instance, ServerBuilder, ServerSpec, SharedServer};
use super::{Certificates, Proxy};

const SPEC: ServerSpec = ServerSpec {
    name: "kafka",
    image: "apache/kafka:4.2.2",
    image_config_directory: "/mnt/shared/config",
    image_env: &[("KAFKA_HEAP_OPTS", "-Xmx512m")],
    image_command: &[],
    image_ctl: "/opt/kafka/bin/kafka-run-class.sh",
    image_setup_start_count: 0,
    ready_line: "Kafka Server started",
};

const BASE_PROPERTIES: &str = include_str!("../../../../scripts/servers/kafka.properties");

/// The SASL user of a [`DedicatedServer`] broker.
pub const USER: &str = "surebus";
pub const PASSWORD: &str = "surebus-secret";

/// The URL of the broker that all tests share. It may be an external server, so a test must not
/// stop or reconfigure it.
pub async fn get_shared_url() -> String {
    static SHARED: SharedServer = SharedServer::new();
    SHARED.get_url(&SPEC, |builder| format_url(write_config(builder, &[], ""))).await
}

fn format_url(port: u16) -> String {
    format!("kafka://127.0.0.1:{port}")
}

/// Writes `server.properties`, and returns the plaintext port.
fn write_config(
    builder: &mut ServerBuilder,
    secure_listeners: &[(&str, u16)],
    extra_properties: &str,
) -> u16 {
    let (port, controller_port) = (builder.allocate_port(), allocate_port());
    let format_listeners = |address| {
        let listeners = [&[("CLIENT", port)], secure_listeners].concat();
        let listeners: Vec<_> =
            listeners.iter().map(|(name, port)| format!("{name}://{address}:{port}")).collect();
        listeners.join(",")
    };
    let properties = format!(
        "{BASE_PROPERTIES}\n\
         listeners={bound},CONTROLLER://127.0.0.1:{controller_port}\n\
         advertised.listeners={advertised}\n\
         controller.quorum.voters=1@127.0.0.1:{controller_port}\n\
         log.dirs={data}\n\
         {extra_properties}\n",
        bound = format_listeners(builder.bind_address()),
        advertised = format_listeners("127.0.0.1"),
        data = builder.data_directory("/var/lib/kafka/data"),
    );
    builder.write_file("server.properties", &properties);
    port
}

fn format_sasl_properties(listener: &str) -> String {
    let logins = [
        ("plain", format!(r#"plain.PlainLoginModule required user_{USER}="{PASSWORD}""#)),
        ("scram-sha-256", "scram.ScramLoginModule required".to_owned()),
        ("scram-sha-512", "scram.ScramLoginModule required".to_owned()),
        ("oauthbearer", "oauthbearer.OAuthBearerLoginModule required".to_owned()),
    ];
    let lines = logins.map(|(mechanism, login)| {
        format!(
            "listener.name.{listener}.{mechanism}.sasl.jaas.config=\
             org.apache.kafka.common.security.{login};\n"
        )
    });
    lines.concat()
}

/// A broker for one test. It is stopped and removed on drop.
pub struct DedicatedServer {
    instance: Instance,
    port: u16,
    tls_port: u16,
    sasl_port: u16,
    sasl_tls_port: u16,
    certificates: Certificates,
}

impl DedicatedServer {
    /// Starts a broker, with `extra_properties` as the last lines of its `server.properties`.
    pub async fn start(extra_properties: &str) -> Self {
        let mut builder = ServerBuilder::dedicated(&SPEC);
        let certificates = builder.issue_certificates(USER);
        let properties = format!(
            "ssl.truststore.type=PEM\n\
             ssl.truststore.location={ca}\n\
             ssl.keystore.type=PEM\n\
             ssl.keystore.location={server}\n\
             listener.name.tls.ssl.client.auth=required\n\
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER\n\
             {sasl}{sasl_tls}{extra_properties}",
            ca = builder.write_file("ca.pem", &certificates.ca_pem),
            server = builder.write_file("server.pem", &certificates.server_pem),
            sasl = format_sasl_properties("sasl"),
            sasl_tls = format_sasl_properties("sasltls"),
        );
        let (tls_port, sasl_port, sasl_tls_port) =
            (builder.allocate_port(), builder.allocate_port(), builder.allocate_port());
        let listeners = [("TLS", tls_port), ("SASL", sasl_port), ("SASLTLS", sasl_tls_port)];
        let port = write_config(&mut builder, &listeners, &properties);
        let instance = builder.start().await;
        Self { instance, port, tls_port, sasl_port, sasl_tls_port, certificates }
    }

    /// The URL of the plaintext listener.
    pub fn url(&self) -> String {
        format_url(self.port)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The port of the listener that requires a client certificate.
    pub fn tls_port(&self) -> u16 {
        self.tls_port
    }

    /// The port for SASL without TLS. It accepts [`USER`] and [`PASSWORD`] with PLAIN, and with
    /// SCRAM after [`Self::add_scram_user`]. With OAUTHBEARER, it accepts an unsecured JWT with
    /// `sub` and `exp`.
    pub fn sasl_port(&self) -> u16 {
        self.sasl_port
    }

    /// The port for the same SASL mechanisms over TLS, with no client certificate.
    pub fn sasl_tls_port(&self) -> u16 {
        self.sasl_tls_port
    }

    pub fn certificates(&self) -> &Certificates {
        &self.certificates
    }

    /// Creates the credentials of [`USER`] for `mechanism`: `SCRAM-SHA-256` or `SCRAM-SHA-512`.
    /// This takes seconds, so `start` does not do it.
    pub async fn add_scram_user(&self, mechanism: &str) {
        self.run_ctl(&[
            "kafka.admin.ConfigCommand",
            &format!("--bootstrap-server=127.0.0.1:{}", self.port),
            "--alter",
            &format!("--user={USER}"),
            "--add-config",
            &format!("{mechanism}=[password={PASSWORD}]"),
        ])
        .await;
    }

    /// Sends SIGKILL, and waits until the broker has exited.
    pub async fn kill(&self) {
        self.instance.kill().await;
    }

    /// Starts a killed broker with the same data and ports.
    pub async fn restart(&self) {
        self.instance.restart().await;
    }

    /// Runs one of Kafka's tools, and returns its output. `args` starts with the tool's class.
    pub async fn run_ctl(&self, args: &[&str]) -> String {
        self.instance.run_ctl(args).await
    }
}

/// Three brokers for one test, which always run natively. Broker 1 is also the controller, and has
/// `ManagedTopicPolicy.java` as its policy.
pub struct Cluster {
    brokers: [Instance; 3],
    port: u16,
    /// Between broker 3 and the controller.
    controller_proxy: Proxy,
}

impl Cluster {
    pub async fn start() -> Self {
        let controller_port = allocate_port();
        let controller_proxy = Proxy::start(&format_url(controller_port));
        let configure_broker = |node_id: u32| {
            let voter_port = if node_id == 3 { controller_proxy.port() } else { controller_port };
            let (builder, port) = ServerBuilder::native(&SPEC);
            let role_properties = if node_id == 1 {
                builder
                    .write_file("ManagedTopicPolicy.java", include_str!("ManagedTopicPolicy.java"));
                format!(
                    "listeners=CLIENT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}\n\
                     create.topic.policy.class.name=ManagedTopicPolicy"
                )
            } else {
                format!("process.roles=broker\nlisteners=CLIENT://127.0.0.1:{port}")
            };
            let properties = format!(
                "{BASE_PROPERTIES}\n\
                 node.id={node_id}\n\
                 {role_properties}\n\
                 controller.quorum.voters=1@127.0.0.1:{voter_port}\n\
                 initial.broker.registration.timeout.ms=180000\n\
                 broker.session.timeout.ms=15000\n\
                 controller.quorum.request.timeout.ms=30000\n\
                 controller.quorum.fetch.timeout.ms=30000\n\
                 offsets.topic.num.partitions=1\n\
                 offsets.topic.replication.factor=3\n\
                 log.dirs={data}\n",
                data = builder.data_directory(""),
            );
            builder.write_file("server.properties", &properties);
            // Three JVMs start concurrently, and would otherwise starve the other tests of CPU.
            builder.write_file("jvm.options", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC");
            (builder, port)
        };
        let [(first, port), (second, _), (third, _)] = [1, 2, 3].map(configure_broker);
        let brokers = tokio::join!(first.start(), second.start(), third.start()).into();
        Self { brokers, port, controller_proxy }
    }

    /// The URL of broker 1.
    pub fn url(&self) -> String {
        format_url(self.port)
    }

    /// Adds `round_trip` to each request of broker 3 to the controller, so that its metadata is stale.
    pub fn delay_third_broker(&self, round_trip: Duration) {
        self.controller_proxy.set_round_trip_delay(round_trip);
    }

    pub async fn kill_third_broker(&self) {
        self.brokers[2].kill().await;
    }
}
