//! The `errors`, `skipped` and `faults` commands.

mod kind;
mod list;
mod purge;
mod queue;
mod record;
mod replay;
mod selection;
mod show;
mod summary;

pub(crate) use kind::ParkedKind;

use crate::{context::CommandContext, error::CliResult};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    Common(CommonCommand),
    /// Send messages back to their endpoint
    Replay(replay::Replay),
}

/// The subcommands that also apply to faults.
#[derive(clap::Subcommand)]
pub(crate) enum CommonCommand {
    /// Count messages by type and cause
    List(list::List),
    /// Print each message, oldest first
    Show(show::Show),
    /// Delete messages permanently
    Purge(purge::Purge),
}

impl Command {
    pub(crate) async fn run(&self, kind: ParkedKind, context: &CommandContext) -> CliResult {
        match self {
            Self::Common(common) => common.run(kind, context).await,
            Self::Replay(replay) => replay.run(kind, context).await,
        }
    }
}

impl CommonCommand {
    pub(crate) async fn run(&self, kind: ParkedKind, context: &CommandContext) -> CliResult {
        match self {
            Self::List(list) => list.run(kind, context).await,
            Self::Show(show) => show.run(kind, context).await,
            Self::Purge(purge) => purge.run(kind, context).await,
        }
    }
}
