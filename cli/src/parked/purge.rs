//! The `purge` subcommand.

use std::path::PathBuf;

use surebus::{ClaimError, Parked, ParkedMessage, Reason};

use super::{
    kind::ParkedKind,
    queue::ParkedQueue,
    record::{ParkedRecord, describe_claim_error},
    selection::Selection,
};
use crate::{
    context::CommandContext,
    error::{CliResult, Exit, require_selection},
    export::Export,
    terminal::{ProgressTask, confirm},
};

const VERBS: [&str; 2] = ["Would purge", "Purged"];

#[derive(clap::Args)]
pub(crate) struct Purge {
    /// Select every message
    #[arg(long, conflicts_with = "Conditions")]
    all: bool,
    /// Skip the confirmation prompt
    #[arg(long, short)]
    yes: bool,
    /// First write each complete message to this new file as JSON Lines
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
}

impl Purge {
    pub(super) async fn run(&self, kind: ParkedKind, context: &CommandContext) -> CliResult {
        require_selection(self.all || self.selection.is_filtered())?;
        let mut export = self.export.as_deref().map(Export::new).transpose()?;
        let mut filter = self.selection.build_filter(kind);
        let queue = ParkedQueue::connect(&self.selection.endpoint, kind, context).await?;
        if context.dry_run || !self.yes {
            let count = queue.count_matching(&filter).await?;
            if context.dry_run || count == 0 {
                return queue.report(VERBS, count, self.all, Ok(()));
            }
            confirm(&format!("Delete {} permanently?", queue.describe_count(count)))?;
            // Messages parked during the prompt are later in the queue, and were not confirmed.
            filter = filter.limit(count);
        }
        let export_batch = async |batch: &[ParkedMessage]| {
            let Some(export) = &mut export else { return Ok(()) };
            for message in batch {
                let fetched = queue.fetch_body(message).await?;
                if let Err(error) = &fetched
                    && !is_body_lost(message, error)
                {
                    let id = message.id().map_or("", |id| id.as_str());
                    let cause = describe_claim_error(error);
                    return Err(Exit::Refused
                        .with_message(format!("cannot export message {id:?}: {cause}")));
                }
                export.append(&ParkedRecord::new(message, kind, Some(&fetched)))?;
            }
            export.sync()
        };
        let purge = async |parked: Parked<'_>, _: &ProgressTask| {
            parked.purge_after(&filter, export_batch).await
        };
        let (progress, result) = queue.scan(ProgressTask::start("Purging"), purge).await;
        queue.report(VERBS, progress.removed, self.all, result)
    }
}

/// Whether the application got the same error for this body, which rules out a wrong
/// `--claim-check` URL.
fn is_body_lost(message: &ParkedMessage, error: &ClaimError) -> bool {
    let reason = message.reason();
    let is_unreadable =
        matches!(reason, Reason::ClaimMissing | Reason::ClaimInvalid | Reason::ClaimAltered);
    is_unreadable && error.reason() == Some(reason)
}
