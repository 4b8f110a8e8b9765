//! Runs a drill: starts the servers and workers, injects the faults, and builds the report.

use std::{fs, path::Path};

use surebus::{
    Bus,
    transport::{EndpointSpec, Name, Topology},
    transport_for,
};
use tokio::runtime::Runtime;

use super::{drill_run::DrillRun, options::Options, schedule};
use crate::{
    Error, Event, Report, audit,
    event_log::EventLog,
    servers::BrokerKind,
    workload::{ENDPOINTS, TOPICS, WORK, create_tables, fetch_effects},
};

/// Runs a drill. The event log and the workers' logs are deleted only if it passes.
pub fn run(options: &Options) -> Result<Report, Error> {
    if options.cluster && options.transport == BrokerKind::Asb {
        return Err("the Service Bus stand-in has no cluster; omit --cluster".into());
    }
    let directory =
        test_kit::host::get_cache_directory().join(format!("drill/{:08x}", fastrand::u32(..)));
    fs::create_dir_all(&directory)?;
    println!("the event log and the workers' logs are in {}", directory.display());
    let report = run_in_directory(options, &directory)?;
    if report.find_violations().is_empty() {
        fs::remove_dir_all(&directory)?;
    }
    Ok(report)
}

fn run_in_directory(options: &Options, directory: &Path) -> Result<Report, Error> {
    let (runtime, mut run) = (Runtime::new()?, DrillRun::new(options, directory)?);
    let url = run.broker.url(0);
    if runtime.block_on(async { connect_admin_bus(&url).await?.waiting(WORK).await }).is_ok() {
        return Err(format!(
            "endpoint {WORK} already exists; wait for the other drill, or delete its endpoints"
        )
        .into());
    }
    runtime.block_on(create_tables(&run.database_url(0)))?;
    let report = run.spawn_workers(options, directory).and_then(|()| {
        run_rounds(&mut run, options)?;
        build_report(&mut run, &runtime)
    });
    run.workers.clear();
    if options.url.is_some() {
        runtime.block_on(remove_topology(&url))?;
    }
    report
}

fn run_rounds(run: &mut DrillRun, options: &Options) -> Result<(), Error> {
    let mut rng = fastrand::Rng::with_seed(options.seed);
    if let Some(duration) = options.soak {
        return run.run_soak(duration, &mut rng).map(drop);
    }
    let rounds = schedule::plan_rounds(options, &mut rng)?;
    for (round_number, round) in (1..).zip(&rounds) {
        if !run.run_round(round, options.messages * round_number / rounds.len() as u64, &mut rng)? {
            break;
        }
    }
    Ok(())
}

fn build_report(run: &mut DrillRun, runtime: &Runtime) -> Result<Report, Error> {
    let bus = runtime.block_on(connect_admin_bus(&run.broker.url(0)))?;
    let left_waiting = runtime.block_on(audit::wait_until_drained(&bus, run.stall_limit()))?;
    for index in 0..run.workers.len() {
        run.terminate_worker(index)?;
    }
    for number in runtime.block_on(audit::list_parked(&bus))? {
        run.event_log.record(Event::Parked(number));
    }
    for number in runtime.block_on(fetch_effects(&run.database_url(0)))? {
        run.event_log.record(Event::Effect(number));
    }
    runtime.block_on(bus.shutdown())?;
    run.read_new_events()?;
    let Report { crashes, kills, kills_in_flight, other_faults, .. } = run.counters;
    let Report { longest_stall_s, stall_limit_s, slowest_recovery_s, growth, .. } = run.counters;
    let Report { silent_database_stall_s, reissued_rows, .. } = run.counters;
    Ok(Report {
        left_waiting,
        silent_database_stall_s,
        reissued_rows,
        crashes,
        kills,
        kills_in_flight,
        other_faults,
        longest_stall_s,
        stall_limit_s,
        slowest_recovery_s,
        growth,
        ..run.checker.report(run.send_limit.end_number)
    })
}

async fn connect_admin_bus(url: &str) -> Result<Bus, surebus::Error> {
    Bus::builder().start_dyn(transport_for(url)?).await
}

async fn remove_topology(url: &str) -> Result<(), Error> {
    let topics = TOPICS.into_iter().map(Name::new).collect::<Result<Vec<_>, _>>()?;
    let mut topology = Topology::from_topics(topics);
    for name in ENDPOINTS {
        topology.endpoints.push(EndpointSpec::new(Name::new(name)?, topology.topics.clone(), true));
    }
    let transport = transport_for(url)?;
    transport.connect().await?;
    transport.admin().remove_topology(&topology).await?;
    transport.close().await;
    Ok(())
}
