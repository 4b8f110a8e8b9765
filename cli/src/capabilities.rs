//! The `capabilities` command.

use surebus::{Capability, Support};

use crate::{context::CommandContext, error::CliResult};

pub(crate) fn run(context: &CommandContext) -> CliResult {
    let capabilities = surebus::transport_for(context.broker.url()?)?.capabilities();
    if context.terminal.json {
        return context.terminal.print_result(&capabilities, "");
    }
    let mut rows = vec![["transport".to_owned(), capabilities.transport.clone()]];
    rows.extend(Capability::ALL.iter().map(|capability| {
        let support = match capabilities.support(*capability) {
            Support::Native => "native",
            Support::Emulated => "emulated",
            Support::Unsupported => "unsupported",
        };
        [capability.to_string(), support.to_owned()]
    }));
    let limits = capabilities.limits;
    let sizes = [
        ("max body size", limits.body_bytes),
        ("max total header size", limits.header_bytes),
        ("max id, type or key length", limits.property_bytes),
        ("max name length", limits.name_bytes),
    ];
    rows.extend(sizes.map(|(label, bytes)| [label.to_owned(), format!("{bytes} bytes")]));
    let max_hold =
        limits.longest_hold.map(|max_hold| humantime::format_duration(max_hold).to_string());
    rows.push(["max hold duration".to_owned(), max_hold.unwrap_or_else(|| "no limit".to_owned())]);
    context.terminal.print_table(&rows, ["CAPABILITY", "SUPPORT"], Clone::clone)
}
