//! Errors, warnings and prompts, which go to standard error.

use std::io::{self, BufRead, Read, Write};

use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::{
    escape::{escape, escape_lines},
    secrets::redact,
};
use crate::error::{CliResult, Exit};

/// Writes redacted and escaped `text` to standard error. Write errors cannot be reported.
pub(crate) fn print_error(text: &str) {
    let _ = writeln!(io::stderr(), "{}", escape_lines(&redact(text.trim_end())));
}

/// Prompts with `question`, and fails unless the answer is `y` or `yes`.
pub(crate) fn confirm(question: &str) -> CliResult {
    let _ = write!(io::stderr(), "{} [y/N] ", escape(question));
    let mut answer = String::new();
    let read_result = io::stdin().lock().take(64).read_line(&mut answer);
    match (read_result, answer.trim().to_ascii_lowercase().as_str()) {
        (_, "y" | "yes") => Ok(()),
        (Ok(0), _) => Err(Exit::Refused
            .with_message("standard input ended without an answer; in a script, pass --yes")),
        _ => Err(Exit::Refused.with_message("the answer was not yes, so nothing is deleted")),
    }
}

/// Sends the library's warnings, such as one for an unreadable message, to standard error.
pub(crate) fn init_logging() {
    struct LogWriter;
    impl Write for LogWriter {
        fn write(&mut self, event: &[u8]) -> io::Result<usize> {
            print_error(&String::from_utf8_lossy(event));
            Ok(event.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let library_filter = Targets::new().with_target("surebus", tracing::Level::WARN);
    let layer = fmt::layer().without_time().with_target(false).with_writer(|| LogWriter);
    tracing_subscriber::registry().with(layer).with(library_filter).init();
}
