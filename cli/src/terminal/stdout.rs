//! Command results, which go to standard output as text or JSON.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets::NOTHING};
use serde::Serialize;

use super::escape::{escape, escape_json, escape_lines};
use crate::error::{CliError, CliResult, Exit};

#[derive(clap::Args)]
pub(crate) struct Terminal {
    /// Print one JSON object per line, for scripts
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

impl Terminal {
    /// Prints `value` with `--json`, and `text` otherwise.
    pub(crate) fn print_result(&self, value: &impl Serialize, text: &str) -> CliResult {
        write_stdout(&if self.json {
            to_json_line(value)?
        } else {
            format!("{}\n", escape_lines(text))
        })
    }

    /// Prints `rows` as JSON Lines or as a table. A heading that starts with `>` right-aligns its
    /// column.
    pub(crate) fn print_table<T: Serialize, const N: usize>(
        &self,
        rows: &[T],
        headings: [&str; N],
        format_cells: impl Fn(&T) -> [String; N],
    ) -> CliResult {
        if self.json || rows.is_empty() {
            return rows.iter().try_for_each(|row| self.print_result(row, ""));
        }
        let mut table = Table::new();
        table
            .load_style(NOTHING)
            .set_header(headings.map(|heading| heading.trim_start_matches('>')));
        table.add_rows(rows.iter().map(|row| format_cells(row).map(|cell| escape(&cell))));
        for (column, heading) in table.column_iter_mut().zip(headings) {
            column.set_padding((0, 2));
            if heading.starts_with('>') {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        write_stdout(&format!("{}\n", table.trim_fmt()))
    }

    /// Prints a human-readable line, which `--json` omits.
    pub(crate) fn print_summary(&self, text: &str) -> CliResult {
        if self.json { Ok(()) } else { self.print_result(&(), text) }
    }
}

/// Serializes `value` as one line of JSON with control characters escaped.
pub(crate) fn to_json_line(value: &impl Serialize) -> CliResult<String> {
    let json = serde_json::to_string(value).map_err(|error| Exit::Refused.with_message(error))?;
    Ok(escape_json(&json) + "\n")
}

/// Writes `text`, which must already be escaped, to standard output.
pub(crate) fn write_stdout(text: &str) -> CliResult {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(output_error)
}

pub(crate) fn output_error(error: io::Error) -> CliError {
    let exit =
        if error.kind() == io::ErrorKind::BrokenPipe { Exit::OutputClosed } else { Exit::Refused };
    exit.with_message(format_args!("cannot write the output: {error}"))
}

/// Formats a count with its noun: "1 message" or "2 messages".
pub(crate) fn pluralize(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
