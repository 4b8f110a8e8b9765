//! The executable that `scripts/drill` runs.

use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;
use surebus_drill::{
    Error, Report,
    live::{self, Options},
};

#[derive(Serialize)]
struct Summary<'a> {
    #[serde(flatten)]
    options: &'a Options,
    #[serde(flatten)]
    report: &'a Report,
    broken: &'a [&'a str],
}

fn main() -> ExitCode {
    let is_worker = std::env::var_os(live::WORKER_ENV_VAR).is_some();
    let outcome =
        if is_worker { live::run_worker().map(|()| ExitCode::SUCCESS) } else { run_drill() };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(2)
    })
}

fn run_drill() -> Result<ExitCode, Error> {
    let options = &Options::parse();
    let report = &live::run(options)?;
    let broken = &report.find_violations();
    println!("{}", serde_json::to_string(&Summary { options, report, broken })?);
    Ok(if broken.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
