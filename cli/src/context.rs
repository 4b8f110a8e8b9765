//! The state that every command receives.

use crate::{broker::Broker, terminal::Terminal};

/// The options and the broker connection that all commands share.
#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub(crate) struct CommandContext {
    #[command(flatten)]
    pub(crate) broker: Broker,
    #[command(flatten)]
    pub(crate) terminal: Terminal,
    /// Print what would be done, and change nothing
    #[arg(long, global = true)]
    pub(crate) dry_run: bool,
}
