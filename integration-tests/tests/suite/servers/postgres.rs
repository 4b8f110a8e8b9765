//! PostgreSQL.

use super::instance::{Instance, ServerBuilder, ServerSpec, SharedServer};

const SPEC: ServerSpec = ServerSpec {
    name: "postgres",
    image: "postgres:18",
    image_config_directory: "/etc/postgresql",
    image_env: &[("POSTGRES_PASSWORD", "postgres")],
    image_command: &["-c", "config_file=/etc/postgresql/postgresql.conf"],
    image_ctl: "psql",
    image_setup_start_count: 1,
    ready_line: "ready to accept connections",
};

const BASE_CONF: &str = include_str!("../../../../scripts/servers/postgresql.conf");

/// The superuser URL of the server that all tests share. It may be an external server, so a test
/// must not stop or reconfigure it, and must use its own database or schema.
pub async fn get_shared_url() -> String {
    static SHARED: SharedServer = SharedServer::new();
    SHARED.get_url(&SPEC, |builder| format_url(write_config(builder, ""))).await
}

fn format_url(port: u16) -> String {
    format!("postgres://postgres:postgres@127.0.0.1:{port}/postgres")
}

/// Writes `postgresql.conf`, and returns the port.
fn write_config(builder: &mut ServerBuilder, extra_conf: &str) -> u16 {
    let (address, port) = (builder.bind_address(), builder.allocate_port());
    let conf =
        format!("{BASE_CONF}\nlisten_addresses = '{address}'\nport = {port}\n{extra_conf}\n");
    builder.write_file("postgresql.conf", &conf);
    port
}

/// A server for one test. It is stopped and removed on drop.
pub struct DedicatedServer {
    instance: Instance,
    port: u16,
}

impl DedicatedServer {
    /// Starts a server, with `extra_conf` as the last lines of its `postgresql.conf`.
    pub async fn start(extra_conf: &str) -> Self {
        let mut builder = ServerBuilder::dedicated(&SPEC);
        let port = write_config(&mut builder, extra_conf);
        Self { instance: builder.start().await, port }
    }

    /// The superuser URL of the database `postgres`.
    pub fn url(&self) -> String {
        format_url(self.port)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Sends SIGKILL to the server and its backends, and waits until they have exited.
    pub async fn kill(&self) {
        self.instance.kill().await;
    }

    /// Starts a killed server with the same data and port, and waits until it has recovered.
    pub async fn restart(&self) {
        self.instance.restart().await;
    }
}
