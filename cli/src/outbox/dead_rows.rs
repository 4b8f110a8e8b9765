//! The `outbox list`, `outbox retry` and `outbox purge` subcommands.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde_json::json;
use surebus::{
    Outbox,
    store::{DeadRow, RowId},
};

use super::rows::{RowFilter, RowView, format_age};
use crate::{
    context::CommandContext,
    error::{CliResult, no_match_error},
    export::Export,
    terminal::{Fields, confirm, pluralize},
};

#[derive(clap::Args)]
pub(super) struct RowSelection {
    /// Select every dead row
    #[arg(long, conflicts_with = "RowConditions")]
    pub(super) all: bool,
    #[command(flatten)]
    pub(super) filter: RowFilter,
}

#[derive(clap::Args)]
pub(super) struct Purge {
    /// Skip the confirmation prompt
    #[arg(long, short)]
    yes: bool,
    /// First write each complete row to this new file as JSON Lines
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    #[command(flatten)]
    pub(super) selection: RowSelection,
}

/// Row ids, keyed by outbox name.
#[derive(Default)]
struct RowIds(BTreeMap<String, BTreeSet<RowId>>);

pub(super) async fn list_rows(
    outboxes: &[Outbox],
    filter: &RowFilter,
    include_body: bool,
    context: &CommandContext,
) -> CliResult {
    let count = filter.for_each(outboxes, |outbox, row| {
        let (row, mut fields) = (RowView::new(outbox, row, include_body), Fields::default());
        fields.add("row", &*row.row.to_string());
        fields.add("bus", row.bus);
        fields.add("id", row.id);
        fields.add("type", row.message_type.as_deref());
        fields.add("destination", row.destination);
        fields.add("key", row.key);
        fields.add("attempts", &*row.attempts.to_string());
        fields.add("age", &*format_age(row.age_seconds));
        fields.add("error", row.error);
        fields.add("envelope", row.envelope);
        row.body.iter().for_each(|body| body.append_to(&mut fields));
        context.terminal.print_result(&row, fields.text())
    });
    context.terminal.print_summary(&format!("{}.", pluralize(count.await?, "dead row")))
}

pub(super) async fn retry_rows(
    outboxes: &[Outbox],
    selection: &RowSelection,
    context: &CommandContext,
) -> CliResult {
    let (row_ids, mut count) = selection.collect_ids(outboxes).await?;
    if !context.dry_run {
        count = 0;
        for outbox in outboxes {
            count += outbox.retry(&row_ids.to_vec(outbox)).await?;
        }
    }
    selection.report(["Would retry", "Retried"], count, context)
}

impl Purge {
    pub(super) async fn run(&self, outboxes: &[Outbox], context: &CommandContext) -> CliResult {
        let export = self.export.as_deref().map(Export::new).transpose()?;
        let (mut row_ids, mut count) = self.selection.collect_ids(outboxes).await?;
        if !context.dry_run && count > 0 {
            if !self.yes {
                confirm(&format!("Delete {} permanently?", pluralize(count, "dead row")))?;
            }
            if let Some(mut export) = export {
                let confirmed_ids = std::mem::take(&mut row_ids);
                let export_row = |outbox: &Outbox, row: &DeadRow| {
                    if !confirmed_ids.contains(outbox, row.number) {
                        return Ok(());
                    }
                    row_ids.insert(outbox, row.number);
                    export.append(&RowView::new(outbox, row, true))
                };
                self.selection.filter.for_each(outboxes, export_row).await?;
                export.sync()?;
            }
            count = 0;
            for outbox in outboxes {
                count += outbox.purge(&row_ids.to_vec(outbox)).await?;
            }
        }
        self.selection.report(["Would purge", "Purged"], count, context)
    }
}

impl RowSelection {
    async fn collect_ids(&self, outboxes: &[Outbox]) -> CliResult<(RowIds, u64)> {
        let mut row_ids = RowIds::default();
        let count = self.filter.for_each(outboxes, |outbox, row| {
            row_ids.insert(outbox, row.number);
            Ok(())
        });
        let count = count.await?;
        Ok((row_ids, count))
    }

    fn report(
        &self,
        [dry_run_verb, verb]: [&str; 2],
        count: u64,
        context: &CommandContext,
    ) -> CliResult {
        let dry_run = context.dry_run;
        let text = format!(
            "{} {}.",
            if dry_run { dry_run_verb } else { verb },
            pluralize(count, "dead row")
        );
        context.terminal.print_result(&json!({"count": count, "dry_run": dry_run}), &text)?;
        if count == 0 && !self.all { Err(no_match_error()) } else { Ok(()) }
    }
}

impl RowIds {
    fn insert(&mut self, outbox: &Outbox, row_id: RowId) {
        self.0.entry(outbox.name().to_owned()).or_default().insert(row_id);
    }

    fn contains(&self, outbox: &Outbox, row_id: RowId) -> bool {
        self.0.get(outbox.name()).is_some_and(|row_ids| row_ids.contains(&row_id))
    }

    fn to_vec(&self, outbox: &Outbox) -> Vec<RowId> {
        self.0.get(outbox.name()).into_iter().flatten().copied().collect()
    }
}
