//! The `surebus` CLI. Each command's module defines its arguments and its implementation.
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod broker;
mod capabilities;
mod context;
mod doctor;
mod error;
mod export;
mod input;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod outbox;
mod parked;
mod scope;
mod send;
mod status;
mod terminal;
mod topology;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use surebus::Destination;

use crate::{
    context::CommandContext,
    error::{CliError, CliResult, Exit},
    parked::ParkedKind,
};

/// Operates a surebus on any broker, without the application's code
#[derive(Parser)]
#[command(name = "surebus", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    context: CommandContext,
}

#[derive(Subcommand)]
enum Command {
    /// Count the waiting, delayed and parked messages of endpoints
    Status(status::Status),
    /// Manage failed messages
    #[command(subcommand)]
    Errors(parked::Command),
    /// Manage messages that had no handler
    #[command(subcommand)]
    Skipped(parked::Command),
    /// Manage fault reports
    #[command(subcommand)]
    Faults(parked::CommonCommand),
    /// Send messages to an endpoint
    Send {
        /// The endpoint, which must exist
        endpoint: String,
        #[command(flatten)]
        messages: send::Messages,
    },
    /// Publish messages to the subscribers of their topic
    Publish {
        /// The topic [default: the name of the type]
        #[arg(long)]
        topic: Option<String>,
        #[command(flatten)]
        messages: send::Messages,
    },
    /// Create the missing entities of a topology on the broker
    Provision(topology::Provision),
    /// Delete an endpoint's subscription to a topic
    Unsubscribe(topology::Unsubscribe),
    /// Delete an empty endpoint
    Remove(topology::Remove),
    /// Diagnose the connection, the credentials and the topology
    Doctor(doctor::Doctor),
    /// Manage the outbox in the application's database
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    Outbox(outbox::Command),
    /// Create or upgrade the inbox and outbox tables
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    Migrate(outbox::Migrate),
    /// Show the transport's capabilities and limits, without connecting
    Capabilities,
    /// Print a shell completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Parses the process arguments and runs the command.
#[tokio::main(worker_threads = 2)]
pub async fn main() -> ExitCode {
    terminal::init_logging();
    let result = match Arguments::try_parse() {
        Ok(Arguments { command, context }) => {
            let result = run_command(command, &context).await;
            context.broker.close().await;
            result
        }
        Err(error) if error.use_stderr() => {
            terminal::print_error(&error.to_string());
            return ExitCode::from(Exit::Usage as u8);
        }
        Err(help) => help.print().map_err(terminal::output_error),
    };
    result.map_or_else(report_error, |()| ExitCode::SUCCESS)
}

fn report_error(error: CliError) -> ExitCode {
    if error.exit != Exit::OutputClosed {
        terminal::print_error(&format!("error: {}", error.message));
    }
    ExitCode::from(error.exit as u8)
}

async fn run_command(command: Command, context: &CommandContext) -> CliResult {
    match command {
        Command::Status(status) => status.run(context).await,
        Command::Errors(command) => command.run(ParkedKind::Errors, context).await,
        Command::Skipped(command) => command.run(ParkedKind::Skipped, context).await,
        Command::Faults(command) => command.run(ParkedKind::Faults, context).await,
        Command::Send { endpoint, messages } => {
            messages.run(Destination::Endpoint(&endpoint), context).await
        }
        Command::Publish { topic, messages } => {
            let topic = topic.as_ref().unwrap_or(&messages.message_type);
            messages.run(Destination::Topic(topic), context).await
        }
        Command::Provision(provision) => provision.run(context).await,
        Command::Unsubscribe(unsubscribe) => unsubscribe.run(context).await,
        Command::Remove(remove) => remove.run(context).await,
        Command::Doctor(doctor) => doctor.run(context).await,
        #[cfg(any(feature = "postgres", feature = "sqlite"))]
        Command::Outbox(outbox) => outbox.run(context).await,
        #[cfg(any(feature = "postgres", feature = "sqlite"))]
        Command::Migrate(migrate) => migrate.run(context).await,
        Command::Capabilities => capabilities::run(context),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "surebus", &mut script);
            terminal::write_stdout(&String::from_utf8_lossy(&script))
        }
    }
}
