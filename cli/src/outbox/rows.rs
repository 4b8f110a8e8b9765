//! The filters that select dead rows, and the output format of a row.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use serde::Serialize;
use surebus::{
    Outbox,
    store::{DeadRow, RowId},
};

use crate::{error::CliResult, terminal::Body};

const FILTERS: &str = "Filters";

#[derive(clap::Args)]
pub(super) struct RowFilter {
    /// Stop after this many rows, taking each bus's oldest first
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    #[command(flatten)]
    conditions: RowConditions,
}

#[derive(clap::Args, Default, PartialEq)]
struct RowConditions {
    /// Only this row id, as `list` prints it. Can be repeated
    #[arg(long, value_name = "ROW", help_heading = FILTERS)]
    row: Vec<RowId>,
    /// Only this message id. Can be repeated
    #[arg(long, value_parser = NonEmpty::new(), help_heading = FILTERS)]
    id: Vec<String>,
    /// Only this message type
    #[arg(long = "type", value_name = "TYPE", value_parser = NonEmpty::new(), help_heading = FILTERS)]
    message_type: Option<String>,
    /// Only rows whose error contains this text
    #[arg(long, value_name = "TEXT", value_parser = NonEmpty::new(), help_heading = FILTERS)]
    error: Option<String>,
    /// Only rows written longer ago than this, such as 90s, 2h or 7d
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = FILTERS)]
    older_than: Option<Duration>,
    /// Only rows written within this duration
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration, help_heading = FILTERS)]
    newer_than: Option<Duration>,
}

#[derive(Serialize)]
pub(super) struct RowView<'a> {
    pub(super) bus: &'a str,
    pub(super) row: RowId,
    pub(super) id: &'a str,
    #[serde(rename = "type")]
    pub(super) message_type: Option<String>,
    pub(super) destination: &'a str,
    pub(super) key: Option<&'a str>,
    pub(super) attempts: u32,
    pub(super) error: &'a str,
    pub(super) age_seconds: u64,
    /// The headers and properties, as they are stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) envelope: Option<&'a str>,
    #[serde(flatten)]
    pub(super) body: Option<Body<'a>>,
}

impl RowFilter {
    pub(super) fn is_filtered(&self) -> bool {
        self.conditions != RowConditions::default()
    }

    /// Calls `visit` with each matching row and its outbox, and returns the number of matches.
    pub(super) async fn for_each(
        &self,
        outboxes: &[Outbox],
        mut visit: impl FnMut(&Outbox, &DeadRow) -> CliResult,
    ) -> CliResult<u64> {
        let (mut count, mut result) = (0, Ok(()));
        for outbox in outboxes {
            let visit_match = |row: DeadRow| {
                let is_below_limit = self.limit.is_none_or(|limit| count < limit);
                if result.is_ok() && is_below_limit && self.conditions.matches(&row) {
                    count += 1;
                    result = visit(outbox, &row);
                }
            };
            outbox.for_each_dead(visit_match).await?;
        }
        result.map(|()| count)
    }
}

impl RowConditions {
    fn matches(&self, row: &DeadRow) -> bool {
        (self.row.is_empty() || self.row.contains(&row.number))
            && (self.id.is_empty() || self.id.contains(&row.record.message_id))
            && (self.message_type.is_none() || self.message_type == read_message_type(row))
            && self.error.as_ref().is_none_or(|text| row.error.contains(text))
            && self.older_than.is_none_or(|min_age| row.age > min_age)
            && self.newer_than.is_none_or(|max_age| row.age <= max_age)
    }
}

impl<'a> RowView<'a> {
    pub(super) fn new(outbox: &'a Outbox, row: &'a DeadRow, include_body: bool) -> Self {
        let record = &row.record;
        Self {
            bus: outbox.name(),
            row: row.number,
            id: &record.message_id,
            message_type: read_message_type(row),
            destination: &record.destination,
            key: record.key.as_deref(),
            attempts: row.attempts,
            error: &row.error,
            age_seconds: row.age.as_secs(),
            envelope: include_body.then_some(&*record.envelope),
            body: include_body.then(|| Body::from_bytes(&record.body)),
        }
    }
}

fn read_message_type(row: &DeadRow) -> Option<String> {
    row.record.read().ok()?.envelope.message_type.as_deref().map(str::to_owned)
}

pub(super) fn format_age(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
