//! The `outbox` and `migrate` commands.

mod database;
mod dead_rows;
mod diagnose;
mod migrate;
mod rows;
mod status;

pub(crate) use database::Database;
use dead_rows::{Purge, RowSelection, list_rows, retry_rows};
pub(crate) use migrate::Migrate;
use rows::RowFilter;
use serde_json::json;
use status::print_status;
use surebus::Outbox;

use crate::{
    context::CommandContext,
    error::{CliResult, Exit, require_selection},
};

#[derive(clap::Args)]
pub(crate) struct Command {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    database: Database,
    /// Only the rows of the bus with this name
    #[arg(long, value_name = "NAME", global = true)]
    bus: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Count each bus's rows by state, and report why any are not sent
    Status,
    /// Print the dead rows, oldest first
    List {
        /// Also print bodies and headers, which may be confidential
        #[arg(long)]
        show_body: bool,
        #[command(flatten)]
        filter: RowFilter,
    },
    /// Reset the attempt count of dead rows, so that they are sent again
    Retry(RowSelection),
    /// Delete dead rows permanently
    Purge(Purge),
    /// Let the next instance register its broker for the outbox named by --bus
    ResetBroker,
}

impl Command {
    pub(crate) async fn run(&self, context: &CommandContext) -> CliResult {
        if let Action::Retry(selection) | Action::Purge(Purge { selection, .. }) = &self.action {
            require_selection(selection.all || selection.filter.is_filtered())?;
        }
        if matches!(self.action, Action::ResetBroker) && self.bus.is_none() {
            return Err(Exit::Usage.with_message("pass --bus with the name of the outbox to reset"));
        }
        let outboxes = self.database.open_outboxes(self.bus.as_deref()).await?;
        match &self.action {
            Action::Status => print_status(&outboxes, context).await,
            Action::List { show_body, filter } => {
                list_rows(&outboxes, filter, *show_body, context).await
            }
            Action::Retry(selection) => retry_rows(&outboxes, selection, context).await,
            Action::Purge(purge) => purge.run(&outboxes, context).await,
            Action::ResetBroker => reset_broker(&outboxes, context).await,
        }
    }
}

async fn reset_broker(outboxes: &[Outbox], context: &CommandContext) -> CliResult {
    for outbox in outboxes {
        let (bus, broker, dry_run) =
            (outbox.name(), outbox.describe_broker().await?, context.dry_run);
        if !dry_run {
            outbox.reset_broker().await?;
        }
        let text = format!(
            "{} the broker of `{bus}`, which was {}. The next instance that starts registers its own.",
            if dry_run { "Would reset" } else { "Reset" },
            broker.as_deref().unwrap_or("not registered")
        );
        context
            .terminal
            .print_result(&json!({"bus": bus, "broker": broker, "dry_run": dry_run}), &text)?;
    }
    Ok(())
}
