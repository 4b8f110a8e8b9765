//! Tests of the fixtures. With a broken fixture, a test of surebus could pass although its fault
//! was never injected or its security check never ran.

mod kafka;
mod postgres;
mod proxy;
mod rabbitmq;

use super::build_python_command;
use super::host::run_command;

/// Runs a Python program, and returns its standard output or a description of its failure.
fn run_python(program: &str, args: &[&str]) -> Result<String, String> {
    run_command(build_python_command().args(["-c", program]).args(args))
        .map(|output| output.trim().to_owned())
}
