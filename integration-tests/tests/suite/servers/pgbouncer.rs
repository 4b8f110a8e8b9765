//! Debian's PgBouncer, which always runs natively.

use url::Url;

use super::instance::{Instance, ServerBuilder, ServerSpec};

const SPEC: ServerSpec = ServerSpec {
    name: "pgbouncer",
    image: "",
    image_config_directory: "",
    image_env: &[],
    image_command: &[],
    image_ctl: "",
    image_setup_start_count: 0,
    ready_line: "",
};

/// A connection pooler for one test. It is stopped and removed on drop.
pub struct DedicatedServer {
    url: Url,
    _instance: Instance,
}

impl DedicatedServer {
    /// Starts a pooler for the server, user and database of `server_url`. All settings but
    /// `pool_mode`, the addresses and the credentials have their defaults.
    pub async fn start(server_url: &str, pool_mode: &str) -> Self {
        let mut url = Url::parse(server_url).unwrap();
        let (builder, port) = ServerBuilder::native(&SPEC);
        let credentials = format!("\"{}\" \"{}\"\n", url.username(), url.password().unwrap());
        let auth_file = builder.write_file("userlist.txt", &credentials);
        let (server_host, server_port) = (url.host_str().unwrap(), url.port().unwrap_or(5432));
        let config = format!(
            "[databases]\n* = host={server_host} port={server_port}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_file = {auth_file}\npool_mode = {pool_mode}\n"
        );
        builder.write_file("pgbouncer.ini", &config);
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(port)).unwrap();
        Self { url, _instance: builder.start().await }
    }

    pub fn url(&self) -> String {
        self.url.to_string()
    }
}
