//! The `outbox status` subcommand.

use serde::Serialize;
use surebus::{Outbox, store::OutboxStatus};

use super::rows::format_age;
use crate::{context::CommandContext, error::CliResult};

#[derive(Serialize)]
struct OutboxStatusRow<'a> {
    bus: &'a str,
    #[serde(flatten)]
    rows: OutboxStatus,
    oldest_seconds: Option<u64>,
    broker: Option<String>,
    problems: Vec<String>,
}

pub(super) async fn print_status(outboxes: &[Outbox], context: &CommandContext) -> CliResult {
    let mut statuses = Vec::new();
    for outbox in outboxes {
        let oldest_seconds = outbox.oldest().await?.map(|age| age.as_secs());
        statuses.push(OutboxStatusRow {
            bus: outbox.name(),
            rows: outbox.status().await?,
            oldest_seconds,
            broker: outbox.describe_broker().await?,
            problems: outbox.diagnose().await?.into_iter().map(|finding| finding.text).collect(),
        });
    }
    let headings = ["BUS", ">WAITING", ">SCHEDULED", ">BLOCKED", ">DEAD", ">SENT", ">OLDEST"];
    context.terminal.print_table(
        &statuses,
        headings,
        |OutboxStatusRow { bus, rows, oldest_seconds, .. }| {
            let [waiting, scheduled, blocked, dead, sent] =
                [rows.waiting, rows.scheduled, rows.blocked, rows.dead, rows.sent]
                    .map(|count| count.to_string());
            let oldest = oldest_seconds.map_or("-".to_owned(), format_age);
            [(*bus).to_owned(), waiting, scheduled, blocked, dead, sent, oldest]
        },
    )?;
    for OutboxStatusRow { bus, problems, .. } in &statuses {
        for problem in problems {
            context.terminal.print_summary(&format!("{bus}: {problem}"))?;
        }
    }
    if outboxes.is_empty() {
        context.terminal.print_summary("The outbox has no rows.")
    } else {
        Ok(())
    }
}
