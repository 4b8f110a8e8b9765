//! A server in a container. Testcontainers creates it, and the `docker` command does the rest,
//! since testcontainers can neither send SIGKILL nor clean up after this process has ended.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use testcontainers::core::ContainerPort;
use testcontainers::runners::SyncRunner;
use testcontainers::{ContainerRequest, GenericImage, ImageExt};

use super::cleanup::CleanupProcess;
use super::host::{read_env_var, run_command};
use super::instance::{Runner, ServerSpec};

const START_TIMEOUT: Duration = Duration::from_secs(180);

pub struct ContainerRunner {
    spec: &'static ServerSpec,
    name: String,
    config_directory: PathBuf,
    ports: Vec<u16>,
    start_count: AtomicUsize,
}

impl ContainerRunner {
    pub fn new(spec: &'static ServerSpec, directory: &Path, ports: Vec<u16>) -> Self {
        let name = directory.file_name().unwrap().display().to_string();
        Self {
            spec,
            name,
            config_directory: directory.join("config"),
            ports,
            start_count: AtomicUsize::new(0),
        }
    }

    fn build_docker_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new("docker");
        command.args(args).arg(&self.name);
        command
    }

    fn create_container(&self) -> Result<(), String> {
        let url_variable = self.spec.url_variable();
        let image = read_env_var(&format!("{url_variable}_IMAGE"));
        let image = image.as_deref().unwrap_or(self.spec.image);
        self.create_from_image(image).map_err(|cause| {
            format!(
                "cannot start {name} from the image {image}: {cause}\n\
                 Run the tests with `scripts/test`, which needs no Docker; or start Docker; or set \
                 {url_variable}, as `eval \"$(scripts/brokers up {name})\"` does.",
                name = self.spec.name,
            )
        })
    }

    fn create_from_image(&self, image: &str) -> Result<(), String> {
        // A container that the `docker` command cannot reach would never be removed.
        run_command(Command::new("docker").args(["version", "--format", "{{.Server.Version}}"]))?;

        let mut request = build_request(image, &self.name);
        if !self.spec.image_command.is_empty() {
            request = request.with_cmd(self.spec.image_command.iter().copied());
        }
        for &port in &self.ports {
            request = request.with_mapped_port(port, ContainerPort::Tcp(port));
        }
        for &(name, value) in self.spec.image_env {
            request = request.with_env_var(name, value);
        }
        for file in std::fs::read_dir(&self.config_directory).unwrap().map(Result::unwrap) {
            let target =
                format!("{}/{}", self.spec.image_config_directory, file.file_name().display());
            request = request.with_copy_to(target, std::fs::read(file.path()).unwrap());
        }
        // The cleanup process removes the container, so the handle must not.
        request.start().map(std::mem::forget).map_err(|error| error.to_string())
    }

    /// The log spans restarts, so the server is ready when `ready_line` occurs `start_count` times.
    fn wait_until_ready(&self, start_count: usize) -> Result<(), String> {
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let running = run_command(&mut self.build_docker_command(&[
                "inspect",
                "--format",
                "{{.State.Running}}",
            ]))?;
            let output =
                self.build_docker_command(&["logs"]).output().map_err(|error| error.to_string())?;
            let log = [output.stdout, output.stderr].concat();
            let log = String::from_utf8_lossy(&log);
            if log.matches(self.spec.ready_line).count() >= start_count {
                return Ok(());
            }
            if running.trim() != "true" || Instant::now() > deadline {
                return Err(format!("{} did not start. Its log:\n{log}", self.spec.name));
            }
            std::thread::sleep(Duration::from_millis(250));
        }
    }
}

/// Builds the request for a container whose ports are published only on loopback.
pub fn build_request(image: &str, name: &str) -> ContainerRequest<GenericImage> {
    let (repository, tag) =
        image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((image, "latest"));
    GenericImage::new(repository, tag).with_container_name(name).with_host_config_modifier(|host| {
        host.publish_all_ports = Some(false);
        let bindings = host.port_bindings.iter_mut().flat_map(|ports| ports.values_mut());
        for binding in bindings.flatten().flatten() {
            binding.host_ip = Some("127.0.0.1".to_owned());
        }
    })
}

impl Runner for ContainerRunner {
    fn start(&self) -> Result<(), String> {
        let previous_start_count = self.start_count.fetch_add(1, Ordering::Relaxed);
        if previous_start_count == 0 {
            self.create_container()?;
        } else {
            run_command(&mut self.build_docker_command(&["start"]))?;
        }
        self.wait_until_ready(self.spec.image_setup_start_count + previous_start_count + 1)
    }

    fn kill(&self) -> Result<(), String> {
        run_command(&mut self.build_docker_command(&["kill"]))?;
        run_command(&mut self.build_docker_command(&["wait"])).map(drop)
    }

    fn run_ctl(&self, args: &[String]) -> Result<String, String> {
        run_command(self.build_docker_command(&["exec"]).arg(self.spec.image_ctl).args(args))
    }

    fn spawn_cleanup(&self, directory: &Path) -> CleanupProcess {
        CleanupProcess::spawn(
            &self.build_docker_command(&["rm", "--force", "--volumes"]),
            directory,
        )
    }
}
