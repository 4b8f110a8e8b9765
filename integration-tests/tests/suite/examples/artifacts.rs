//! Builds and locates the examples, binaries and libraries that tests run.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use serde_json::Value;
use test_kit::host::find_checkout_root;

static ARTIFACTS: LazyLock<Vec<(String, Vec<PathBuf>)>> = LazyLock::new(build_artifacts);

/// Returns the path of the example or library `name`, or of the binary `bin/name`.
///
/// The first call runs `cargo build`, because not every test invocation builds these targets, and
/// an existing binary could be stale or lack a transport feature.
pub fn find_artifact(name: &str) -> PathBuf {
    let found = ARTIFACTS.iter().rfind(|(built, _)| built == name);
    found.unwrap_or_else(|| panic!("Cargo built no target named `{name}`")).1[0].clone()
}

/// Returns the dependency search paths for `rustc`. Cargo uses one directory per crate.
pub fn list_artifact_directories() -> BTreeSet<&'static Path> {
    ARTIFACTS.iter().flat_map(|(_, files)| files).filter_map(|file| file.parent()).collect()
}

fn build_artifacts() -> Vec<(String, Vec<PathBuf>)> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--workspace", "--all-features", "--examples", "--bins"]);
    cargo.arg("--message-format=json-render-diagnostics").current_dir(find_checkout_root());
    // Cargo sets these for a test, and some build scripts run again when they change.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let parse_artifact = |message: Value| {
        let name = message["target"]["name"].as_str()?;
        let files = serde_json::from_value(message["filenames"].clone()).ok()?;
        let prefix = if message["target"]["kind"][0] == "bin" { "bin/" } else { "" };
        Some((format!("{prefix}{name}"), files))
    };
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    messages.map(Result::unwrap).filter_map(parse_artifact).collect()
}
