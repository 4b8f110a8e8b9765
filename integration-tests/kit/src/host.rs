//! Access to the host: directories, ports, environment variables and commands.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use parking_lot::Mutex;

const BROKERS_SCRIPT: &str = "scripts/brokers";

/// Returns the root of the checkout that contains the working directory.
///
/// A compile-time path could belong to another checkout, because checkouts can share a build cache.
pub fn find_checkout_root() -> &'static Path {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let working_directory = std::env::current_dir().expect("cannot get the working directory");
        let root = working_directory
            .ancestors()
            .find(|directory| directory.join(BROKERS_SCRIPT).is_file());
        root.unwrap_or_else(|| {
            panic!("no {BROKERS_SCRIPT} in or above {working_directory:?}: run this in a checkout")
        })
        .to_owned()
    });
    &ROOT
}

/// Reads the text file at `path`, relative to the checkout's root.
pub fn read_checkout_file(path: &str) -> Result<String, String> {
    let path = find_checkout_root().join(path);
    std::fs::read_to_string(&path).map_err(|error| format!("cannot read {path:?}: {error}"))
}

/// Builds the command that starts, kills or administers the native `server` in `directory`.
pub fn build_brokers_command(action: &str, server: &str, directory: &Path) -> Command {
    let mut command = Command::new(find_checkout_root().join(BROKERS_SCRIPT));
    command.current_dir(find_checkout_root()).args([action, server]).arg(directory);
    command
}

/// Returns the same directory as `$cache` in `scripts/common.sh`.
pub fn get_cache_directory() -> PathBuf {
    let path = read_env_var("SUREBUS_CACHE")
        .or_else(|| Some(read_env_var("XDG_CACHE_HOME")? + "/surebus"))
        .or_else(|| Some(read_env_var("HOME")? + "/.cache/surebus"))
        .expect("HOME is not set: set SUREBUS_CACHE");
    // A relative path is resolved against the checkout's root, as in the scripts. Cargo runs a test
    // in its package's directory.
    find_checkout_root().join(path)
}

/// An empty variable counts as unset, as it does in the scripts.
pub fn read_env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns a free loopback port that this process has not allocated before.
///
/// The port is below the kernel's ephemeral range, so no outgoing connection takes it while its
/// server is starting or down.
pub fn allocate_port() -> u16 {
    static ALLOCATED_PORTS: Mutex<Vec<u16>> = Mutex::new(Vec::new());
    let mut allocated_ports = ALLOCATED_PORTS.lock();
    let port = std::iter::repeat_with(|| fastrand::u16(20_000..28_000))
        .take(10_000)
        .find(|port| {
            !allocated_ports.contains(port) && TcpListener::bind(("127.0.0.1", *port)).is_ok()
        })
        .expect("no free port from 20000 to 27999");
    allocated_ports.push(port);
    port
}

/// Runs `command` to completion, and returns its standard output.
pub fn run_command(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        return Ok(stdout);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(format!("{command:?} exited with {}\n{stdout}{stderr}", output.status))
}

/// Runs `operation` on a blocking thread, so that it does not stall a bus on the test's runtime.
/// Panics if `operation` fails.
pub async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> T {
    match tokio::task::spawn_blocking(operation).await {
        Ok(result) => result.unwrap_or_else(|message| panic!("{message}")),
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}
