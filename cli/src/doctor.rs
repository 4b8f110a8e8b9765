//! The `doctor` command.

use surebus::{Finding, Severity, transport::Topology};

use crate::{
    context::CommandContext,
    error::{CliResult, Exit},
    scope::{EndpointScope, LISTING_UNSUPPORTED},
    terminal::{pluralize, redact},
};

#[derive(clap::Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    scope: EndpointScope,
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    #[command(flatten)]
    database: crate::outbox::Database,
}

impl Doctor {
    pub(crate) async fn run(&self, context: &CommandContext) -> CliResult {
        context.broker.url()?;
        let (topology_argument, mut findings) = (self.scope.read_topology()?, Vec::new());
        let mut exit = Exit::Refused;
        if let Err(error) = collect_findings(topology_argument, context, &mut findings).await {
            exit = error.exit;
            let (subject, advice) = match exit {
                Exit::Usage => ("URL", ""),
                Exit::Unavailable => (
                    "connection",
                    "; check the URL's host, port and scheme, that the broker runs, and that no \
                     firewall blocks the connection",
                ),
                _ => ("access", ""),
            };
            let text = redact(&error.message) + advice;
            findings.push(Finding::new(Severity::Problem, subject, text));
        }
        #[cfg(any(feature = "postgres", feature = "sqlite"))]
        findings.extend(self.database.diagnose_outboxes().await);
        let print_result =
            context.terminal.print_table(&findings, ["RESULT", "ABOUT", "FINDING"], |finding| {
                let result = match finding.severity {
                    Severity::Ok => "ok",
                    Severity::Warning => "warning",
                    Severity::Problem => "PROBLEM",
                };
                [result.into(), finding.subject.clone(), finding.text.clone()]
            });
        match findings.iter().filter(|finding| finding.severity == Severity::Problem).count() {
            0 => print_result,
            count => {
                Err(exit.with_message(format!("found {}", pluralize(count as u64, "problem"))))
            }
        }
    }
}

async fn collect_findings(
    topology_argument: Option<Topology>,
    context: &CommandContext,
    findings: &mut Vec<Finding>,
) -> CliResult {
    let bus = context.broker.connect().await?;
    let message = format!("the {} transport has connected", bus.capabilities().transport);
    findings.push(Finding::new(Severity::Ok, "connection", message));
    let topology = match topology_argument {
        Some(topology) => Some(topology),
        None => EndpointScope::fetch_topology(bus.operator()).await?,
    };
    match topology {
        Some(topology) => findings.extend(bus.operator().diagnose(&topology).await?),
        None => findings.push(Finding::new(Severity::Warning, "topology", LISTING_UNSUPPORTED)),
    }
    Ok(())
}
