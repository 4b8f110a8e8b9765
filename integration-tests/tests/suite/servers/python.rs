//! Python, for clients that share no code with surebus.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use super::host::{find_checkout_root, get_cache_directory, run_command};

/// Builds a command for an interpreter that has the packages in `python/requirements.txt`. The
/// first call may block to install them.
pub fn build_python_command() -> Command {
    static INTERPRETER: LazyLock<Result<PathBuf, String>> = LazyLock::new(install_requirements);
    match &*INTERPRETER {
        Ok(path) => Command::new(path),
        Err(cause) => panic!("{cause}\nThese tests need `python3`, with its venv and pip modules."),
    }
}

/// Returns the path of `python/<name>`.
pub fn get_python_program_path(name: &str) -> PathBuf {
    find_checkout_root().join("integration-tests/python").join(name)
}

fn install_requirements() -> Result<PathBuf, String> {
    let requirements = find_checkout_root().join("integration-tests/python/requirements.txt");
    // Checkouts that pin different versions share the cache, so each list has its own venv.
    let mut hasher = DefaultHasher::new();
    fs::read(&requirements).unwrap().hash(&mut hasher);
    let venv = get_cache_directory().join(format!("python/{:016x}", hasher.finish()));
    let (interpreter, completion_marker) = (venv.join("bin/python"), venv.join("complete"));

    fs::create_dir_all(&venv).unwrap();
    let lock = File::create(venv.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !(completion_marker.exists() && interpreter.exists()) {
        run_command(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&venv))?;
        run_command(
            Command::new(&interpreter).args(["-m", "pip", "install", "-r"]).arg(&requirements),
        )?;
        File::create(completion_marker).unwrap();
    }
    Ok(interpreter)
}
