//! The operations that the subcommands share on one queue of parked messages.

use std::{ops::ControlFlow, sync::Mutex};

use serde_json::json;
use surebus::{Bus, Filter, Parked, ParkedMessage, Progress};

use super::{kind::ParkedKind, record::FetchResult};
use crate::{
    context::CommandContext,
    error::{CliResult, Exit, no_match_error},
    terminal::{ProgressTask, pluralize},
};

/// One endpoint's error, skipped or fault queue, on a connected bus.
pub(super) struct ParkedQueue<'a> {
    context: &'a CommandContext,
    bus: &'a Bus,
    endpoint: &'a str,
    kind: ParkedKind,
}

impl<'a> ParkedQueue<'a> {
    pub(super) async fn connect(
        endpoint: &'a str,
        kind: ParkedKind,
        context: &'a CommandContext,
    ) -> CliResult<Self> {
        Ok(Self { context, bus: context.broker.connect().await?, endpoint, kind })
    }

    fn parked(&self) -> Parked<'a> {
        match self.kind {
            ParkedKind::Errors => self.bus.errors(self.endpoint),
            ParkedKind::Skipped => self.bus.skipped(self.endpoint),
            ParkedKind::Faults => self.bus.faults(self.endpoint),
        }
    }

    /// Runs `operation`, reporting its progress to `task`. Returns the last progress even on
    /// failure.
    pub(super) async fn scan(
        &self,
        task: ProgressTask,
        operation: impl AsyncFnOnce(Parked<'_>, &ProgressTask) -> CliResult<u64>,
    ) -> (Progress, CliResult) {
        // Counting can cost as much as the scan, so it is skipped when the progress bar is hidden.
        if !task.bar.is_hidden()
            && let Ok(count) = self.parked().count().await
        {
            task.bar.set_length(count);
        }
        let last_progress = Mutex::new(Progress::default());
        let watcher = |progress: Progress| {
            task.bar.set_position(progress.seen);
            let _ = last_progress.lock().map(|mut last_progress| *last_progress = progress);
            if task.is_interrupted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let result = operation(self.parked().watched(&watcher), &task).await;
        (last_progress.into_inner().unwrap_or_default(), result.and(task.finish()))
    }

    /// Resolves the claim check of `message`. The outer error is a store failure, and the inner
    /// error concerns only this message.
    pub(super) async fn fetch_body(&self, message: &ParkedMessage) -> CliResult<FetchResult> {
        match self.bus.with_body(message).await {
            Err(error) if error.reason().is_none() => Err(Exit::Unavailable.with_message(error)),
            fetched => Ok(fetched),
        }
    }

    /// Counts the messages that match `filter`.
    pub(super) async fn count_matching(&self, filter: &Filter) -> CliResult<u64> {
        let count =
            async |parked: Parked<'_>, _: &ProgressTask| Ok(parked.for_each(filter, drop).await?);
        let (progress, result) = self.scan(ProgressTask::start("Counting"), count).await;
        result.map(|()| progress.matched)
    }

    /// Formats `count` with a noun and the endpoint, such as "2 failed messages of `billing`".
    pub(super) fn describe_count(&self, count: u64) -> String {
        let noun = match self.kind {
            ParkedKind::Errors => "failed message",
            ParkedKind::Skipped => "skipped message",
            ParkedKind::Faults => "fault",
        };
        format!("{} of `{}`", pluralize(count, noun), self.endpoint)
    }

    /// Prints the result of a replay or a purge, which may have processed `count` messages before
    /// it failed.
    pub(super) fn report(
        &self,
        [dry_run_verb, verb]: [&str; 2],
        count: u64,
        all: bool,
        result: CliResult,
    ) -> CliResult {
        if count == 0 && result.as_ref().is_err_and(|error| error.exit != Exit::Interrupted) {
            return result;
        }
        let dry_run = self.context.dry_run;
        let print_result = self.context.terminal.print_result(
            &json!({"endpoint": self.endpoint, "count": count, "dry_run": dry_run}),
            &format!(
                "{} {}.",
                if dry_run { dry_run_verb } else { verb },
                self.describe_count(count)
            ),
        );
        result?;
        if count == 0 && !all { Err(no_match_error()) } else { print_result }
    }
}
