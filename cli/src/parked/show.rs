//! The `show` subcommand.

use surebus::{Parked, ParkedMessage, transport::header_names};

use super::{
    kind::ParkedKind,
    queue::ParkedQueue,
    record::{Header, ParkedRecord},
    selection::Selection,
};
use crate::{
    context::CommandContext,
    error::{CliResult, no_match_error},
    terminal::{Fields, ProgressTask},
};

#[derive(clap::Args)]
pub(crate) struct Show {
    /// Also print bodies and the values of the sender's headers, which may be confidential
    #[arg(long)]
    show_body: bool,
    #[command(flatten)]
    selection: Selection,
}

impl Show {
    pub(super) async fn run(&self, kind: ParkedKind, context: &CommandContext) -> CliResult {
        let queue = ParkedQueue::connect(&self.selection.endpoint, kind, context).await?;
        let filter = self.selection.build_filter(kind);
        let print = async |message: ParkedMessage| {
            let fetched =
                if self.show_body { Some(queue.fetch_body(&message).await?) } else { None };
            let record = ParkedRecord::new(&message, kind, fetched.as_ref());
            let fields =
                if context.terminal.json { Fields::default() } else { format_fields(&record) };
            context.terminal.print_result(&record, fields.text())
        };
        let show =
            async |parked: Parked<'_>, _: &ProgressTask| parked.try_for_each(&filter, print).await;
        // The printed messages already show the progress.
        let (progress, result) = queue.scan(ProgressTask::start_hidden(), show).await;
        result?;
        match progress.matched {
            0 if self.selection.is_filtered() => Err(no_match_error()),
            count => context.terminal.print_summary(&format!("{}.", queue.describe_count(count))),
        }
    }
}

fn format_fields(record: &ParkedRecord<'_>) -> Fields {
    let mut fields = Fields::default();
    let summary = &record.summary;
    fields.add("id", summary.id.as_ref().map_or("(none)", |id| id.as_str()));
    fields.add("type", summary.message_type.as_deref());
    fields.add("cause", &*record.cause);
    fields.add("reason", summary.reason.as_str());
    fields.add("handlers", &*summary.handlers.join(", "));
    fields.add("error", summary.error.as_deref());
    fields.add("attempts", summary.attempts.map(|count| count.to_string()).as_deref());
    let parked_at =
        summary.parked_at.map(|time| humantime::format_rfc3339_seconds(time).to_string());
    fields.add("parked at", parked_at.as_deref());
    fields.add("host", record.host);
    fields.add("content type", record.content_type);
    fields.add("correlation id", record.correlation_id);
    fields.add("reply to", record.reply_to);
    fields.add("key", record.key);
    for (name, value) in &record.headers {
        let value = match value {
            // These headers are already printed as fields above.
            _ if header_names::PARKING.contains(name) => continue,
            Header::Hidden => "(hidden)",
            Header::Text(text) | Header::Other { text: Some(text), .. } => text,
            Header::Other { base64, .. } => &format!("{base64} (base64)"),
        };
        fields.add("header", &*format!("{name}: {value}"));
    }
    fields.add("claim check", record.claim_check);
    match (&record.body, &record.body_error) {
        (Some(body), _) => body.append_to(&mut fields),
        (None, Some(error)) => fields.add("no body", error.as_str()),
        (None, None) => {
            fields.add("body", &*format!("{} bytes (--show-body prints it)", record.body_bytes))
        }
    }
    fields
}
