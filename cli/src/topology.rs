//! The `provision`, `unsubscribe` and `remove` commands.

use std::path::{Path, PathBuf};

use serde_json::json;
use surebus::{
    Error, Unread,
    transport::{ErrorKind, Topology},
};

use crate::{context::CommandContext, error::CliResult, input::Input, terminal::pluralize};

pub(crate) fn read_topology(file: &Path) -> CliResult<Topology> {
    let input = Input::read(file)?;
    Topology::from_json(&input.decode_text()?).map_err(|error| input.usage_error(error))
}

#[derive(clap::Args)]
pub(crate) struct Provision {
    /// The topology file, as printed by the application. `-` is standard input
    file: PathBuf,
}

impl Provision {
    pub(crate) async fn run(&self, context: &CommandContext) -> CliResult {
        context.broker.url()?;
        let topology = read_topology(&self.file)?;
        let operator = context.broker.connect().await?.operator();
        let (endpoints, topics) = (topology.endpoints.len() as u64, topology.topics.len() as u64);
        let summary =
            format!("{} and {}", pluralize(endpoints, "endpoint"), pluralize(topics, "topic"));
        let text = if context.dry_run {
            match operator.check(&topology).await {
                Ok(()) => format!("Would provision {summary}, which all exist."),
                Err(Error::Transport(error)) if error.kind() == ErrorKind::Missing => {
                    format!("Would provision {summary}. First missing entity: {error}")
                }
                Err(error) => return Err(error.into()),
            }
        } else {
            operator.provision(&topology).await?;
            format!("Provisioned {summary}.")
        };
        let result = json!({"endpoints": endpoints, "topics": topics, "dry_run": context.dry_run});
        context.terminal.print_result(&result, &text)
    }
}

#[derive(clap::Args)]
pub(crate) struct Unsubscribe {
    /// The endpoint
    endpoint: String,
    /// The topic's name on the broker
    topic: String,
    /// Unsubscribe even if the subscription has messages, which the endpoint then never receives
    #[arg(long)]
    discard: bool,
}

impl Unsubscribe {
    pub(crate) async fn run(&self, context: &CommandContext) -> CliResult {
        let (Self { endpoint, topic, .. }, dry_run) = (self, context.dry_run);
        let unread = if self.discard { Unread::Discard } else { Unread::Refuse };
        let operator = context.broker.connect().await?.operator();
        let (verb, discarded) = match dry_run {
            true => {
                ("Would unsubscribe", operator.check_unsubscribe(endpoint, topic, unread).await?)
            }
            false => ("Unsubscribed", operator.unsubscribe(endpoint, topic, unread).await?),
        };
        let discard_note = match discarded {
            0 => String::new(),
            _ => format!(", discarding {}", pluralize(discarded, "message")),
        };
        context.terminal.print_result(
            &json!({"endpoint": endpoint, "topic": topic, "discarded": discarded, "dry_run": dry_run}),
            &format!("{verb} `{endpoint}` from `{topic}`{discard_note}."),
        )
    }
}

#[derive(clap::Args)]
pub(crate) struct Remove {
    /// The endpoint. Stop its instances and its senders first
    endpoint: String,
}

impl Remove {
    pub(crate) async fn run(&self, context: &CommandContext) -> CliResult {
        let (endpoint, dry_run) = (&self.endpoint, context.dry_run);
        let operator = context.broker.connect().await?.operator();
        let verb = match dry_run {
            true => operator.check_remove(endpoint).await.map(|()| "Would remove")?,
            false => operator.remove(endpoint).await.map(|()| "Removed")?,
        };
        let result = json!({"endpoint": endpoint, "dry_run": dry_run});
        context.terminal.print_result(&result, &format!("{verb} `{endpoint}`."))
    }
}
