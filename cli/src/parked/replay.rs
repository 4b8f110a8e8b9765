//! The `replay` subcommand.

use std::{
    num::NonZeroU32,
    path::{Path, PathBuf},
};

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use surebus::{Codec, Json, Parked, ReplayOptions};

use super::{kind::ParkedKind, queue::ParkedQueue, selection::Selection};
use crate::{
    context::CommandContext,
    error::{CliResult, Exit, require_selection},
    input::Input,
    terminal::ProgressTask,
};

#[derive(clap::Args)]
pub(crate) struct Replay {
    /// Select every message
    #[arg(long, conflicts_with = "Conditions")]
    all: bool,
    /// Replay at most this many messages per second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// Run every handler of the type, including those that already succeeded
    #[arg(long)]
    drop_pending: bool,
    /// Replace the body of the message that --id names with this JSON. `-` is standard input
    #[arg(long, value_name = "FILE", requires = "id")]
    body: Option<PathBuf>,
    /// Use the --body file byte for byte, with this content type
    #[arg(long, value_name = "MIME", requires = "body", value_parser = NonEmpty::new())]
    content_type: Option<String>,
    #[command(flatten)]
    selection: Selection,
}

impl Replay {
    pub(super) async fn run(&self, kind: ParkedKind, context: &CommandContext) -> CliResult {
        require_selection(self.all || self.selection.is_filtered())?;
        context.broker.url()?;
        let (options, filter) = (self.build_options()?, self.selection.build_filter(kind));
        let queue = ParkedQueue::connect(&self.selection.endpoint, kind, context).await?;
        let (count, result) = if context.dry_run {
            let max_count = if self.body.is_some() { 1 } else { u64::MAX };
            (queue.count_matching(&filter).await?.min(max_count), Ok(()))
        } else {
            let replay = async |parked: Parked<'_>, _: &ProgressTask| {
                Ok(parked.replay_with(&filter, &options).await?)
            };
            let (progress, result) = queue.scan(ProgressTask::start("Replaying"), replay).await;
            (progress.removed, result)
        };
        queue.report(["Would replay", "Replayed"], count, self.all, result)
    }

    fn build_options(&self) -> CliResult<ReplayOptions> {
        let mut options = ReplayOptions::new();
        if self.drop_pending {
            options = options.handlers(surebus::Replay::AllHandlers);
        }
        if let Some(rate) = self.rate {
            options = options.rate(rate);
        }
        match &self.body {
            Some(file) => self.replace_body(options, file),
            None => Ok(options),
        }
    }

    fn replace_body(&self, options: ReplayOptions, file: &Path) -> CliResult<ReplayOptions> {
        if self.selection.conditions.id.len() != 1 {
            return Err(Exit::Usage
                .with_message("--body replaces the body of one message; pass exactly one --id"));
        }
        let input = Input::read(file)?;
        if let Some(content_type) = self.content_type.clone() {
            return Ok(options.body(content_type, input.bytes));
        }
        match &input.parse_values(false)?[..] {
            [only] => Ok(options.body(Json::CONTENT_TYPE, only.json.clone())),
            several => Err(input.usage_error(format_args!(
                "the input has {} JSON values; --body needs exactly one",
                several.len()
            ))),
        }
    }
}
