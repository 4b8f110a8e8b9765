//! An application that `scripts/upgrade-test` builds against the released crates and the current ones.
//!
//! It may use only the API that both have. The scenarios and all assertions are in `../driver`.

mod commands;
mod database;
mod handlers;

use std::{io::stdin, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};
use surebus::{Blobs, OutboxOptions, PostgresStore, SqliteStore, prelude::*};

use crate::database::Database;

type Error = Box<dyn std::error::Error + Send + Sync>;

const CLAIM_CHECK_THRESHOLD_BYTES: usize = 2000;

/// The program's only argument, as JSON.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Mode {
    /// Runs a bus, and executes each line of standard input as a command, until end of file.
    Run(Config),
    /// Prints the topology file of a bus.
    PrintTopology(Config),
    /// Deletes the endpoints of a bus, with their messages.
    RemoveEndpoints(Config),
    /// Executes a statement, and prints the first column of its rows.
    Query { database_url: String, sql: String },
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// The prefix of each endpoint's name.
    prefix: String,
    broker_url: String,
    database_url: String,
    blob_store_url: String,
    endpoints: Vec<handlers::EndpointKind>,
    relay: bool,
    verify_only: bool,
    /// Whether handlers fail as a payload's `failure` says, and `Refund` has no handler.
    inject_failures: bool,
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let argument = std::env::args().nth(1).ok_or("expected one argument: a `Mode` as JSON")?;
    let mode: Mode = serde_json::from_str(&argument)?;
    let (Mode::Run(Config { database_url, .. })
    | Mode::PrintTopology(Config { database_url, .. })
    | Mode::RemoveEndpoints(Config { database_url, .. })
    | Mode::Query { database_url, .. }) = &mode;
    if database_url.starts_with("sqlite:") {
        run_mode(SqliteStore::connect(database_url).await?, &mode).await
    } else {
        run_mode(PostgresStore::connect(database_url).await?, &mode).await
    }
}

async fn run_mode(store: impl Database, mode: &Mode) -> Result<(), Error> {
    match mode {
        Mode::Run(config) => {
            let bus = build_bus(&store, config)?.connect(&config.broker_url).await?;
            print_result(Value::Null);
            while let Some(line) = tokio::task::spawn_blocking(|| stdin().lines().next()).await? {
                print_result(commands::execute(&bus, &store, serde_json::from_str(&line?)?).await?);
            }
            bus.shutdown().await?;
        }
        Mode::PrintTopology(config) => {
            println!("{}", build_bus(&store, config)?.topology()?.to_json());
        }
        #[cfg(feature = "current-contract")]
        Mode::RemoveEndpoints(config) => {
            // The topics stay, since concurrent scenarios share them.
            let mut topology = build_bus(&store, config)?.topology()?;
            topology.topics.clear();
            let transport = surebus::transport_for(&config.broker_url)?;
            transport.connect().await?;
            transport.admin().remove_topology(&topology).await?;
            transport.close().await;
        }
        #[cfg(not(feature = "current-contract"))]
        Mode::RemoveEndpoints(_) => return Err("use the current build to remove endpoints".into()),
        Mode::Query { sql, .. } => println!("{}", json!(store.query_column(sql.clone()).await?)),
    }
    Ok(())
}

fn build_bus(store: &impl Database, config: &Config) -> Result<BusBuilder<Config>, Error> {
    let outbox_options = OutboxOptions {
        relay: config.relay,
        max_attempts: 1,
        poll_interval: Duration::from_millis(500),
        ..OutboxOptions::default()
    };
    let blob_store = Blobs::from_url(&config.blob_store_url)?;
    let mut builder = Bus::builder()
        .state(config.clone())
        .send_timeout(Duration::from_secs(60))
        .outbox(Outbox::new("upgrade", store.clone()).options(outbox_options))
        .claim_check(ClaimCheck::new(blob_store).threshold(CLAIM_CHECK_THRESHOLD_BYTES));
    for kind in &config.endpoints {
        builder = builder.endpoint(handlers::build_endpoint(*kind, store, config));
    }
    Ok(if config.verify_only { builder.verify_only() } else { builder })
}

fn print_result(result: Value) {
    println!("{}", json!({ "result": result }));
}
