//! The `status` command.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use surebus::{
    EndpointStatus, Error,
    transport::{EndpointSpec, ErrorKind},
};

use crate::{
    context::CommandContext,
    error::{CliResult, Exit},
    scope::{EndpointScope, LISTING_UNSUPPORTED},
    terminal::{self, pluralize},
};

const MAX_CONCURRENT_COUNTS: usize = 4;

#[derive(clap::Args)]
pub(crate) struct Status {
    #[command(flatten)]
    scope: EndpointScope,
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    #[command(flatten)]
    database: crate::outbox::Database,
}

impl Status {
    pub(crate) async fn run(&self, context: &CommandContext) -> CliResult {
        context.broker.url()?;
        #[cfg(any(feature = "postgres", feature = "sqlite"))]
        for finding in self.database.diagnose_outboxes().await {
            if finding.severity != surebus::Severity::Ok {
                terminal::print_error(&format!("warning: {}: {}", finding.subject, finding.text));
            }
        }
        let topology_argument = self.scope.read_topology()?;
        let (is_explicit, operator) =
            (topology_argument.is_some(), context.broker.connect().await?.operator());
        let topology = match topology_argument {
            Some(topology) => topology,
            None => EndpointScope::fetch_topology(operator)
                .await?
                .ok_or_else(|| Exit::Usage.with_message(LISTING_UNSUPPORTED))?,
        };
        let fetch_row = async |spec: &EndpointSpec| match operator.status(spec.name.as_str()).await
        {
            // An endpoint that is being created or removed must not fail the entire listing.
            Err(Error::Transport(error)) if !is_explicit && error.kind() == ErrorKind::Missing => {
                terminal::print_error(&format!("warning: `{}` is omitted: {error}", spec.name));
                Ok(None)
            }
            Err(Error::Transport(error)) if error.kind() == ErrorKind::Unknown => {
                let (endpoint, problems) = (spec.name.to_string(), vec![error.to_string()]);
                Ok(Some(StatusRow::Uncounted { endpoint, problems }))
            }
            status => status.map(StatusRow::Counted).map(Some),
        };
        let rows: Vec<_> = stream::iter(&topology.endpoints)
            .map(fetch_row)
            .buffered(MAX_CONCURRENT_COUNTS)
            .try_collect()
            .await?;
        let rows: Vec<_> = rows.into_iter().flatten().collect();
        let headings =
            ["ENDPOINT", ">WAITING", ">DELAYED", ">ERRORS", ">SKIPPED", ">FAULTS", ">CONSUMERS"];
        context.terminal.print_table(&rows, headings, StatusRow::format_cells)?;
        for note in rows.iter().flat_map(StatusRow::list_notes) {
            context.terminal.print_summary(&note)?;
        }
        if rows.is_empty() {
            context.terminal.print_summary("There are no endpoints.")?;
        }
        match rows.iter().filter(|row| matches!(row, StatusRow::Uncounted { .. })).count() {
            0 => Ok(()),
            count => Err(Exit::Unavailable.with_message(format!(
                "the broker cannot count {}",
                pluralize(count as u64, "endpoint")
            ))),
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum StatusRow {
    Counted(EndpointStatus),
    Uncounted { endpoint: String, problems: Vec<String> },
}

impl StatusRow {
    fn format_cells(&self) -> [String; 7] {
        match self {
            Self::Counted(status) => [
                status.endpoint.clone(),
                status.waiting.to_string(),
                status.delayed.to_string(),
                status.errors.to_string(),
                status.skipped.to_string(),
                status.faults.to_string(),
                status.consumers.map_or("?".into(), |consumers| consumers.to_string()),
            ],
            Self::Uncounted { endpoint, .. } => {
                std::array::from_fn(|index| if index == 0 { endpoint } else { "?" }.to_owned())
            }
        }
    }

    fn list_notes(&self) -> Vec<String> {
        let (endpoint, problems, warnings, is_scanned) = match self {
            Self::Counted(status) => {
                (&status.endpoint, &status.problems, &status.warnings[..], status.hidden)
            }
            Self::Uncounted { endpoint, problems } => (endpoint, problems, &[][..], false),
        };
        let problems = problems.iter().map(|text| format!("Problem of `{endpoint}`: {text}"));
        let warnings = warnings.iter().map(|text| format!("Warning for `{endpoint}`: {text}"));
        let scan = is_scanned.then(|| format!(
            "A browse, replay or purge is in progress on `{endpoint}`; the parked messages that \
             it holds are not counted."
        ));
        problems.chain(warnings).chain(scan).collect()
    }
}
