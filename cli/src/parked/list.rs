//! The `list` subcommand, which groups parked messages by type and cause.

use std::{cmp::Reverse, collections::HashMap, time::SystemTime};

use serde::Serialize;
use surebus::{MessageId, Parked, Reason};

use super::{
    kind::ParkedKind,
    queue::ParkedQueue,
    selection::Selection,
    summary::{Cause, ParkedSummary},
};
use crate::{
    context::CommandContext,
    error::CliResult,
    terminal::{ProgressTask, pluralize},
};

/// Bounds memory use when every error text is distinct, which would create one group per message.
const MAX_GROUPS: usize = 1000;

/// The number of characters after which a table cell is truncated.
const MAX_CELL_CHARS: usize = 100;

#[derive(clap::Args)]
pub(crate) struct List {
    #[command(flatten)]
    selection: Selection,
}

#[derive(Default, Serialize)]
struct Group {
    count: u64,
    /// `None` for the overflow group, which counts all causes beyond [`MAX_GROUPS`].
    cause: Option<String>,
    #[serde(rename = "type")]
    message_type: Option<String>,
    reason: Option<Reason>,
    handlers: Vec<String>,
    error: Option<String>,
    first_id: Option<MessageId>,
    #[serde(with = "humantime_serde")]
    oldest: Option<SystemTime>,
    #[serde(with = "humantime_serde")]
    newest: Option<SystemTime>,
}

#[derive(Default)]
struct Groups {
    by_cause: HashMap<Cause, Group>,
    overflow: Group,
}

impl List {
    pub(super) async fn run(&self, kind: ParkedKind, context: &CommandContext) -> CliResult {
        let queue = ParkedQueue::connect(&self.selection.endpoint, kind, context).await?;
        let (filter, mut groups) = (self.selection.build_filter(kind), Groups::default());
        let group_messages = async |parked: Parked<'_>, _: &ProgressTask| {
            let add = |message| groups.add(ParkedSummary::from_message(&message, kind));
            Ok(parked.for_each(&filter, add).await?)
        };
        let (progress, result) = queue.scan(ProgressTask::start("Reading"), group_messages).await;
        result?;

        let causes = pluralize(groups.by_cause.len() as u64, "cause");
        let qualifier = if groups.overflow.count > 0 { "over " } else { "" };
        let headings = [">COUNT", "CAUSE", "TYPE", "REASON", ">OLDEST", ">NEWEST", "ERROR"];
        context.terminal.print_table(&groups.into_sorted(), headings, Group::format_cells)?;
        context.terminal.print_summary(&format!(
            "{}, with {qualifier}{causes}.",
            queue.describe_count(progress.matched)
        ))
    }
}

impl Groups {
    fn add(&mut self, summary: ParkedSummary) {
        let (cause, parked_at) = (summary.cause(), summary.parked_at);
        let has_capacity = self.by_cause.len() < MAX_GROUPS;
        let group = match self.by_cause.get_mut(&cause) {
            Some(group) => {
                if group.error != summary.error {
                    group.error = Some(cause.pattern);
                }
                group
            }
            None if has_capacity => {
                let group = Group {
                    cause: Some(cause.name()),
                    message_type: summary.message_type,
                    reason: Some(summary.reason),
                    handlers: summary.handlers,
                    error: summary.error,
                    first_id: summary.id,
                    ..Group::default()
                };
                self.by_cause.entry(cause).or_insert(group)
            }
            None => &mut self.overflow,
        };
        group.count += 1;
        group.oldest = group.oldest.into_iter().chain(parked_at).min();
        group.newest = group.newest.max(parked_at);
    }

    fn into_sorted(self) -> Vec<Group> {
        let mut groups: Vec<_> = self.by_cause.into_values().collect();
        groups.sort_by_key(|group| (Reverse(group.count), group.cause.clone()));
        groups.extend(Some(self.overflow).filter(|overflow| overflow.count > 0));
        groups
    }
}

impl Group {
    fn format_cells(&self) -> [String; 7] {
        [
            self.count.to_string(),
            self.cause.clone().unwrap_or_else(|| "(others)".to_owned()),
            format_cell(self.message_type.as_deref()),
            format_cell(self.reason.map(Reason::as_str)),
            format_cell(self.oldest.map(format_age).as_deref()),
            format_cell(self.newest.map(format_age).as_deref()),
            format_cell(self.error.as_deref()),
        ]
    }
}

fn format_cell(text: Option<&str>) -> String {
    let text = text.unwrap_or("-");
    match text.char_indices().nth(MAX_CELL_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

fn format_age(time: SystemTime) -> String {
    let seconds = time.elapsed().unwrap_or_default().as_secs();
    let units = [(86_400, "d"), (3600, "h"), (60, "m")];
    let (unit_seconds, unit) =
        units.into_iter().find(|(unit_seconds, _)| seconds >= 2 * unit_seconds).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / unit_seconds)
}
