//! RabbitMQ.

use super::Certificates;
use super::instance::{Instance, ServerBuilder, ServerSpec, SharedServer};

const SPEC: ServerSpec = ServerSpec {
    name: "rabbitmq",
    image: "rabbitmq:4.4",
    image_config_directory: "/etc/rabbitmq",
    image_env: &[],
    image_command: &[],
    image_ctl: "rabbitmqctl",
    image_setup_start_count: 0,
    ready_line: "Server startup complete",
};

/// The URL of the broker that all tests share. It may be an external server, so a test must not
/// stop or reconfigure it.
pub async fn get_shared_url() -> String {
    static SHARED: SharedServer = SharedServer::new();
    SHARED.get_url(&SPEC, |builder| format_url(write_config(builder, ""))).await
}

fn format_url(port: u16) -> String {
    format!("amqp://guest:guest@127.0.0.1:{port}")
}

/// Writes `rabbitmq.conf`, and returns the plaintext port.
fn write_config(builder: &mut ServerBuilder, extra_conf: &str) -> u16 {
    let (address, port) = (builder.bind_address(), builder.allocate_port());
    // In a container, clients do not connect from a loopback address.
    let conf = format!(
        "listeners.tcp.default = {address}:{port}\n\
         loopback_users.guest = false\n\
         {extra_conf}\n"
    );
    builder.write_file("rabbitmq.conf", &conf);
    port
}

/// A broker for one test. It is stopped and removed on drop.
pub struct DedicatedServer {
    instance: Instance,
    port: u16,
    tls_port: u16,
    management_port: Option<u16>,
    certificates: Certificates,
}

impl DedicatedServer {
    /// Starts a broker, with `extra_conf` as the last lines of its `rabbitmq.conf`.
    pub async fn start(extra_conf: &str) -> Self {
        Self::start_broker(extra_conf, false).await
    }

    /// Like [`start`](Self::start), with the management plugin.
    pub async fn start_with_management(extra_conf: &str) -> Self {
        Self::start_broker(extra_conf, true).await
    }

    async fn start_broker(extra_conf: &str, has_management: bool) -> Self {
        let mut builder = ServerBuilder::dedicated(&SPEC);
        let certificates = builder.issue_certificates("guest");
        let ca = builder.write_file("ca.pem", &certificates.ca_pem);
        let server = builder.write_file("server.pem", &certificates.server_pem);
        let plugin = if has_management { ",rabbitmq_management" } else { "" };
        builder.write_file("enabled_plugins", &format!("[rabbitmq_auth_mechanism_ssl{plugin}].\n"));
        let (address, tls_port) = (builder.bind_address(), builder.allocate_port());
        let management_port = has_management.then(|| builder.allocate_port());
        let management = management_port.map_or_else(String::new, |port| {
            format!("management.tcp.ip = {address}\nmanagement.tcp.port = {port}")
        });
        let conf = format!(
            "listeners.ssl.default = {address}:{tls_port}\n\
             ssl_options.cacertfile = {ca}\n\
             ssl_options.certfile = {server}\n\
             ssl_options.keyfile = {server}\n\
             ssl_options.verify = verify_peer\n\
             ssl_options.fail_if_no_peer_cert = true\n\
             ssl_cert_login_from = common_name\n\
             auth_mechanisms.1 = PLAIN\n\
             auth_mechanisms.2 = EXTERNAL\n\
             {management}\n\
             {extra_conf}"
        );
        let port = write_config(&mut builder, &conf);
        Self { instance: builder.start().await, port, tls_port, management_port, certificates }
    }

    /// The URL of the plaintext listener, for the user `guest`.
    pub fn url(&self) -> String {
        format_url(self.port)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The port that requires a client certificate. EXTERNAL authenticates the certificate from
    /// [`Self::certificates`] as `guest`.
    pub fn tls_port(&self) -> u16 {
        self.tls_port
    }

    /// The HTTP API of a broker from [`start_with_management`](Self::start_with_management).
    pub fn management_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.management_port.unwrap())
    }

    pub fn certificates(&self) -> &Certificates {
        &self.certificates
    }

    /// Sends SIGKILL, and waits until the broker has exited.
    pub async fn kill(&self) {
        self.instance.kill().await;
    }

    /// Starts a killed broker with the same data and ports.
    pub async fn restart(&self) {
        self.instance.restart().await;
    }

    /// Runs `rabbitmqctl`, and returns its output.
    pub async fn run_ctl(&self, args: &[&str]) -> String {
        self.instance.run_ctl(args).await
    }
}
