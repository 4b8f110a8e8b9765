//! Configuration and lifecycle of a server, whether it runs natively or in a container.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::Certificates;
use super::cleanup::CleanupProcess;
use super::container::ContainerRunner;
use super::host::{get_cache_directory, read_env_var, run_blocking};
use super::native::NativeRunner;

/// The static description of one type of server.
pub struct ServerSpec {
    /// The server's name in `scripts/servers/`.
    pub name: &'static str,
    /// The official image.
    pub image: &'static str,
    /// The directory from which the image reads its configuration.
    pub image_config_directory: &'static str,
    pub image_env: &'static [(&'static str, &'static str)],
    /// Overrides the image's command, unless it is empty.
    pub image_command: &'static [&'static str],
    /// The administration tool in the image.
    pub image_ctl: &'static str,
    /// The number of times that a new container starts the server for initialization only.
    pub image_setup_start_count: usize,
    /// The text that the server logs once it accepts clients.
    pub ready_line: &'static str,
}

impl ServerSpec {
    pub fn url_variable(&self) -> String {
        format!("SUREBUS_TEST_{}", self.name.to_uppercase())
    }

    fn select_launch_mode(&self) -> LaunchMode {
        match read_env_var("SUREBUS_TEST_PRIVATE").as_deref() {
            Some("native") => LaunchMode::Native,
            Some("container") => LaunchMode::Container,
            Some(other) => panic!("SUREBUS_TEST_PRIVATE is `{other}`: use `native` or `container`"),
            None if read_env_var(&self.url_variable()).is_some() => LaunchMode::Native,
            None => LaunchMode::Container,
        }
    }
}

#[derive(Clone, Copy)]
enum LaunchMode {
    Native,
    Container,
}

/// Controls one server. `start` returns once the server accepts clients.
pub trait Runner: Send + Sync {
    fn start(&self) -> Result<(), String>;
    fn kill(&self) -> Result<(), String>;
    fn run_ctl(&self, args: &[String]) -> Result<String, String>;
    /// Spawns the process that will remove the server and `directory`.
    fn spawn_cleanup(&self, directory: &Path) -> CleanupProcess;
}

/// Configures a server, and then starts it.
pub struct ServerBuilder {
    spec: &'static ServerSpec,
    launch_mode: LaunchMode,
    directory: PathBuf,
    ports: Vec<u16>,
}

impl ServerBuilder {
    pub fn dedicated(spec: &'static ServerSpec) -> Self {
        Self::new(spec, spec.select_launch_mode())
    }

    /// For a server that always runs natively, such as those in `scripts/servers/dedicated/`. Also
    /// returns its client port.
    pub fn native(spec: &'static ServerSpec) -> (Self, u16) {
        let mut builder = Self::new(spec, LaunchMode::Native);
        let port = builder.allocate_port();
        std::fs::write(builder.directory.join("client.port"), port.to_string()).unwrap();
        (builder, port)
    }

    fn new(spec: &'static ServerSpec, launch_mode: LaunchMode) -> Self {
        let name = format!("surebus-test-{}-{:016x}", spec.name, fastrand::u64(..));
        let directory = get_cache_directory().join("dedicated").join(name);
        std::fs::create_dir_all(directory.join("config")).unwrap();
        Self { spec, launch_mode, directory, ports: Vec::new() }
    }

    /// The address for listeners. A container's ports are published only on loopback.
    pub fn bind_address(&self) -> &'static str {
        match self.launch_mode {
            LaunchMode::Native => "127.0.0.1",
            LaunchMode::Container => "0.0.0.0",
        }
    }

    /// Allocates a listener port, which has the same number for the server and for its clients.
    pub fn allocate_port(&mut self) -> u16 {
        let port = super::host::allocate_port();
        self.ports.push(port);
        port
    }

    /// Writes a configuration file, and returns the path by which the server reads it.
    pub fn write_file(&self, name: &str, content: &str) -> String {
        let path = self.directory.join("config").join(name);
        std::fs::write(&path, content).unwrap();
        match self.launch_mode {
            LaunchMode::Native => path.display().to_string(),
            LaunchMode::Container => format!("{}/{name}", self.spec.image_config_directory),
        }
    }

    /// The server's data directory, which is `image_directory` in a container.
    pub fn data_directory(&self, image_directory: &str) -> String {
        match self.launch_mode {
            LaunchMode::Native => self.directory.join("data").display().to_string(),
            LaunchMode::Container => image_directory.to_owned(),
        }
    }

    pub fn issue_certificates(&self, client_name: &str) -> Certificates {
        Certificates::issue(&self.directory, client_name)
    }

    pub async fn start(self) -> Instance {
        run_blocking(move || self.start_blocking()).await
    }

    fn start_blocking(self) -> Result<Instance, String> {
        let runner: Arc<dyn Runner> = match self.launch_mode {
            LaunchMode::Native => Arc::new(NativeRunner::new(self.spec, &self.directory)),
            LaunchMode::Container => {
                Arc::new(ContainerRunner::new(self.spec, &self.directory, self.ports))
            }
        };
        let cleanup = runner.spawn_cleanup(&self.directory);
        runner.start()?;
        Ok(Instance { runner, _cleanup: cleanup })
    }
}

/// A server that this process started. It is stopped and removed on drop.
pub struct Instance {
    runner: Arc<dyn Runner>,
    _cleanup: CleanupProcess,
}

impl Instance {
    pub async fn kill(&self) {
        let runner = self.runner.clone();
        run_blocking(move || runner.kill()).await;
    }

    pub async fn restart(&self) {
        let runner = self.runner.clone();
        run_blocking(move || runner.start()).await;
    }

    pub async fn run_ctl(&self, args: &[&str]) -> String {
        let runner = self.runner.clone();
        let args: Vec<_> = args.iter().map(ToString::to_string).collect();
        run_blocking(move || runner.run_ctl(&args)).await
    }
}

/// The server that all tests share. It is not tied to a runtime, because each test has its own.
pub struct SharedServer(OnceLock<Result<(String, Instance), String>>);

impl SharedServer {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Returns the URL in the server's environment variable. If that is unset, starts a container
    /// on first use, and returns the URL from `configure`.
    pub async fn get_url(
        &'static self,
        spec: &'static ServerSpec,
        configure: fn(&mut ServerBuilder) -> String,
    ) -> String {
        if let Some(url) = read_env_var(&spec.url_variable()) {
            return url;
        }
        run_blocking(move || {
            let started = self.0.get_or_init(|| {
                let mut builder = ServerBuilder::new(spec, LaunchMode::Container);
                Ok((configure(&mut builder), builder.start_blocking()?))
            });
            started.as_ref().map(|(url, _)| url.clone()).map_err(String::clone)
        })
        .await
    }
}
