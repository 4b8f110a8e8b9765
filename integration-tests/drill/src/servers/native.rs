//! One server that `scripts/brokers` runs.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use test_kit::{
    cleanup::CleanupProcess,
    host::{allocate_port, build_brokers_command, read_checkout_file, run_command},
    proxy::Proxy,
};

use super::network::{ZONE_COUNT, start_proxies};
use crate::Error;

pub(crate) struct NativeServer {
    name: &'static str,
    pub(super) directory: PathBuf,
    pub(super) port: u16,
    pub(crate) proxies: [Proxy; ZONE_COUNT],
    _cleanup: CleanupProcess,
}

pub(super) fn postgres_url(port: u16) -> String {
    format!("postgres://postgres:postgres@127.0.0.1:{port}/postgres")
}

impl NativeServer {
    fn new(name: &'static str, directory: PathBuf) -> Result<Self, Error> {
        fs::create_dir_all(directory.join("config"))?;
        let (port, _cleanup) = (
            allocate_port(),
            CleanupProcess::spawn(&build_brokers_command("kill", name, &directory), &directory),
        );
        Ok(Self { name, directory, port, proxies: start_proxies(port), _cleanup })
    }

    pub(crate) fn postgres(directory: &Path) -> Result<Self, Error> {
        let server = Self::new("postgres", directory.join("postgres"))?;
        let base = read_checkout_file("scripts/servers/postgresql.conf")?;
        let overrides = format!("listen_addresses = '127.0.0.1'\nport = {}\n", server.port);
        server.write_file("config/postgresql.conf", &(base + &overrides))?;
        Ok(server)
    }

    /// Runs SQL on a PostgreSQL server, bypassing its proxies. Returns one line per row.
    pub(crate) fn run_query(&self, sql: &str) -> Result<String, Error> {
        let url = postgres_url(self.port);
        self.run_tool(&[
            "psql",
            "--no-psqlrc",
            "--quiet",
            "--no-align",
            "--tuples-only",
            &url,
            "-c",
            sql,
        ])
    }

    pub(super) fn rabbitmq(directory: &Path, count: usize) -> Result<Vec<Self>, Error> {
        let peer = |index| {
            format!("cluster_formation.classic_config.nodes.{index} = n{index}@localhost\n")
        };
        let peers: String = (0..count).map(peer).collect();
        let (epmd, cookie) = (allocate_port(), format!("{:032x}", fastrand::u128(..)));
        let node = |index| {
            let node = Self::new("rabbitmq", directory.join(format!("rabbitmq-{index}")))?;
            let listener = format!("listeners.tcp.default = 127.0.0.1:{}\n", node.port);
            node.write_file("config/rabbitmq.conf", &(listener + &peers))?;
            node.write_file("config/node", &format!("n{index}"))?;
            // Nodes discover each other through one epmd, and authenticate with the cookie.
            node.write_file("epmd.port", &epmd.to_string())?;
            node.write_file(".erlang.cookie", &cookie)?;
            fs::set_permissions(
                node.directory.join(".erlang.cookie"),
                PermissionsExt::from_mode(0o400),
            )?;
            Ok(node)
        };
        (0..count).map(node).collect()
    }

    pub(super) fn kafka(directory: &Path, count: usize) -> Result<Vec<Self>, Error> {
        let base = read_checkout_file("scripts/servers/kafka.properties")?;
        let controllers: Vec<_> = (0..count).map(|_| allocate_port()).collect();
        let voter = |(index, port)| format!("{index}@127.0.0.1:{port}");
        let voters = controllers.iter().enumerate().map(voter).collect::<Vec<_>>().join(",");
        let node = |(index, controller)| {
            let mut node = Self::new("kafka", directory.join(format!("kafka-{index}")))?;
            // A client connects to the advertised address, so each zone needs its own listener.
            let [port_a, port_b] = [allocate_port(), allocate_port()];
            node.proxies =
                [port_a, port_b].map(|port| Proxy::start(&format!("tcp://127.0.0.1:{port}")));
            let [proxy_a, proxy_b] = node.proxies.each_ref().map(Proxy::port);
            let (client, data) =
                (format!("CLIENT://127.0.0.1:{}", node.port), node.directory.join("data"));
            let properties = format!(
                "{base}\n\
                 node.id={index}\n\
                 listener.security.protocol.map=CONTROLLER:PLAINTEXT,CLIENT:PLAINTEXT,A:PLAINTEXT,B:PLAINTEXT\n\
                 listeners={client},A://127.0.0.1:{port_a},B://127.0.0.1:{port_b},CONTROLLER://127.0.0.1:{controller}\n\
                 advertised.listeners={client},A://127.0.0.1:{proxy_a},B://127.0.0.1:{proxy_b}\n\
                 controller.quorum.voters={voters}\n\
                 offsets.topic.replication.factor={count}\n\
                 log.dirs={data}\n",
                data = data.display(),
            );
            node.write_file("config/server.properties", &properties)?;
            Ok(node)
        };
        controllers.iter().enumerate().map(node).collect()
    }

    pub(crate) fn start(&self) -> Result<(), Error> {
        Ok(run_command(&mut build_brokers_command("start", self.name, &self.directory))
            .map(drop)?)
    }

    pub(crate) fn kill(&self) -> Result<(), Error> {
        Ok(run_command(&mut build_brokers_command("kill", self.name, &self.directory)).map(drop)?)
    }

    pub(super) fn run_tool(&self, args: &[&str]) -> Result<String, Error> {
        Ok(run_command(build_brokers_command("ctl", self.name, &self.directory).args(args))?)
    }

    fn write_file(&self, path: &str, content: &str) -> std::io::Result<()> {
        fs::write(self.directory.join(path), content)
    }
}
