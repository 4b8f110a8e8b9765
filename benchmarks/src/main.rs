//! Compares surebus with raw clients and other buses. See docs/performance.md.
//!
//! Each sample runs in a separate process, which isolates its CPU time and peak memory.

mod bench_endpoint;
mod cases;
mod chart;
mod database;
mod report;
mod targets;

use std::{
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use harness::Sample;

use crate::{
    cases::{Case, Runner},
    report::Comparison,
};

#[derive(Parser)]
struct Options {
    /// Run only the cases whose names contain this. It can be repeated.
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Compare only with this peer. It can be repeated.
    #[arg(long, value_name = "NAME")]
    peer: Vec<String>,
    /// Print one line of JSON for each comparison.
    #[arg(long)]
    json: bool,
    /// Draw the main cases in this SVG file.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// How many samples to take of each candidate.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Take one sample of the candidate at this index of the case (0 is surebus), and print it.
    #[arg(long, num_args = 2, value_names = ["CASE", "CANDIDATE"], hide = true)]
    sample: Vec<String>,
    /// Messages a second, for a sample at half load.
    #[arg(long = "pace", default_value_t = 10_000, hide = true)]
    send_rate: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let cases = cases::list_cases(options.send_rate);
    let find_case = |name: &str| {
        cases
            .iter()
            .find(|case| case.name == name)
            .with_context(|| format!("no case is named {name:?}"))
    };
    if let [case, candidate] = &options.sample[..] {
        let candidate = find_case(case)?.candidates.get(candidate.parse::<usize>()?);
        let Some(Runner::InProcess(sample)) = candidate.map(|candidate| &candidate.run) else {
            bail!("CANDIDATE is not the index of an in-process candidate")
        };
        return harness::print_sample(sample());
    }
    let is_selected = |case: &&Case| {
        options.only.is_empty() || options.only.iter().any(|part| case.name.contains(part))
    };
    let names = cases.iter().map(|case| case.name.as_str()).collect::<Vec<_>>().join(", ");
    ensure!(cases.iter().any(|case| is_selected(&case)), "no case matches; the cases are {names}");
    let (mut comparisons, mut failed) = (Vec::new(), Vec::new());
    for case in cases.iter().filter(is_selected) {
        let send_rate = case
            .full_load_case_name
            .as_deref()
            .map_or(Ok(options.send_rate), |full_load_case| {
                measure_half_rate(find_case(full_load_case)?)
            })?;
        let compared = compare(case, &options, send_rate);
        for comparison in
            compared.map_err(|error| failed.push(format!("{error:#}"))).unwrap_or_default()
        {
            match options.json {
                true => println!("{}", serde_json::to_string(&comparison)?),
                false => println!("{comparison}"),
            }
            comparisons.push(comparison);
        }
    }
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::draw(&comparisons)?)
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    ensure!(failed.is_empty(), "{}", failed.join("; "));
    Ok(())
}

/// Returns half of the raw client's throughput in `full_load_case`, from the median of three
/// samples.
fn measure_half_rate(full_load_case: &Case) -> Result<usize> {
    let rate = |_| Ok(take_sample(full_load_case, 1, 1)?.value as usize);
    let mut rates = (0..3).map(rate).collect::<Result<Vec<_>>>()?;
    rates.sort_unstable();
    Ok(rates[1] / 2)
}

/// Interleaves the candidates and rotates their order, so that drift affects all equally.
fn compare(case: &Case, options: &Options, send_rate: usize) -> Result<Vec<Comparison>> {
    let is_selected = |index: &usize| {
        let name = case.candidates[*index].name;
        *index == 0 || options.peer.is_empty() || options.peer.iter().any(|peer| peer == name)
    };
    let mut results: Vec<_> =
        (0..case.candidates.len()).filter(is_selected).map(|index| (index, Vec::new())).collect();
    let count = results.len();
    for round in 0..usize::from(options.rounds) * usize::from(count > 1) {
        for offset in 0..count {
            let (index, samples) = &mut results[(round + offset) % count];
            samples.push(take_sample(case, *index, send_rate)?);
        }
    }
    let compare_with_surebus = |(index, peer_samples): &(usize, Vec<Sample>)| {
        Comparison::from_samples(&case.name, &case.candidates[*index], &results[0].1, peer_samples)
    };
    Ok(results[1..].iter().flat_map(compare_with_surebus).collect())
}

fn take_sample(case: &Case, index: usize, send_rate: usize) -> Result<Sample> {
    let (candidate, current_exe) = (&case.candidates[index], std::env::current_exe()?);
    let (program, arguments) = match &candidate.run {
        Runner::InProcess(_) => {
            let sample =
                ["--sample", &case.name, &index.to_string(), "--pace", &send_rate.to_string()];
            (current_exe, sample.map(String::from).to_vec())
        }
        Runner::Peer(plan, extra_arguments) => {
            let (plan, extra_arguments) =
                (serde_json::to_string(plan)?, extra_arguments.iter().map(ToString::to_string));
            let program = current_exe.with_file_name(format!("peer-{}", candidate.name));
            (program, [plan].into_iter().chain(extra_arguments).collect())
        }
    };
    let output = Command::new(&program).args(arguments).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program:?}; use scripts/bench"))?;
    ensure!(output.status.success(), "{} failed in {}", candidate.name, case.name);
    Ok(serde_json::from_slice(&output.stdout)?)
}
