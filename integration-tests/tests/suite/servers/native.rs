//! A server that `scripts/brokers` runs on this machine.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::cleanup::CleanupProcess;
use super::host::{build_brokers_command, run_command};
use super::instance::{Runner, ServerSpec};

pub struct NativeRunner {
    spec: &'static ServerSpec,
    directory: PathBuf,
}

impl NativeRunner {
    pub fn new(spec: &'static ServerSpec, directory: &Path) -> Self {
        Self { spec, directory: directory.to_owned() }
    }

    fn build_brokers_command(&self, action: &str) -> Command {
        build_brokers_command(action, self.spec.name, &self.directory)
    }
}

impl Runner for NativeRunner {
    fn start(&self) -> Result<(), String> {
        run_command(&mut self.build_brokers_command("start")).map(drop).map_err(|cause| {
            format!("{cause}\nTo run this server in Docker, set SUREBUS_TEST_PRIVATE=container.")
        })
    }

    fn kill(&self) -> Result<(), String> {
        run_command(&mut self.build_brokers_command("kill")).map(drop)
    }

    fn run_ctl(&self, args: &[String]) -> Result<String, String> {
        run_command(self.build_brokers_command("ctl").args(args))
    }

    fn spawn_cleanup(&self, directory: &Path) -> CleanupProcess {
        CleanupProcess::spawn(&self.build_brokers_command("kill"), directory)
    }
}
