//! A worker process. It is signalled only until it is reaped, so a reused process id is never
//! signalled.

use std::{
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use serde::Serialize;
use test_kit::host::run_command;

use super::worker::{WORKER_ENV_VAR, WorkerConfig};
use crate::Error;

/// Kubernetes' default time between SIGTERM and SIGKILL.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(30);

pub(super) struct Process {
    pub(super) config: WorkerConfig,
    child: Child,
}

impl Process {
    pub(super) fn start(config: WorkerConfig) -> Result<Self, Error> {
        let log =
            config.directory.join(format!("{:?}-{}.log", config.role, config.zone).to_lowercase());
        let child = Command::new(std::env::current_exe()?)
            .env(WORKER_ENV_VAR, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(File::options().create(true).append(true).open(log)?)
            // If the drill exits, the kernel resumes and terminates a stopped process that has its
            // own process group.
            .process_group(0)
            .spawn()?;
        let mut process = Self { config: config.clone(), child };
        process.send_line(&config);
        Ok(process)
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Writes `line` as JSON to standard input. A failed write means that the process has exited,
    /// which [`has_exited`](Self::has_exited) reports.
    pub(super) fn send_line(&mut self, line: &impl Serialize) {
        let line = serde_json::to_string(line).expect("the value serializes to JSON") + "\n";
        let _ = self.child.stdin.as_mut().map(|stdin| stdin.write_all(line.as_bytes()));
    }

    pub(super) fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub(super) fn send_signal(&mut self, name: &str) -> Result<(), Error> {
        if !self.has_exited() {
            let id = self.id().to_string();
            run_command(Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, name, &id]))?;
        }
        Ok(())
    }

    pub(super) fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Sends SIGTERM. Returns whether the process exited without an error within the grace period.
    pub(super) fn terminate(&mut self) -> Result<bool, Error> {
        self.send_signal("TERM")?;
        let started_at = Instant::now();
        while started_at.elapsed() < TERMINATION_GRACE_PERIOD {
            if let Some(status) = self.child.try_wait()? {
                // A process that has not yet installed its signal handler has no exit code.
                return Ok(status.code().is_none_or(|code| code == 0));
            }
            sleep(Duration::from_millis(20));
        }
        self.kill();
        Ok(false)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
