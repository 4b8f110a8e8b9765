//! Cleanup that runs regardless of how the test process exits.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A process that cleans up when its standard input closes.
///
/// A destructor does not run for a server in a static, or when the tests are interrupted or killed.
/// The kernel closes the pipe in all of those cases.
pub struct CleanupProcess(Child);

impl CleanupProcess {
    /// Spawns a process that will run `stop_command` and then delete `directory`.
    pub fn spawn(stop_command: &Command, directory: &Path) -> Self {
        let child = Command::new("sh")
            .args(["-c", r#"read -r _; "$@"; rm -rf "$0""#])
            .arg(directory)
            .arg(stop_command.get_program())
            .args(stop_command.get_args())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C goes to the whole foreground group, and must not reach this process.
            .process_group(0)
            .spawn()
            .expect("cannot run sh");
        Self(child)
    }
}

impl Drop for CleanupProcess {
    fn drop(&mut self) {
        // `wait` closes standard input first.
        let _ = self.0.wait();
    }
}
